"""Masks those of a rollout's decisions that nothing can be learnt from."""

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from objectives.networks.specs import groups_of


def mask_unusable(rollout: TensorDictBase, env: EnvBase) -> None:
    """Change each group's ``mask`` in `rollout`, which is ``[envs, time]``."""
    for group in filter(None, groups_of(env)):
        now, after = rollout[group], rollout["next", group]
        if env.takes_turns:
            _mask_unfinished_moves(now, after)
        elif "done" in now and "mask" not in now:  # TorchRL goes on asking an agent that is done for actions
            now["mask"] = ~(now["done"] & after["done"]).reshape(now["done"].shape[:3])


def _mask_unfinished_moves(now: TensorDictBase, after: TensorDictBase) -> None:
    """Mask the last move of each agent that still waits at the rollout's end, and drop its pay since.

    More may be paid before that agent's next move, and no critic knows a state in between. The agent goes on
    showing the state of the masked move, so its earlier moves bootstrap from there.
    """
    moves, ends = now["mask"], after["done"].squeeze(-1)
    times = torch.arange(moves.shape[1], device=moves.device).unsqueeze(-1)
    last_move, last_end = (torch.where(x, times, -1).amax(1, keepdim=True) for x in (moves, ends))
    unfinished = (times >= last_move) & (last_move > last_end) & ~after["mask"][:, -1:]
    now["mask"] = moves & ~unfinished
    after["reward"] = after["reward"].masked_fill(unfinished.unsqueeze(-1), 0)
