"""Options that name a user's function, as ``module:function`` or ``file.py:function``.

This is the only place where a user's code is imported.
"""

import contextlib
import functools
import hashlib
import importlib
import sys
from collections.abc import Mapping
from importlib import util
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from objectives.recipes.run.errors import RunError, first_line

_CODE_OPTIONS = ("env", "network", "reward")
_importing: list[Path] = []


def import_function(name: str, flag: str) -> Any:
    """Import the function that `name` stands for. `flag` is the option that an error message names."""
    where, _, function = name.rpartition(":")
    if not where or not function:
        raise RunError(f"{flag} must be module:function or file.py:function, but is {name!r}.")
    file = _file_of(where)
    if file is None and where.endswith(".py"):
        raise RunError(f"cannot import {flag} {name}: there is no file {where}.")
    try:
        module = _import_module(where) if file is None else _import_file(file, file.read_bytes())
        return functools.reduce(getattr, function.split("."), module)
    except Exception as error:  # whatever the user's module raises
        raise RunError(f"cannot import {flag} {name}: {type(error).__name__}: {first_line(error)}") from error


def is_simulator(name: str) -> bool:
    """Whether `name` is one of a simulator's own tasks, such as ``vmas:balance``, and so no user's code."""
    return name.rpartition(":")[0] in ("vmas", "envpool")


def code_in(options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each option that names a user's code, with that name. Gymnasium's ``module:id`` imports code too."""
    values = {option: options.get(option) for option in _CODE_OPTIONS}
    return [
        (option, name)
        for option, value in values.items()
        for name in (value if isinstance(value, list) else [value])
        if isinstance(name, str) and ":" in name and not (option == "env" and is_simulator(name))
    ]


def source_of(name: str) -> Path | None:
    """The file or package that `name` leads to from here. Nothing is imported."""
    where = name.rpartition(":")[0]
    if (file := _file_of(where)) or where.endswith(".py"):
        return file
    package = where.partition(".")[0]
    with contextlib.suppress(ImportError, ValueError):
        if spec := PathFinder.find_spec(package, [str(Path.cwd()), *sys.path]) or util.find_spec(package):
            return Path(spec.origin or next(iter(spec.submodule_search_locations or ())))
    return None


def with_full_path(name: str) -> str:
    """``file.py:function`` as it is found from any folder. Other text stays as it is."""
    where, _, function = name.rpartition(":")
    return f"{file}:{function}" if where.endswith(".py") and (file := _file_of(where)) else name


def name_of(function: Any) -> str | None:
    """What `import_function` finds `function` by. None for a lambda, a partial, or one from a notebook."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name, file = getattr(function, "__qualname__", ""), getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not function:
        return None
    in_package = module.__package__ and module.__name__ != "__main__"
    return f"{module.__name__ if in_package else Path(file).resolve()}:{name}"


def refuse_training_on_import() -> None:
    """A script that holds both a function and the call of ``train`` would otherwise train again."""
    if _importing:
        raise RunError(f'{_importing[-1]} trains when imported. Put that under if __name__ == "__main__":')


def _file_of(where: str) -> Path | None:
    file = Path(where if where.endswith(".py") else f"{where}.py").expanduser()
    return file.resolve() if file.is_file() else None


def _import_module(name: str) -> ModuleType:
    # As for a script: an installed command does not look in the current folder by itself.
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


@functools.cache  # a file that holds several functions runs once, and again only if `content` has changed
def _import_file(file: Path, content: bytes) -> ModuleType:
    if Path(getattr(sys.modules["__main__"], "__file__", "")).resolve() == file:
        return sys.modules["__main__"]
    sys.path.append(str(file.parent))  # last, so that it finds its neighbours and hides no other module
    spec = util.spec_from_file_location(_module_name(file), file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    _importing.append(file)
    try:
        spec.loader.exec_module(module)
    finally:
        _importing.pop()
    return module


def _module_name(file: Path) -> str:
    """The file's own name, by which other processes find it, unless another module has that name."""
    with contextlib.suppress(ImportError, ValueError):
        if (spec := util.find_spec(file.stem)) and spec.origin == str(file):
            return file.stem
    return f"file_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
