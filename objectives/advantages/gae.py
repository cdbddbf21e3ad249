"""Generalised advantage estimation over environment steps."""

import functools
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from objectives._utils.checks import Scalar, check_number, check_type
from objectives._utils.keys import Key, join, missing, path, under_next
from objectives._utils.numerics import align, constant, wide
from objectives.advantages.module import BatchModule
from objectives.batch.layout import Keys, Steps
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.functional.scan import changes_next, discounted_sum_, shift_left
from objectives.functional.value_norm import ValueNorm, check_value_norm, in_reward_units
from objectives.scoring.modules import check_module, keys_in, keys_out, output_key, state_keys
from objectives.scoring.workspace import Workspace


class GAE(BatchModule):
    """A[t] = δ[t] + γλ·A[t + 1], with δ[t] = r[t] + γ·V(next state) - V(state) (Schulman et al., 2016).

    Writes `advantage` and `value_target` with a trailing 1, as TorchRL does, and the critic's values.
    A terminated step has no future value; a truncated one bootstraps from its own next state. The sum stops
    at `done`, at a masked step, before `is_init`, and where `traj_ids` change. Time is the batch dimension
    named `"time"`, or else the last.

    Args:
        critic: Writes `state_value`; it may be recurrent. With `None`, `state_value` and
            `("next", "state_value")` are read from the batch.
        gamma: The discount.
        lmbda: From 0, one-step errors, to 1, whole returns.
        value_norm: The `ValueNorm` of the critic's `ValueTerm`, if it has one.
        layout: `Steps()` or `Agents()`.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> later = {"reward": [1.0, 1.0], "state_value": [3.0, 5.0], "done": [0, 1], "terminated": [0, 0]}
        >>> batch = TensorDict(state_value=[2.0, 3.0], next=later, batch_size=[2])
        >>> o.GAE(None, gamma=0.9, lmbda=0.8)(batch)["advantage"].squeeze(-1)
        tensor([3.5000, 2.5000])
    """

    layout: Steps

    def __init__(
        self,
        critic: nn.Module | None,
        *,
        gamma: Scalar,
        lmbda: Scalar,
        value_norm: ValueNorm | None = None,
        layout: Steps = Steps(),
    ) -> None:
        super().__init__(layout)
        check_type("GAE's layout", layout, Steps, "Steps() or Agents() (for tokens use TokenGAE)")
        check_number("gamma", gamma, high=1)
        check_number("lmbda", lmbda, high=1)
        check_value_norm(value_norm)
        if critic is not None:
            check_module("critic", critic)
        self.critic = critic
        self.gamma = gamma
        self.lmbda = lmbda
        self.value_norm = value_norm
        self._declare()

    def set_keys(self, **keys: Keys | None) -> None:
        """Replace keys of the layout, as `Objective.set_keys` does."""
        self.layout = self.layout.with_keys(**keys)

    def _keys(self) -> tuple[list[Key], list[Key]]:
        return error_keys(self.critic, self.layout), [self.layout.advantage, self.layout.value_target]

    def _write(self, view: BatchView) -> None:
        errors = step_errors(view, self.critic, self.gamma, self.value_norm)
        advantage = errors.to_go(errors.delta, wide(self.gamma) * wide(self.lmbda))
        view.write(self.layout.advantage, advantage.unsqueeze(-1))
        view.write(self.layout.value_target, errors.real.blank(advantage + errors.value).unsqueeze(-1))


@dataclass(frozen=True)
class StepErrors:
    """Each step's value and one-step error δ, and whether its trajectory `stops` there along `time`."""

    value: Tensor
    delta: Tensor
    stops: Tensor
    time: int
    real: Selection

    def to_go(self, x: Tensor, decay: Scalar) -> Tensor:
        """y[t] = x[t] + decay[t]·y[t + 1] within each trajectory. It may write over `x`."""
        if isinstance(decay, Tensor) and decay.ndim:  # it may be NaN at a stop
            decay = decay.masked_fill(self.stops, 0)
        else:
            decay = _one_unless(self.stops, x.dtype).mul_(decay)
        if self.time == x.ndim - 1:
            return discounted_sum_(x, decay)
        return discounted_sum_(x.movedim(self.time, -1), decay.movedim(self.time, -1)).movedim(-1, self.time)


def error_keys(critic: nn.Module | None, layout: Steps) -> list[Key]:
    """What `step_errors` reads."""
    states = [layout.state_value] if critic is None else keys_in(critic)
    return [*states, *map(under_next, states), layout.reward, layout.done, layout.terminated]


