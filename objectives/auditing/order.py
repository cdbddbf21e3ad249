"""Whether the steps were in time order when their advantages were computed."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from objectives._utils.keys import under_next
from objectives.advantages.gae import other_trajectory_next, team_done
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding
from objectives.batch.layout import Steps
from objectives.functional.scan import changes_next, shift_left


def time_order(probe: Probe) -> Iterator[Finding]:
    """A shuffled or flattened batch is sound, unless its advantages took it for whole trajectories."""
    layout = probe.layout
    time = probe.view.time_dim()
    jumps = _jumps(probe, layout, time)
    if jumps is None:
        return
    ids, at_jumps = _ids(probe, layout), _at_jumps(probe, layout, jumps, time)
    # Short slices have many jumps too, but only a shuffle leaves a trajectory in several pieces.
    shuffled = jumps.float().mean() >= 0.4 and (ids is None or _in_pieces(ids, time))
    still_to_come = probe.stored(layout.advantage) is None
    cut_short = ids is not None and at_jumps == "stopped"
    if shuffled and (still_to_come or cut_short or at_jumps == "ran on"):
        yield Finding(
            "time_order",
            f"{jumps.float().mean():.0%} of the steps are not followed by their successor along dimension "
            f"{time}, so advantages computed on them are wrong. Run GAE on the rollout before it is "
            'shuffled or flattened, with time as the last dimension or the one named "time".',
        )
    elif at_jumps == "ran on":
        yield Finding(
            "time_order",
            f"At {int(jumps.sum())} steps the advantage includes that of another trajectory, which follows "
            f"along dimension {time}. Run GAE before the rollout is flattened, or keep each step's "
            "trajectory id and give GAE its key: layout=Steps(traj_ids=...).",
        )


def _ids(probe: Probe, layout: Steps) -> Tensor | None:
    if layout.traj_ids is None or probe.stored(layout.traj_ids) is None:
        return None
    return probe.view.read(layout.traj_ids)


def _in_pieces(ids: Tensor, time: int) -> bool:
    """Whether some trajectory breaks off at more than one place in the batch."""
    broken = ids[changes_next(ids, time)]
    return len(broken.unique()) < len(broken)


def _jumps(probe: Probe, layout: Steps, time: int) -> Tensor | None:
    """The steps that neither end an episode nor lead to the next one in the batch."""
    view, batch = probe.view, probe.batch
    if probe.stored(layout.done) is None or batch.shape[time] < 3:
        return None
    done, team = view.flag(layout.done), team_done(view)
    done = done if team is None else done | team
    if (ids := _ids(probe, layout)) is not None:
        return other_trajectory_next(view, ids, time) & ~done & probe.mask
    for key in probe.loss.in_keys:
        now, later = batch.get(key, None), batch.get(under_next(key), None)
        if (
            isinstance(now, Tensor)
            and isinstance(later, Tensor)
            and now.is_floating_point()
            and now is not later
        ):
            differs = (later != now.roll(-1, time)).reshape(*batch.shape, -1).any(-1)
            return view.fit(key, differs) & ~done & probe.mask
    return None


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
    carried = target - value
    if probe.stored("is_init") is not None:
        carried = carried.masked_fill(probe.view.flag("is_init"), 0)
    following = shift_left(carried, 0, time)
    causes = torch.stack([next_value[jumps], following[jumps]], 1).cpu().double()
    rest = (target - reward)[jumps].cpu().double().unsqueeze(1)
    if len(rest) < 8 or not (causes.isfinite().all() and rest.isfinite().all()):
        return None
    factors, noise = torch.linalg.lstsq(causes, rest).solution, 1e-3 * rest.std()
    if not (causes @ factors - rest).abs().max() < noise:
        return None
    return "ran on" if (causes[:, 1] * factors[1]).abs().max() > 10 * noise else "stopped"
