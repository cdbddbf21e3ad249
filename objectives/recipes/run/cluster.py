"""Joining a Ray cluster, or starting one on this machine."""

import contextlib
import os
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from objectives._utils.extras import require
from objectives.recipes.run.errors import RunError, first_line


@contextlib.contextmanager
def ray_cluster(address: str | None, *, cpus: int) -> Iterator[None]:
    """Be connected to a cluster with at least `cpus` CPUs. A connection that the caller has made is kept."""
    if address is None:
        # Despite its name, this makes Ray listen on loopback only on any system.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = require("ray", "ray")
    with contextlib.ExitStack() as connection:
        if not ray.is_initialized():
            local = {"address": "local", "num_cpus": cpus, "include_dashboard": False}
            try:
                _knock(address)
                ray.init(
                    **({"address": address} if address else local), logging_level="error", log_to_driver=False
                )
            except (OSError, RuntimeError, ValueError) as error:
                raise RunError(
                    f"cannot reach Ray at {address or 'this machine'}: {first_line(error)}"
                ) from error
            connection.callback(ray.shutdown)
        if (found := ray.cluster_resources().get("CPU", 0)) < cpus:  # the actors would wait for ever
            raise RunError(f"--workers {cpus} needs as many CPUs, but the Ray cluster has {found:g}.")
        yield


def _knock(address: str | None) -> None:
    """Ray itself retries for minutes at a port where nothing listens."""
    if address is not None:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.port is not None:
            socket.create_connection((url.hostname, url.port), timeout=10).close()
