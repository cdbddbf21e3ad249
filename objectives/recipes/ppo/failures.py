"""Telling the user what went wrong in their environment, and at which step."""

import contextlib
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from objectives._utils.keys import show
from objectives._utils.numerics import align
from objectives.networks.specs import group_of, key_in
from objectives.recipes.run import RunError
from objectives_envs.base import failure_of


@contextlib.contextmanager
def reporting_failures(when: str = "") -> Iterator[None]:
    """Turn an exception from the environment into a message."""
    try:
        yield
    except Exception as error:
        if (failure := failure_of(error)) is None:
            raise
        raise RunError(f"{when}{failure}.") from error


def require_finite(rollout: TensorDictBase, env: EnvBase, *, steps_before: int | None) -> TensorDictBase:
    """Refuse a NaN or an infinity before anything learns from it. `steps_before` is None for a worker's."""
    observed = [key for key in env.observation_spec.keys(True, True) if key != "episode_return"]
    for key in [*(("next", key) for key in (*env.reward_keys, *observed)), *observed]:
        entry = rollout.get(key)
        if not entry.is_floating_point() or (bad := ~entry.isfinite()).count_nonzero() == 0:
            continue
        is_next = isinstance(key, tuple) and key[0] == "next"
        name = key[1] if is_next else key
        if is_next and name in observed:  # after the end nothing reads it
            ended = rollout.get(
                ("next", key_in(group_of(name, env), "terminated")), rollout["next", "terminated"]
            )
            bad &= ~align(ended.squeeze(-1), bad)
        if bad.any():
            time, copy = bad.movedim(1, 0).nonzero()[0, :2].tolist()
            step = f"{'step' if is_next else 'reset before step'} {(steps_before or 0) + time + 1}"
            whose = f"copy {copy}" + (", counted in a worker's batch" if steps_before is None else "")
            value = torch.masked_select(entry[copy, time], bad[copy, time])[0].item()
            raise RunError(
                f"the environment's {step} ({whose}) gave {value} as {show(name)}. It must be finite."
            )
    return rollout
