"""Whether the steps were in time order when their advantages were computed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from objectives._keys import under_next
from objectives.advantages.scan import changes_next, shift_left
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding
from objectives.layout import Steps


def time_order(probe: Probe) -> Iterator[Finding]:
    """A shuffled batch is sound, unless its advantages were computed after the shuffle."""
    if not isinstance(probe.layout, Steps):
        return
    time = probe.view._time_dim()
    jumps = _jumps(probe, probe.layout, time)
    if jumps is None or jumps.float().mean() < 0.4:
        return
    still_to_come = probe.stored(probe.layout.advantage) is None
    if still_to_come or _computed_in_this_order(probe, probe.layout, jumps, time):
        yield Finding(
            "time_order",
            f"{jumps.float().mean():.0%} of the steps are not followed by their successor along dimension "
            f"{time}, so advantages computed on them are wrong. Run GAE on the rollout before it is "
            'shuffled, with time as the last dimension or the one named "time".',
        )


def _jumps(probe: Probe, layout: Steps, time: int) -> Tensor | None:
    """The steps that neither end an episode nor lead to the next one in the batch."""
    view, batch = probe.view, probe.batch
    if probe.stored(layout.done) is None or batch.shape[time] < 3:
        return None
    if layout.traj_ids is not None and probe.stored(layout.traj_ids) is not None:
        return changes_next(view.read(layout.traj_ids), time) & ~view.flag(layout.done) & probe.mask
    for key in probe.loss.in_keys:
        now, later = batch.get(key, None), batch.get(under_next(key), None)
        if (
            isinstance(now, Tensor)
            and isinstance(later, Tensor)
            and now.is_floating_point()
            and now is not later
        ):
            differs = (later != now.roll(-1, time)).reshape(*batch.shape, -1).any(-1)
            return view._fit(key, differs) & ~view.flag(layout.done) & probe.mask
    return None


def _computed_in_this_order(probe: Probe, layout: Steps, jumps: Tensor, time: int) -> bool:
    """Whether, at the jumps, one γ and λ give target = reward + γ·next value + γλ·following advantage."""
    keys = [layout.value_target, layout.reward, layout.state_value, under_next(layout.state_value)]
    if any(probe.stored(key) is None for key in keys):
        return False
    target, reward, value, next_value = (probe.view.number(key).expand(probe.view.shape) for key in keys)
    carried = target - value
    if probe.stored("is_init") is not None:
        carried = carried.masked_fill(probe.view.flag("is_init"), 0)
    following = shift_left(carried, 0, time)
    causes = torch.stack([next_value[jumps], following[jumps]], 1).cpu().double()
    rest = (target - reward)[jumps].cpu().double().unsqueeze(1)
    if len(rest) < 8 or not (causes.isfinite().all() and rest.isfinite().all()):
        return False
    return bool((causes @ torch.linalg.lstsq(causes, rest).solution - rest).abs().max() < 1e-3 * rest.std())
