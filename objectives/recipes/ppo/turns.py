"""In a turn-based game, the moves whose outcome a rollout does not hold."""

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from objectives.networks.specs import groups_of


def mask_unfinished_moves(rollout: TensorDictBase, env: EnvBase) -> None:
    """Mask the last move of each agent that still waits at the end of `rollout`, and drop its pay since.

    More may be paid before that agent's next move, and no critic knows a state in between. The agent goes on
    showing the state of the masked move, so its earlier moves bootstrap from there.
    """
    times = torch.arange(rollout.shape[-1], device=env.device).unsqueeze(-1)
    for group in groups_of(env):
        moves, after = rollout[group, "mask"], rollout["next", group]
        last_move, last_end = (
            torch.where(x, times, -1).amax(1, keepdim=True) for x in (moves, after["done"][..., 0])
        )
        unfinished = (times >= last_move) & (last_move > last_end) & ~after["mask"][:, -1:]
        rollout[group, "mask"] = moves & ~unfinished
        after["reward"] = after["reward"].masked_fill(unfinished.unsqueeze(-1), 0)
