"""Builds the output of a loss call, and merges the outputs of a batch's parts."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from objectives._utils.distributed import Group, stack_over
from objectives._utils.internals import scalars
from objectives._utils.numerics import add_up, like
from objectives.batch.metrics import KINDS, Mean, Metric, Sum, moments
from objectives.batch.selection import Selection
from objectives.loss.reduction import Totals

CARRIED = "_part:"  # an output carries statistics for `merge` as "_part:<kind of metric>:<name>"
_OF_SOME = " of some"  # follows the kind of a metric that has a selection of its own


class Report:
    """Collects the reduced terms and the metrics of one call, by name."""

    def __init__(self) -> None:
        self.losses: dict[str, Tensor] = {}
        self.metrics: dict[str, Metric] = {}

    def add_metrics(self, metrics: dict[str, Metric]) -> None:
        for name, metric in metrics.items():
            if not isinstance(metric, Metric):
                raise ValueError(f'The metric "{name}" must be wrapped in Mean, Sum, Max or Min.')
            if name in self.metrics or name.startswith("loss") or name in ("total", "num_valid"):
                raise ValueError(f'The metric name "{name}" is taken, or starts with "loss". Choose another.')
            self.metrics[name] = metric

    def output(self, valid: Selection, totals: Totals | None) -> TensorDictBase:
        """Return the named scalars. With `totals`, they also carry the statistics that `merge` needs."""
        total = add_up(list(self.losses.values()))
        out = {"total": total, **self.losses}
        with torch.no_grad():
            count = like(valid.count(), total)
            if totals is not None:
                shares = {name: loss / totals.world_size for name, loss in out.items()}
                for name, share in {**shares, "num_valid": count}.items():
                    out[f"{CARRIED}{Sum.kind}:{name}"] = like(share, total).reshape(1)
            out["num_valid"] = count
            for name, stats in self._statistics(valid, total).items():
                metric = self.metrics[name]
                out[name] = metric.result(stats)
                if totals is not None:
                    kind = metric.kind + ("" if metric.over is None else _OF_SOME)
                    out[f"{CARRIED}{kind}:{name}"] = torch.stack([like(each, total) for each in stats])
        return scalars(out)

    def _statistics(self, valid: Selection, total: Tensor) -> dict[str, list]:
        found, together = {}, {}
        for name, metric in self.metrics.items():
            if not isinstance(metric, Mean):
                found[name] = [metric.measure(like(metric.values, total), metric.over or valid)]
            elif metric.over is None:
                together[name] = metric
            else:
                found.update(moments({name: metric}, metric.over, total.dtype))
        return {**moments(together, valid, total.dtype), **found} if together else found


def merge(outs: Sequence[TensorDictBase], group: Group) -> TensorDictBase:
    """Return the output that the whole batch would have given, without gradient."""
    carried = [sorted(key for key in out.keys() if key.startswith(CARRIED)) for out in outs]  # noqa: SIM118
    if not carried or not carried[0] or any(keys != carried[0] for keys in carried):
        raise ValueError(
            "merge needs one or more outputs of this loss, each from a call with totals: "
            "loss(part, totals=loss.count(batch))."
        )
    keys = carried[0]
    sizes = [len(outs[0][key]) for key in keys]
    rows = torch.stack([torch.cat([out[key] for key in keys]) for out in outs])
    # Ranks may hold different numbers of parts, so each sends one row.
    mine = torch.cat([_kind(key).combine(part) for key, part in zip(keys, rows.split(sizes, 1), strict=True)])
    merged = {}
    for key, part in zip(keys, stack_over(mine, group).split(sizes, 1), strict=True):
        merged[key.split(":", 2)[2]] = _kind(key).result(list(_kind(key).combine(part)))
    return TensorDict(merged, batch_size=())


def kinds_of(out: TensorDictBase) -> dict[str, type[Metric] | None]:
    """The kind of each scalar in a part's output, or `None` for a mean over only some of the decisions."""
    return {
        key.split(":", 2)[2]: None if key.startswith(f"{CARRIED}{Mean.kind}{_OF_SOME}:") else _kind(key)
        for key in out.keys()  # noqa: SIM118
        if key.startswith(CARRIED)
    }


def _kind(key: str) -> type[Metric]:
    return KINDS[key.split(":")[1].removesuffix(_OF_SOME)]
