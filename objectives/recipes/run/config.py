"""The options that all recipes share, their checks, and their form in ``config.json``."""

import dataclasses
import json
import math
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from objectives._utils.extras import require
from objectives.recipes.run.errors import RunError
from objectives.recipes.run.folder import read_options
from objectives.recipes.run.functions import name_of, with_full_path
from objectives.recipes.run.trust import require_trusted
from objectives.recipes.run.upgrade import former_defaults
from objectives.recipes.run.watchdog import TIMEOUT

if TYPE_CHECKING:
    Json = str | Mapping[str, Any]
else:  # on the command line and in config.json it is text
    Json = str

_LARGEST = 3.4e38  # of float32, in which most options end up
_MOST_THREADS = 1024  # far more would abort the process
_UNSAVED = "<from Python: "


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The base of a recipe's options. Each field becomes a flag, and its docstring the flag's help."""

    recipe: ClassVar[str]
    # The options that a resumed run must keep. An edit of any other takes effect.
    fixed: ClassVar[tuple[str, ...]] = ("seed",)

    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    seed: int = 0
    """Seeds the networks, the environments and the sampling."""
    device: str = "auto"
    """Where to train: cpu, cuda, cuda:1, ... 'auto' is CUDA if there is a GPU."""
    threads: int | None = None
    """Torch's threads. By default OMP_NUM_THREADS, or else by the size of the networks. 0: torch's choice."""
    logger: Literal["tensorboard", "wandb"] | None = None
    """Where to log, besides metrics.csv."""
    checkpoint_seconds: float = 60.0
    """The time between checkpoints. 0 saves after every iteration."""
    rank_timeout: float = TIMEOUT
    """Under torchrun, stop when another process has given no sign of life for this many seconds."""
    progress: bool = True
    """Show a progress bar."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, str | os.PathLike) and field.type in (Path, Path | None):
                object.__setattr__(self, field.name, Path(value).expanduser())
            if isinstance(value, float) and _LARGEST < abs(value) < math.inf:
                raise RunError(f"{flag(field.name)} must be at most {_LARGEST}, but is {value}.")
        self.require_between("seed", low=0, high=2**31 - 1)
        self.require_between("checkpoint_seconds", low=0)
        self.require_between("rank_timeout", low=1)
        self.require_between("threads", low=0, high=_MOST_THREADS)

    @property
    def busy_cores(self) -> int:
        """How many cores the run's other processes need."""
        return 0

    def require_positive(self, *names: str) -> None:
        """Refuse any of these options that is set, and is not a finite number above 0."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise RunError(f"{flag(name)} must be above 0, but is {value}.")

    def require_between(self, *names: str, low: float, high: float = math.inf) -> None:
        """Refuse any of these options that is set, and is not a finite number from `low` to `high`."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and low <= value <= high):
                allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
                raise RunError(f"{flag(name)} must be {allowed}, but is {value}.")

    def keep_as_json(self, name: str, *, example: str) -> None:
        """Store an option that is a JSON object as text, so that a resumed run gets the very same."""
        if (given := getattr(self, name)) is not None:
            try:
                fields = {**(json.loads(given) if isinstance(given, str) else given)}
                object.__setattr__(self, name, json.dumps(fields, ensure_ascii=False))
            except (TypeError, ValueError):
                wanted = f"a JSON object, such as '{example}'"
                raise RunError(f"{flag(name)} must be {wanted}, but is {given}.") from None

    def to_json(self) -> dict[str, Any]:
        """The recipe's name and options. Paths are absolute, so that a run resumes from any folder.

        A function is saved by the name that imports it. Of one without such a name only a note is saved,
        which `from_json` refuses.
        """
        options = {field.name: _saved(getattr(self, field.name)) for field in dataclasses.fields(self)}
        return {"recipe": self.recipe, **options}

    @classmethod
    def from_json(cls, saved: dict[str, Any], /, **given: Any) -> Self:
        """The inverse of `to_json`, with `given` in place of saved options. It trusts any code."""
        hints, names = typing.get_type_hints(cls), saved.keys() - {"recipe", "format"}
        options = {name: _revived(name, saved[name], hints.get(name, Any)) for name in sorted(names)}
        try:
            return cls(**options | given)
        except TypeError as error:
            raise RunError(f"config.json does not fit the {cls.recipe} recipe: {error}.") from error

    @classmethod
    def from_folder(cls, folder: str | Path, *, trust_code: bool = False, **given: Any) -> Self:
        """Read the options of the run in `folder`, which becomes ``out``.

        Args:
            trust_code: Accept code that the folder names, although you have not trained with it.
            given: Options in place of the folder's.

        Raises:
            RunError: If the folder names code that is not trusted.
        """
        folder = Path(folder).expanduser()
        saved = {name: value for name, value in read_options(folder).items() if name not in given}
        config = cls.from_json(saved, **given, out=folder)
        if not trust_code:
            require_trusted(folder, {name: v for name, v in config.to_json().items() if name not in given})
        return config

    def as_trained(self) -> Self:
        """These options, with the defaults and the threads that the run in ``out`` began with.

        A program that resumes a run of an earlier release does not set the options that came later.
        """
        if self.out is None or not (self.out / "config.json").exists():
            return self
        stored, defaults = read_options(self.out), {f.name: f.default for f in dataclasses.fields(self)}
        kept = {
            name: former
            for name, former in {**former_defaults(stored), "threads": stored.get("threads")}.items()
            if name in defaults and getattr(self, name) == defaults[name] and stored.get(name) == former
        }
        return dataclasses.replace(self, **kept)


def flag(name: str) -> str:
    """How the command spells an option."""
    return "--" + name.replace("_", "-")


def _saved(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value.resolve())
    if isinstance(value, str):
        return with_full_path(value)
    if isinstance(value, tuple | list):
        return [_saved(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {str(name): _saved(item) for name, item in value.items()}
    if isinstance(value, int | float | None):
        return float(value) if isinstance(value, float) else value  # numpy's float is one too
    return name_of(value) or f"{_UNSAVED}{getattr(value, '__name__', type(value).__name__)}>"


def _revived(name: str, value: Any, hint: Any) -> Any:
    pydantic, found = require("pydantic", "train"), f'"{name}" in config.json is {json.dumps(value)}'
    if _UNSAVED in str(value):
        raise RunError(
            f"{found}, which cannot be imported. Write file.py:function there, or pass the config from "
            "Python, as in train(config, resume=True)."
        )
    if isinstance(value, dict) and name.endswith("_kwargs") and hint == str | None:
        return value  # typed in as an object, which `keep_as_json` makes text
    try:
        return pydantic.TypeAdapter(hint).validate_python(value)
    except pydantic.ValidationError as error:
        raise RunError(f"{found}. {error.errors()[0]['msg']}.") from None
    except pydantic.PydanticUserError:  # a subclass's option, of a type that only it knows
        return value
