"""The options that all recipes share, their checks, and their form in ``config.json``."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from objectives.recipes.run.errors import RunError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The base of a recipe's options. Each field becomes a flag, and its docstring the flag's help."""

    recipe: ClassVar[str]

    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    seed: int = 0
    """Seeds the networks, the environments and the sampling."""
    device: str = "auto"
    """Where to train: cpu, cuda, cuda:1, ... 'auto' is CUDA when there is one."""
    logger: Literal["tensorboard", "wandb"] | None = None
    """Where to log, besides metrics.csv."""
    checkpoint_seconds: float = 60.0
    """The time between checkpoints. 0 saves after every iteration."""
    progress: bool = True
    """Show a progress bar."""

    def __post_init__(self) -> None:
        self.require_between("seed", low=0, high=2**31 - 1)
        self.require_between("checkpoint_seconds", low=0)

    def require_positive(self, *names: str) -> None:
        """Refuse any of these options that is set, and is not a finite number above 0."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise RunError(f"{_flag(name)} must be above 0, but is {value}.")

    def require_between(self, *names: str, low: float, high: float = math.inf) -> None:
        """Refuse any of these options that is set, and is not a finite number from `low` to `high`."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and low <= value <= high):
                allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
                raise RunError(f"{_flag(name)} must be {allowed}, but is {value}.")

    def to_json(self) -> dict[str, Any]:
        """The recipe's name and options. Paths are absolute, so that a run resumes from any folder."""
        options = {
            name: str(value.resolve()) if isinstance(value, Path) else value
            for name, value in dataclasses.asdict(self).items()
        }
        return {"recipe": self.recipe, **options}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        hints = typing.get_type_hints(cls)
        options = {name: _revive(name, saved[name], hints.get(name)) for name in saved if name != "recipe"}
        try:
            return cls(**options)
        except TypeError as error:
            raise RunError(f"config.json does not fit the {cls.recipe} recipe: {error}.") from error


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _revive(name: str, value: Any, hint: Any) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = typing.get_args(hint) if is_union else (hint,)
    if isinstance(value, str) and Path in kinds:
        return Path(value)
    if isinstance(value, float) and value.is_integer() and int in kinds:  # other programs may write 3.0
        return int(value)
    if isinstance(value, str | None) and type(value) not in kinds and (int in kinds or float in kinds):
        raise RunError(f'"{name}" in config.json must be a number, but is {json.dumps(value)}.')
    if isinstance(value, list):
        each = next(iter(typing.get_args(hint)), None)
        return tuple(_revive(name, item, each) for item in value)
    return value
