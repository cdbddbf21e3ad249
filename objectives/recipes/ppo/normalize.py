"""Running normalisation of observations and rewards.

TorchRL's `VecNormV2` updates inside each environment at every step. These update once a rollout, in the
learner, which is far cheaper and keeps every rank and worker on the same statistics.
"""

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase

from objectives._utils.distributed import Group, sum_over
from objectives._utils.numerics import align
from objectives.networks.encoders import has_own_scale
from objectives.networks.specs import (
    chosen_group,
    groups_of,
    has_state,
    key_in,
    leaves_of,
    observed,
    reward_key,
)
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.run import Run

_CLIP = 10.0


class Normalizer(nn.Module):
    """Standardises each feature by the moments of all the data given to `update`, and clips to ±10."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, features: int | torch.Size) -> None:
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
    def update(self, values: Tensor, process_group: Group = None, *, where: Tensor | None = None) -> None:
        """Add the moments of all ranks' `values` (Chan et al., 1979). `where` selects the rows that count."""
        values = (
            (values if where is None else values[where]).reshape(-1, *self.mean.shape).to(self.mean.dtype)
        )
        added = sum_over(self.count.new_tensor(len(values)), process_group)
        rows = added.clamp_min(1)
        rough = sum_over(values.sum(0), process_group) / rows
        # The second pass takes out the first one's rounding, which is all that a constant would leave.
        centred = values - rough
        rest, squares = sum_over(torch.stack([centred.sum(0), centred.square().sum(0)]), process_group) / rows
        mean, variance = rough + rest, (squares - rest.square()).clamp_min(0)
        share = added / self.count.add_(added).clamp_min(1)
        self.variance.lerp_(variance, share).add_(share * (1 - share) * (mean - self.mean).square())
        self.mean.lerp_(mean, share)


def normalizer_for(env: EnvBase, key: NestedKey) -> nn.Module:
    """Build a `Normalizer` for the observation under `key`, or a list with one for each part but images."""
    leaves = leaves_of(observed(env, key), key)
    each = [nn.Identity() if has_own_scale(leaf) else Normalizer(leaf.shape) for leaf in leaves.values()]
    return (each[0] if len(each) == 1 else nn.ModuleList(each)).to(env.device)


def per_part(normalizer: nn.Module) -> list[nn.Module]:
    """Return the result of `normalizer_for` as a list."""
    return list(normalizer) if isinstance(normalizer, nn.ModuleList) else [normalizer]


class RewardScaler(nn.Module):
    """Divides rewards by the running deviation of the discounted return. A step's rewards have `shape`."""

    discounted: Tensor

    def __init__(self, shape: torch.Size, *, gamma: float) -> None:
        super().__init__()
        self.gamma, self.returns = gamma, Normalizer(1)
        self.register_buffer("discounted", torch.zeros(shape))

    def forward(
        self, reward: Tensor, done: Tensor, process_group: Group = None, *, alive: Tensor | None = None
    ) -> Tensor:
        """Update the statistics with a rollout's rewards, ``[envs, time, ...]``, and return them scaled."""
        ends = align(done, reward) if alive is None else align(done, reward) | ~alive.unsqueeze(-1)
        decay = self.gamma * ~ends
        carried, returns = self.discounted, []
        for step_reward, step_decay in zip(reward.unbind(1), decay.unbind(1), strict=True):
            returns.append(carried + step_reward)
            carried = returns[-1] * step_decay
        self.discounted.copy_(carried)
        self.returns.update(torch.stack(returns, 1), process_group, where=alive)
        return self.returns.scale(reward)


class NormalizeRollout(nn.Module):
    """Normalises one group's observations and rewards in place. The living agents update the statistics.

    Observations are normalised first and learnt from afterwards, so they are those that the policy saw.
    `state` is for the team's state. None skips any of the three.
    """

    def __init__(
        self,
        env: EnvBase,
        observations: nn.Module | None,
        rewards: RewardScaler | None,
        process_group: Group = None,
        *,
        group: str | None = None,
        state: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.observations, self.rewards, self.state = observations, rewards, state
        self._group, self._process_group = chosen_group(env, group), process_group
        observation = key_in(self._group, "observation")
        self._observation_keys = list(leaves_of(env.observation_spec[observation], observation))
        self._state_keys = [] if state is None else list(leaves_of(env.observation_spec["state"], "state"))
        self._reward_key = reward_key(env, self._group)

    def forward(self, rollout: TensorDictBase) -> TensorDictBase:
        alive = None if self._group is None else rollout.get((self._group, "mask"), None)
        if self.observations is not None:
            self._standardise(rollout, self._observation_keys, self.observations, alive)
        if self.state is not None:
            self._standardise(rollout, self._state_keys, self.state, None)
        if self.rewards is not None:
            done = rollout.get(("next", key_in(self._group, "done")), rollout["next", "done"])
            reward = rollout["next", self._reward_key]
            rollout["next", self._reward_key] = self.rewards(reward, done, self._process_group, alive=alive)
        return rollout

    def _standardise(
        self, rollout: TensorDictBase, keys: list[NestedKey], normalizer: nn.Module, alive: Tensor | None
    ) -> None:
        for key, part in zip(keys, per_part(normalizer), strict=True):
            if isinstance(part, Normalizer):
                raw = rollout[key]
                for place in (key, ("next", key)):
                    # The clip would hide an infinity from the loss, and the statistics would be saved as NaN.
                    rollout[place] = part(rollout[place]).where(rollout[place].isfinite(), torch.nan)
                part.update(raw, self._process_group, where=alive)


def build_normalize(config: PPOConfig, env: EnvBase, policy: nn.Module, run: Run) -> nn.Module:
    """Build the module that normalises a rollout in place. It shares observation statistics with `policy`."""
    sees_state = config.normalize_observations and config.recipe == "mappo" and has_state(env)
    state, each = normalizer_for(env, "state") if sees_state else None, []
    for group, member in zip(groups_of(env), getattr(policy, "members", [policy]), strict=True):
        shape = env.full_reward_spec[reward_key(env, group)].shape
        rewards = RewardScaler(shape, gamma=config.gamma).to(env.device) if config.normalize_rewards else None
        each.append(
            NormalizeRollout(env, member.normalizer, rewards, run.process_group, group=group, state=state)
        )
        state = None  # the groups share it, so it is normalised once
    return each[0] if len(each) == 1 else nn.Sequential(*each)
