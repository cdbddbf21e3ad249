"""The base of the built-in terms."""

from typing import Any

from torch import nn

from objectives._utils.checks import check_type
from objectives._utils.settings import Settings
from objectives.batch.metrics import Metric


class _Reports:
    """Unlike a property, it can be read on the class and replaced on an instance."""

    def __get__(self, term: "NamedTerm | None", kind: "type[NamedTerm]") -> Any:
        return kind._metrics if term is None else tuple(map(term._label, term._metric_names()))


class NamedTerm(Settings, nn.Module):
    """A term whose metrics are `<name>_<metric>` under any name but its class's."""

    name: str
    reports: Any = _Reports()
    _metrics: tuple[str, ...] = ()

    def __init__(self, name: str | None) -> None:
        super().__init__()
        if name is not None:
            check_type("name", name, str, 'a string such as "cost"')
            self.name = name

    def _metric_names(self) -> tuple[str, ...]:
        return self._metrics

    def _label(self, metric: str) -> str:
        return metric if self.name == type(self).name else f"{self.name}_{metric}"

    def _labelled(self, metrics: dict[str, Metric]) -> dict[str, Metric]:
        own = self.name == type(self).name
        return metrics if own else {self._label(name): metric for name, metric in metrics.items()}
