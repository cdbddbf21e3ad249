"""Running normalisation of observations and rewards.

TorchRL's `VecNormV2` updates inside each environment at every step. These update once a rollout, in the
learner, which is far cheaper and keeps every rank and worker on the same statistics.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from objectives._utils.distributed import Group, sum_over, world_size
from objectives.recipes.ppo.networks import agent_key

_CLIP = 10.0


class Normalizer(nn.Module):
    """Standardises the last dimension by the moments of all the data given to `update`, and clips to ±10."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.ones(features))

    def forward(self, values: Tensor) -> Tensor:
        return self.scale(values - self.mean)

    def scale(self, values: Tensor) -> Tensor:
        """Divide by the deviation and clip, without centring."""
        return (values * (self.variance + 1e-8).rsqrt_()).clamp_(-_CLIP, _CLIP)

    @torch.no_grad()
    def update(self, values: Tensor, process_group: Group = None) -> None:
        """Merge in the moments of `values`, of which every rank has equally many (Chan et al., 1979)."""
        values, ranks = values.reshape(-1, len(self.mean)), world_size(process_group)
        mean = sum_over(values.mean(0), process_group) / ranks
        variance = sum_over((values - mean).square().mean(0), process_group) / ranks
        added = len(values) * ranks
        share = added / self.count.add_(added)
        self.variance.lerp_(variance, share).add_(share * (1 - share) * (mean - self.mean).square())
        self.mean.lerp_(mean, share)


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of the discounted return. A step's rewards have `shape`."""

    discounted: Tensor

    def __init__(self, shape: torch.Size, *, gamma: float) -> None:
        super().__init__()
        self.gamma, self.returns = gamma, Normalizer(1)
        self.register_buffer("discounted", torch.zeros(shape))

    def forward(self, reward: Tensor, done: Tensor, process_group: Group = None) -> Tensor:
        """Update the statistics with a rollout's rewards, ``[envs, time, ...]``, and return them scaled."""
        decay = (self.gamma * ~done).reshape(*done.shape[:2], *[1] * (reward.ndim - 2))
        carried, returns = self.discounted, []
        for step_reward, step_decay in zip(reward.unbind(1), decay.unbind(1), strict=True):
            returns.append(carried + step_reward)
            carried = returns[-1] * step_decay
        self.discounted.copy_(carried)
        self.returns.update(torch.stack(returns), process_group)
        return self.returns.scale(reward)


class NormalizeRollout(nn.Module):
    """Normalises a rollout's observations and rewards in place, and learns from them. None skips either.

    Observations are normalised first and learnt from afterwards, so they are those that the policy saw.
    """

    def __init__(
        self,
        env: EnvBase,
        observations: Normalizer | None,
        rewards: RewardScaler | None,
        process_group: Group = None,
    ) -> None:
        super().__init__()
        self.observations, self.rewards, self._process_group = observations, rewards, process_group
        self._observation_key, self._reward_key = agent_key(env, "observation"), ("next", env.reward_key)

    def forward(self, rollout: TensorDictBase) -> TensorDictBase:
        if self.observations is not None:
            raw = rollout[self._observation_key]
            for key in (self._observation_key, ("next", self._observation_key)):
                # The clip would hide an infinity from the loss, and the statistics would be saved as NaN.
                rollout[key] = self.observations(rollout[key]).where(rollout[key].isfinite(), torch.nan)
            self.observations.update(raw, self._process_group)
        if self.rewards is not None:
            reward, done = rollout[self._reward_key], rollout["next", "done"]
            rollout[self._reward_key] = self.rewards(reward, done, self._process_group)
        return rollout
