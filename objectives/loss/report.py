"""The loss's output: named scalars, and the merging of the outputs of a batch's parts."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from objectives._utils.distributed import Group, stack_over
from objectives._utils.numerics import add_up
from objectives.batch.metrics import (
    EffectiveSampleSize,
    ExplainedVariance,
    Max,
    Mean,
    Metric,
    Min,
    Setting,
    Sum,
    moments,
)
from objectives.batch.selection import Selection
from objectives.loss.reduction import Totals

# A subclass stands before its base.
_KINDS = {
    kind.__name__: kind for kind in (Sum, EffectiveSampleSize, ExplainedVariance, Mean, Min, Max, Setting)
}
_CARRIED = "_part:"


class Report:
    """The reduced terms and the metrics of one call, by name."""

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
        """The named scalars. With `totals` they also carry the statistics that `merge` needs."""
        total = add_up(list(self.losses.values()))
        out = {"total": total, **self.losses}
        with torch.no_grad():
            count = _like(valid.count(), total)
            if totals is not None:
                shares = {name: loss / totals.world_size for name, loss in out.items()}
                for name, share in {**shares, "num_valid": count}.items():
                    out[f"{_CARRIED}Sum:{name}"] = _like(share, total).reshape(1)
            out["num_valid"] = count
            for name, stats in self._statistics(valid, total).items():
                metric = self.metrics[name]
                out[name] = metric._value(stats)
                if totals is not None:
                    kind = next(label for label, known in _KINDS.items() if isinstance(metric, known))
                    out[f"{_CARRIED}{kind}:{name}"] = torch.stack([_like(each, total) for each in stats])
        return TensorDict(out, batch_size=())

    def _statistics(self, valid: Selection, like: Tensor) -> dict[str, list]:
        found, together = {}, {}
        for name, metric in self.metrics.items():
            if not isinstance(metric, Mean):
                found[name] = [metric._measure(_like(metric.values, like), metric.over or valid)]
            elif metric.over is None:
                together[name] = metric
            else:
                found.update(moments({name: metric}, metric.over, like.dtype))
        return {**moments(together, valid, like.dtype), **found} if together else found


def merge(outs: Sequence[TensorDictBase], group: Group) -> TensorDictBase:
    """The output that the whole batch would have given, without gradient."""
    carried = [sorted(key for key in out.keys() if key.startswith(_CARRIED)) for out in outs]  # noqa: SIM118
    if not carried or not carried[0] or any(keys != carried[0] for keys in carried):
        raise ValueError(
            "merge needs one or more outputs of this loss, each from a call with totals: "
            "loss(part, totals=loss.count(batch))."
        )
    keys = carried[0]
    sizes = [len(outs[0][key]) for key in keys]
    rows = torch.stack([torch.cat([out[key] for key in keys]) for out in outs])
    # Ranks may hold different numbers of parts, so each sends one row.
    mine = torch.cat(
        [_kind(key)._combine(part) for key, part in zip(keys, rows.split(sizes, 1), strict=True)]
    )
    merged = {}
    for key, part in zip(keys, stack_over(mine, group).split(sizes, 1), strict=True):
        merged[key.split(":", 2)[2]] = _kind(key)._value(list(_kind(key)._combine(part)))
    return TensorDict(merged, batch_size=())


def _kind(key: str) -> type[Metric]:
    return _KINDS[key.split(":")[1]]


def _like(value: Tensor | int, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return like.new_full((), value)
    if value.device != like.device:
        value = like.new_zeros(()) + value  # a host scalar reaches the device without a copy that waits
    return value if value.dtype is like.dtype else value.to(like.dtype)
