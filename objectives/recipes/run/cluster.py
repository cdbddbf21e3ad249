"""Joining a Ray cluster, or starting one on this machine, and sending the user's code to its workers."""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from objectives._utils.extras import require
from objectives.recipes.run.errors import RunError, first_line
from objectives.recipes.run.functions import code_in, source_of

# Despite its name, the first makes Ray listen on loopback only, on any system.
_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

# A module's source, run as if from its own place, so that it finds the files beside it where those exist.
_COPY = """__file__ = {file!r}
__import__("sys").path.append({root!r})
globals().get("__path__", []).append({folder!r})
exec(compile({source!r}, __file__, "exec"))
"""


@contextlib.contextmanager
def ray_cluster(address: str | None, *, cpus: int, options: Mapping[str, Any]) -> Iterator[bool]:
    """Be connected to a cluster with at least `cpus` CPUs, whose workers get the code that `options` name.

    A connection that the caller has made is kept as it is. The result says whether the code was sent.
    """
    ray = require("ray", "ray")
    with contextlib.ExitStack() as connection:
        if is_ours := not ray.is_initialized():
            settings: dict[str, Any] = {"address": address}
            if address is None:
                settings = {"address": "local", "num_cpus": cpus, "include_dashboard": False}
                connection.enter_context(mock.patch.dict(os.environ, _LOCAL))
                # TorchRL has imported Ray already, so this process has read the variable before.
                constants = require("ray._private.ray_constants", "ray")
                connection.enter_context(mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False))
            copies = Path(connection.enter_context(tempfile.TemporaryDirectory()))
            if modules := _copy_modules(options, copies):
                settings["runtime_env"] = {"py_modules": modules}
            try:
                _knock(address)
                ray.init(**settings, logging_level="error", log_to_driver=False)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise RunError(
                    f"cannot reach Ray at {address or 'this machine'}: {first_line(error)}"
                ) from error
            connection.callback(ray.shutdown)
        if (found := ray.cluster_resources().get("CPU", 0)) < cpus:  # the actors would wait for ever
            raise RunError(f"--workers {cpus} needs as many CPUs, but the Ray cluster has {found:g}.")
        yield is_ours


def _copy_modules(options: Mapping[str, Any], copies: Path) -> list[str]:
    """Copy the modules that came from beside the user's code or script. Return the top-level ones."""
    sources = [source for _, name in code_in(options) if (source := source_of(name))]
    roots = {source.parents[source.name == "__init__.py"] for source in sources} | {
        Path(sys.path[0]).resolve()
    }
    roots = {root for root in roots if root.name not in ("site-packages", "dist-packages")}
    for name, module in list(sys.modules.items()):
        parts, file = name.split("."), Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if file.suffix != ".py" or parts[0] in ("objectives", "objectives_envs", "__main__", "__mp_main__"):
            continue
        parts += ["__init__"] * (file.name == "__init__.py")
        if len(file.parents) >= len(parts) and (root := file.parents[len(parts) - 1]) in roots:
            text = _COPY.format(
                file=str(file), root=str(root), folder=str(file.parent), source=file.read_bytes()
            )
            copy = copies.joinpath(*parts).with_suffix(".py")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, encoding="utf-8")
    return [str(path) for path in copies.iterdir()]


def _knock(address: str | None) -> None:
    """Ray itself retries for minutes at a port where nothing listens."""
    if address is not None:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.port is not None:
            socket.create_connection((url.hostname, url.port), timeout=10).close()