def step_errors(
    view: BatchView, critic: nn.Module | None, gamma: Scalar, norm: ValueNorm | None
) -> StepErrors:
    """Write the critic's values, now and under `next`, and compare them with the rewards."""
    layout, real, time = cast(Steps, view.layout), view.real(), view.time_dim()
    reward, terminated = view.number(layout.reward), view.flag(layout.terminated)
    stops = view.flag(layout.done) | terminated
    if 0 in view.shape:
        return StepErrors(reward.new_zeros(view.shape), reward.new_zeros(view.shape), stops, time, real)
    for border in _borders(view, layout, real, time):
        stops = stops | border
    values = [] if critic is None else _write_values(critic, view, real, stops, time)
    values = values or [view.number(layout.state_value), view.number(under_next(layout.state_value))]
    value, next_value = (in_reward_units(each, norm) for each in values)
    dtype = functools.reduce(torch.promote_types, (reward.dtype, value.dtype, next_value.dtype))
    # All in one tensor: on a large batch, fetching memory costs more than the arithmetic.
    delta = _zero_where(terminated.expand(view.shape), next_value.to(dtype))
    delta.mul_(gamma).add_(reward).sub_(value)
    return StepErrors(value, real.blank(delta), stops, time, real)


def _one_unless(flags: Tensor, dtype: torch.dtype) -> Tensor:
    """A factor to mask with. A CPU multiplies, and converts bytes, many at a time, but reads flags singly."""
    return (~flags).byte().to(dtype)


def _zero_where(flags: Tensor, x: Tensor) -> Tensor:
    """`where(flags, 0, x)`, as a product of the bits: as an integer, even a NaN times 0 is 0."""
    bits = x.view(torch.int32 if x.dtype is torch.float32 else torch.int64)
    return _one_unless(flags, bits.dtype).mul_(bits).view(x.dtype)


def team_done(view: BatchView) -> Tensor | None:
    """The flag at the root, where agents have their own too. It ends the episode for all of them."""
    done = cast(Steps, view.layout).done
    root = under_next(path(done)[-1])
    entry = view.batch.get(root, None) if view.layout.per_agent and view.find(done) != root else None
    return None if entry is None else view.fit(root, entry).bool()


def other_trajectory_next(view: BatchView, ids: Tensor, time: int) -> Tensor:
    """Where the ids change. A collector gives a new one at each step at which a single agent is done."""
    changes, team = changes_next(ids, time), team_done(view)
    if team is None:
        return changes
    return changes & (team | ~view.flag(cast(Steps, view.layout).done).any(-1, keepdim=True))


def _borders(view: BatchView, layout: Steps, real: Selection, time: int) -> list[Tensor]:
    """Flags for the steps whose successor in the batch is not their successor in a trajectory."""
    team = team_done(view)
    borders = [] if team is None else [team]
    if layout.traj_ids is not None and view.has(layout.traj_ids):
        borders.append(other_trajectory_next(view, view.read(layout.traj_ids), time))
    if view.find("is_init") is not None:
        borders.append(shift_left(view.flag("is_init"), True, time))
    if real.mask is not None:
        borders.append(~(real.mask & shift_left(real.mask, False, time)))
    return borders


def _write_values(
    critic: nn.Module, view: BatchView, real: Selection, stops: Tensor, time: int
) -> list[Tensor]:
    """Returns them too, since another critic's may lie where the layout looks first."""
    key = output_key(keys_out(critic), view, view.layout.state_value, "critic")
    states = state_keys(critic)
    for name in keys_in(critic):
        if name not in (*states, "is_init") and view.batch.get(join("next", name), None) is None:
            advice = "The critic needs it to value the next state. If a trunk writes it, put that in front."
            raise missing([join("next", name)], view.batch, advice)
    now, later = Workspace(view, real), Workspace(view, real, view.batch.get("next"))
    if states:
        next_value = _recurrent_values(critic, key, states, now, later, stops, time)
    else:
        now.run(critic)
        later.run(critic)
        next_value = later.get(key)
    view.batch.set(key, now.get(key))
    view.batch.set(under_next(key), next_value)
    return [constant(view.fit(key, each)) for each in (now.get(key), next_value)]


def _recurrent_values(
    critic: nn.Module, key: Key, states: list[Key], now: Workspace, later: Workspace, stops: Tensor, time: int
) -> Tensor:
    """Run whole sequences for the values, then one step more from the state at each sequence's end."""
    view = now.view
    if time != view.batch.ndim - 1:
        raise ValueError(f"A recurrent critic needs time last, but the batch's names are {view.batch.names}.")
    ends = stops.all(-1) if view.has_sequences else stops.clone()
    ends[..., -1] = True
    is_init = view.tensor("is_init", "A recurrent critic needs it: add TorchRL's InitTracker.")
    starts = is_init | align(ends.roll(1, -1), is_init)
    now.set("is_init", starts)
    with set_recurrent_mode(True):
        now.run(critic)
    later.set("is_init", torch.zeros_like(starts))
    for state in states:
        later.set(state, now.get(join("next", state)))
    with set_recurrent_mode(False):
        later.run(critic)
    value = now.get(key)
    return torch.where(align(ends, value), later.get(key), value.roll(-1, time))
