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
    "objectives.batch_module": "objectives.batch.module",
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


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever stands in sys.modules afterwards, so both paths are one module.
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def moved(package: str, name: str) -> ModuleType:
    """A package's `__getattr__`, for programs that write `objectives.layout` without importing it."""
    if f"{package}.{name}" not in MOVED:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


sys.meta_path.append(_Aliases())
