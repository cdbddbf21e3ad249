"""How many threads torch gets in a run."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import torch

from objectives.recipes.run.errors import note

# With fewer, a thread waits for the others longer than it works, and far longer if it has to share its core.
_WEIGHTS_PER_THREAD = 2**18


@contextlib.contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Set torch's threads, unless `count` is None or 0. Afterwards they are as before, in any case."""
    before, cores = torch.get_num_threads(), os.cpu_count()
    if count and count != before:
        if cores and count > cores:
            note(f"warning: {count} threads on {cores} cores are slow. Lower --threads.")
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


def fitting_threads(parts: Iterable[object], busy_cores: int) -> int:
    """What the environment asks for, or else as many as the weights of `parts` can keep at work."""
    most = torch.get_num_threads()  # torch has read the variables
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return most
    return max(min(max(map(_weights, parts), default=0) // _WEIGHTS_PER_THREAD + 1, most - busy_cores), 1)


def _weights(part: object) -> int:
    return sum(weight.numel() for weight in part.parameters()) if hasattr(part, "parameters") else 0
