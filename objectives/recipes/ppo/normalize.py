"""Running normalisation of observations and rewards.

TorchRL's `VecNormV2` updates inside each environment at every step. These update once a rollout, in the
learner, which is far cheaper and keeps every rank and worker on the same statistics.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from objectives._utils.distributed import Group, sum_over
from objectives._utils.numerics import align
from objectives.networks.critic import critic_inputs
from objectives.networks.encoders import has_own_scale, options_in
from objectives.networks.inputs import inputs_of
from objectives.networks.specs import agents_in, chosen_group, groups_of, key_in, reward_key
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.environment import input_names
from objectives.recipes.run import Run

_CLIP = 10.0
_TINY = torch.tensor(1e-8, dtype=torch.float32, device="cpu")  # a number would be converted at every step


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
        mean = self.mean
        return self.scale((values if values.dtype is mean.dtype else values.to(mean.dtype)) - mean)

    def scale(self, values: Tensor) -> Tensor:
        """Divide by the deviation and clip, without centring."""
        return (values * (self.variance + _TINY).rsqrt_()).clamp_(-_CLIP, _CLIP)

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


def normalizer_for(env: EnvBase, leaves: Mapping[NestedKey, TensorSpec]) -> nn.Module:
    """Build a `Normalizer` for one tensor, or a list of them. Images, choices and flags get none."""
    each = [
        nn.Identity() if has_own_scale(x) or options_in(x) or x.dtype is torch.bool else Normalizer(x.shape)
        for x in leaves.values()
    ]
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
    """Normalises one group's observations and rewards in place. Masked steps leave the statistics alone.

    Observations are normalised first and learnt from afterwards, so they are those that the policy saw.

    Args:
        parts: By name, a result of `normalizer_for` and its keys. The part ``state`` is the whole team's.
    """

    def __init__(
        self,
        env: EnvBase,
        parts: Mapping[str, tuple[nn.Module, Iterable[NestedKey]]],
        rewards: RewardScaler | None,
        process_group: Group = None,
        *,
        group: str | None = None,
    ) -> None:
        super().__init__()
        for name, (normalizer, _) in parts.items():
            self.add_module(name, normalizer)
        self.rewards, self._keys = rewards, {name: list(keys) for name, (_, keys) in parts.items()}
        self._group, self._process_group = chosen_group(env, group), process_group
        self._reward_key, self._takes_turns = reward_key(env, self._group), env.takes_turns
        self._agents = agents_in(env, self._group)

    def forward(self, rollout: TensorDictBase) -> TensorDictBase:
        alive, reward = rollout.get(key_in(self._group, "mask"), None), rollout["next", self._reward_key]
        if alive is not None and (alive.dtype, alive.shape[2:]) != (torch.bool, self._agents):
            alive = None  # an action mask, or an observation
        for name, keys in self._keys.items():
            self._standardise(rollout, keys, self.get_submodule(name), None if name == "state" else alive)
        if self.rewards is not None:
            done, is_own = rollout["next", "done"], self._reward_key == key_in(self._group, "reward")
            if is_own and (own := rollout.get(("next", key_in(self._group, "done")), None)) is not None:
                done = own | align(done, own)
            if self._takes_turns or not is_own:  # an agent is also paid while it waits
                alive = None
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
    each: list[nn.Module] = []
    central = config.recipe == "mappo"
    for group, member in zip(groups_of(env), getattr(policy, "members", [policy]), strict=True):
        parts: dict[str, Any] = {}
        if config.normalize_observations:
            own = inputs_of(env, group, input_names(config, env, group, "actor")).leaves
            parts["observations"] = member.normalizer, own
            for seen in critic_inputs(env, group, input_names(config, env, group, "critic"), central=central):
                more = {key: spec for key, spec in seen.leaves.items() if key not in own}
                # Each group normalises its own entries, and the first one the team's state.
                if more and (seen.group == group or (seen.group is None and not each)):
                    parts["privileged" if seen.group == group else "state"] = normalizer_for(env, more), more
        shape = env.full_reward_spec[reward_key(env, group)].shape
        rewards = RewardScaler(shape, gamma=config.gamma).to(env.device) if config.normalize_rewards else None
        each.append(NormalizeRollout(env, parts, rewards, run.process_group, group=group))
    return each[0] if len(each) == 1 else nn.Sequential(*each)
