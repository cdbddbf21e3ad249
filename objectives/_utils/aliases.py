"""Import paths that programs and pickles of earlier releases use, and where they lead."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "objectives._checks": "objectives._utils.checks",
    "objectives._distributed": "objectives._utils.distributed",
    "objectives._extras": "objectives._utils.extras",
    "objectives._keys": "objectives._utils.keys",
    "objectives._numerics": "objectives._utils.numerics",
    "objectives._parts": "objectives.loss.parts",
    "objectives._preserve": "objectives._utils.preserve",
    "objectives.advantages.scan": "objectives.functional.scan",
    "objectives.batch_module": "objectives.advantages.module",
    "objectives.correction": "objectives.terms.correction",
    "objectives.decisions": "objectives.scoring.decisions",
    "objectives.kl": "objectives.functional.kl",
    "objectives.layout": "objectives.batch.layout",
    "objectives.lm.token_scores": "objectives.functional.token_scores",
    "objectives.metrics": "objectives.batch.metrics",
    "objectives.objective": "objectives.loss.objective",
    "objectives.reduction": "objectives.loss.reduction",
    "objectives.report": "objectives.loss.report",
    "objectives.rescore": "objectives.advantages.rescore",
    "objectives.selection": "objectives.batch.selection",
    "objectives.splits": "objectives.loss.splits",
    "objectives.surrogates": "objectives.functional.surrogates",
    "objectives.view": "objectives.batch.view",
}

RETIRED = (
    *(f"objectives.scoring.{module}" for module in ("drawn", "joint", "plan", "written")),
    *(
        f"objectives.scoring.heads._{head}"
        for head in ("Categorical", "OneHot", "Normal", "IndependentNormal", "TanhNormal")
    ),
)
"""Modules and classes whose objects stand in pickles of format 1 as caches, which loading drops."""


class _Cache:
    """What such an object is read into."""


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED or name in RETIRED else None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in RETIRED:
            vars(module)["__getattr__"] = _retired_class
        else:  # an import gives whatever stands in sys.modules afterwards, so both paths are one module
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def _retired_class(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Cache


def moved(package: str, name: str) -> Any:
    """A package's `__getattr__`, for programs that write `objectives.layout` without importing it."""
    if f"{package}.{name}" in RETIRED:
        return _Cache
    if f"{package}.{name}" not in MOVED:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


sys.meta_path.append(_Aliases())
