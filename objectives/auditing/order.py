"""Whether the steps were in time order when their advantages were computed."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from objectives._utils.checks import BatchFault
from objectives._utils.keys import under_next
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding
from objectives.batch.episodes import find_episodes
from objectives.batch.layout import Steps
from objectives.functional.scan import shift_left


def time_order(probe: Probe) -> Iterator[Finding]:
    """Our advantage modules follow the episodes. Another library's may have run across their ends."""
    layout, view = probe.layout, probe.view
    if probe.stored(layout.done) is None or probe.stored(layout.terminated) is None or 0 in view.shape:
        return
    running = ~view.flag(layout.done) & probe.mask
    time = view.time_dim()
    faults = ("ran on",) if view.trajectory_ids() is None else ("ran on", "stopped")
    try:
        episodes = find_episodes(view)
    except BatchFault as fault:  # a shuffled batch is sound, if its advantages were computed before
        if probe.stored(layout.advantage) is None:
            yield Finding(fault.check, str(fault))
        elif _at_jumps(probe, layout, _without_last(running, time), time) in faults:
            yield Finding(fault.check, f"The advantages were computed in this order. {fault}")
        return
    jumps = episodes.stops & running
    if episodes.time != time:
        jumps = _without_last(running, time)
    if _at_jumps(probe, layout, jumps, time) == "ran on":
        yield Finding(
            "time_order",
            f"At {int(jumps.sum())} steps the advantage includes that of another trajectory, which follows "
            f"along dimension {time}. Use objectives.GAE, or compute the advantages before the "
            'rollout is flattened, with time as the last dimension or the one named "time".',
        )


def _without_last(flags: Tensor, time: int) -> Tensor:
    return flags & shift_left(torch.ones_like(flags), False, time)


def _at_jumps(probe: Probe, layout: Steps, jumps: Tensor, time: int) -> Literal["stopped", "ran on"] | None:
    """What the sum did at the jumps, by a fit of target = reward + γ·next value + γλ·following advantage.

    `None` where no γ and λ fit, as for advantages that were computed in another order.
    """
    keys = [layout.value_target, layout.reward, layout.state_value, under_next(layout.state_value)]
    if any(probe.stored(key) is None for key in keys):
        return None
    try:
        target, reward, value, next_value = (probe.view.number(key).expand(probe.view.shape) for key in keys)
    except ValueError:  # such as several rewards a step: GAE did not make these advantages
        return None
    following = shift_left(target - value, 0, time)
    causes = torch.stack([next_value[jumps], following[jumps]], 1).cpu().double()
    rest = (target - reward)[jumps].cpu().double().unsqueeze(1)
    if len(rest) < 8 or not (causes.isfinite().all() and rest.isfinite().all()):
        return None
    factors, noise = torch.linalg.lstsq(causes, rest).solution, 1e-3 * rest.std()
    if not (causes @ factors - rest).abs().max() < noise:
        return None
    return "ran on" if (causes[:, 1] * factors[1]).abs().max() > 10 * noise else "stopped"
