"""The one-step errors δ = r + γ·V(next state) - V(state) that GAE and V-trace add up."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from objectives._utils.checks import Scalar
from objectives._utils.devices import may_hold_nan
from objectives._utils.keys import Key, path, show, under_next
from objectives.advantages.critic_values import critic_values
from objectives.batch.episodes import Episodes, find_episodes, state_pairs
from objectives.batch.layout import Steps
from objectives.batch.value_units import record_units
from objectives.batch.view import BatchView
from objectives.functional.scan import discounted_sum, discounted_sum_, shift_left
from objectives.functional.value_norm import ValueNorm, in_reward_units
from objectives.scoring.modules import keys_in

Scan = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class StepErrors:
    """Each step's value and its error δ, which is 0 where no decision was made."""

    value: Tensor
    delta: Tensor
    episodes: Episodes

    def to_go(self, x: Tensor, decay: Scalar, scan: Scan = discounted_sum_) -> Tensor:
        """y[t] = x[t] + decay[t]·y[t + 1] within each trajectory. It may write over `x`.

        A step in which an agent waits passes the sum on as it is.
        """
        stops, waits = self.episodes.stops, self.episodes.waits
        if waits is not None:
            decay = torch.where(waits, 1, decay * torch.ones_like(x))
        if isinstance(decay, Tensor) and decay.ndim:  # it may be NaN at a stop
            decay = decay.masked_fill(stops, 0)
        else:
            decay = _one_unless(stops, x.dtype).mul_(decay)
        return _along(self.episodes.time, scan, x, decay)


def error_keys(critic: nn.Module | None, layout: Steps) -> list[Key]:
    """What `step_errors` needs."""
    states = [layout.state_value] if critic is None else keys_in(critic)
    return [*states, *map(under_next, states), layout.reward, layout.done, layout.terminated]


def step_errors(
    view: BatchView, critic: nn.Module | None, gamma: Scalar, norm: ValueNorm | None
) -> StepErrors:
    """Writes the critic's values, now and under `next`, and compares them with the rewards."""
    layout = cast(Steps, view.layout)
    reward = view.number(layout.reward)
    if 0 in view.shape:
        nothing = view.flag(layout.done) | view.flag(layout.terminated)
        episodes = Episodes(view.time_dim(), nothing, nothing, view.real(), None, False)
        record_units(view, reward, norm)
        return StepErrors(reward.new_zeros(view.shape), reward.new_zeros(view.shape), episodes)
    _check_results_are_timely(view, layout)
    if critic is None:
        values = [view.number(layout.state_value), view.number(under_next(layout.state_value))]
        episodes = find_episodes(view, values=values)
    else:
        episodes, values = critic_values(critic, view)
    value, next_value = (in_reward_units(each, norm) for each in values)
    record_units(view, value, norm)
    terminated = episodes.terminated.expand(view.shape) if view.has_sequences else episodes.terminated
    if may_hold_nan(next_value):  # where the next state is lost, the step's own stands in
        next_value = torch.where(episodes.stops & next_value.isnan(), value, next_value)
        next_value = next_value.masked_fill(terminated, 0)
    dtype = functools.reduce(torch.promote_types, (reward.dtype, value.dtype, next_value.dtype))
    goes_on = _one_unless(terminated, dtype)
    if episodes.waits is not None:
        reward, next_value = _until_next_move(
            episodes, episodes.waits, reward.to(dtype), value, goes_on * next_value
        )
        goes_on.fill_(1)
    if isinstance(gamma, Tensor):
        next_value, gamma = next_value * gamma, 1.0
    # All in one tensor: on a large batch, fetching memory costs more than the arithmetic.
    delta = torch.addcmul(reward, next_value, goes_on, value=gamma, out=goes_on).sub_(value)
    return StepErrors(value, episodes.moves.blank(delta), episodes)


def _until_next_move(
    episodes: Episodes, waits: Tensor, reward: Tensor, value: Tensor, next_value: Tensor
) -> tuple[Tensor, Tensor]:
    """For each move, all that the agent is paid before its next one, and the value at that next move."""
    time, stops = episodes.time, episodes.stops
    goes_on_waiting = shift_left(waits, False, time) & ~stops
    reward = torch.where(waits & ~reward.isfinite(), 0, reward)
    next_value = torch.where(waits & ~stops, shift_left(value, 0, time), next_value)
    next_value, carry = next_value.masked_fill(goes_on_waiting, 0), goes_on_waiting.to(reward.dtype)
    return _along(time, discounted_sum, reward, carry), _along(time, discounted_sum, next_value, carry)


def _check_results_are_timely(view: BatchView, layout: Steps) -> None:
    """A collector with `compact_obs` drops an environment's own entries from `next`."""
    for key in (layout.reward, layout.done, layout.terminated):
        is_at_root = len(layout.places(key)) > 1 and path(view.find(key) or key)[0] != "next"
        if is_at_root and view.find(("collector", "traj_ids")) and not state_pairs(view):
            raise ValueError(
                f"The batch lacks {show(key)} and all next observations. What it holds at the root is the "
                "result of the step before. Collect without compact_obs."
            )


def _along(time: int, scan: Scan, x: Tensor, decay: Tensor) -> Tensor:
    if time == x.ndim - 1:
        return scan(x, decay)
    return scan(x.movedim(time, -1), decay.movedim(time, -1)).movedim(-1, time)


def _one_unless(flags: Tensor, dtype: torch.dtype) -> Tensor:
    """A factor to mask with. A CPU multiplies, and converts bytes, many at a time, but reads flags singly."""
    return (~flags).view(torch.uint8).to(dtype)
