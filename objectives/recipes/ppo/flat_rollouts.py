"""Collects from a flat Gymnasium batch with a traced policy. It gives the rollouts of TorchRL's collector."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from objectives.recipes.ppo.policy import Acting
from objectives.tracing.tracer import TracedLoop
from objectives_envs.gym.batch import ArrayBatch


def is_flat(env: EnvBase, policy: Acting) -> bool:
    """Whether `flat_rollouts` can serve. It cannot for a policy with memory."""
    return isinstance(env, ArrayBatch) and env.is_flat and policy.in_keys == ["observation"]


def flat_rollouts(env: Any, policy: Acting, frames: int) -> Iterator[TensorDictBase]:
    """Reset `env` now, as a collector does, and then give a rollout of `frames` steps at a time."""
    seen = env.reset().select("observation")
    observation = seen["observation"]
    acting = TracedLoop(lambda step: dict(policy(step.copy()).exclude("observation").items()), compile=False)

    @torch.no_grad()
    @set_exploration_type(ExplorationType.RANDOM)
    def collect() -> TensorDictBase:
        take = acting.start()

        def act(now: Tensor) -> dict[str, Tensor]:
            observation.copy_(now)  # cheaper than a new TensorDict
            return take(seen)

        return env.collect(act, frames // len(seen))

    return (collect() for _ in itertools.count())
