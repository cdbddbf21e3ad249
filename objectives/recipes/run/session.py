"""One run of a recipe, from its folder's creation to its summary."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import StopOnSignal

from objectives.recipes.run import folder
from objectives.recipes.run.checkpointer import Checkpointer
from objectives.recipes.run.config import RunConfig
from objectives.recipes.run.device import choose_device
from objectives.recipes.run.errors import Interrupted
from objectives.recipes.run.files import atomic_write, write_json
from objectives.recipes.run.functions import refuse_training_on_import
from objectives.recipes.run.guard import audit_first_batch
from objectives.recipes.run.ranks import comparable, joined
from objectives.recipes.run.report import Report
from objectives.recipes.run.restoring import RandomState, Stateful
from objectives.recipes.run.snapshot import digest, on_host
from objectives.recipes.run.threads import fitting_threads, using_threads
from objectives.recipes.run.trust import remember
from objectives.recipes.run.watchdog import watching

_Closable = TypeVar("_Closable", bound=Any)


class Run:
    """The bookkeeping around a training loop: folder, seeds, ranks, metrics, checkpoints and signals.

    ::

        with Run(config, resume=resume) as run:
            config = run.config
            ...  # build everything; an error here leaves no folder behind
            run.start(iterations, shared={"policy": actor, "optimizer": optimizer})
            for _ in range(run.iteration, iterations):
                run.log({"frames": ..., "return": ...})
            return run.finish(eval_return=...)

    Under ``torchrun`` every rank makes the same calls, and only the first one writes. If an exception
    ends the run before the optimiser has stepped again, the last whole iteration is saved.

    Attributes:
        config: The options. For a run of an earlier release, they have the defaults that it began with.
        device: The device that this process trains on.
        iteration: The number of finished iterations, also after a resume.
        summary: What ``summary.json`` will hold. Entries survive a resume.
        process_group: The group of all ranks, or None for a process on its own.
    """

    def __init__(self, config: RunConfig, *, resume: bool = False) -> None:
        refuse_training_on_import()
        self.config, self._resume = config, resume
        self.iteration = 0
        self.summary: dict[str, Any] = {}
        self._report: Report | None = None
        self._started_at = self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._watchdog = cleanup.enter_context(watching(self.config.rank_timeout))
            Report.require_packages(self.config)
            self.device = choose_device(self.config.device)
            if self._resume:
                self.config = self.config.as_trained()
            elif self.config.out is not None:
                folder.refuse_taken(self.config.out)
            self._ranks = ranks = cleanup.enter_context(joined(self.device, self._watchdog))
            self.rank, self.world_size, self.process_group = ranks.rank, ranks.size, ranks.group
            self.path: Path = ranks.gather(self.config.out or folder.new_name(self.config.recipe))[0]
            ranks.require_same({"whether to resume": self._resume, **comparable(self.config)})
            cleanup.enter_context(using_threads(self.config.threads))
            self._cleanup = cleanup.pop_all()
        seed_everything(self.config.seed)  # the same on all ranks, which so build the same networks
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the run folder."""
        return self.rank == 0

    @property
    def seed(self) -> int:
        """A seed of this rank's own, which differs from that of any rank of any other ``--seed``."""
        return int(np.random.SeedSequence([self.config.seed, self.rank]).generate_state(1)[0] >> 1)

    @property
    def how_to_resume(self) -> str:
        """The last sentence of a message that ends the run."""
        return folder.how_to_resume(self.path)

    def closing(self, resource: _Closable) -> _Closable:
        """Return `resource`, and call its ``close`` when the run ends, however it ends."""
        return self._cleanup.enter_context(contextlib.closing(resource))

    def require_same(self, name: str, value: Any) -> None:
        """Stop the run if the tensors or plain values in `value`, called `name`, differ between ranks."""
        if self.world_size > 1:
            self._ranks.require_same({f"the hash of {name}": digest(value)[:12]})

    def start(
        self,
        iterations: int,
        *,
        shared: Mapping[str, Stateful],
        per_rank: Mapping[str, Stateful] | None = None,
        x: str = "frames",
        y: str = "return",
    ) -> None:
        """Choose the threads, and create the folder or restore the parts from its checkpoint.

        Args:
            iterations: How many times `log` is called in a whole run.
            shared: The parts that are equal on all ranks.
            per_rank: The parts that are not, such as environments. The random state is added to them.
            x: The metric that measures progress, for the curve and the logger's steps.
            y: The metric that the curve and the progress bar show.
        """
        if (threads := self.config.threads) is None:
            threads = fitting_threads(shared.values(), self.config.busy_cores)
            self._cleanup.enter_context(using_threads(threads))
        self._iterations, self._options = iterations, {**self.config.to_json(), "threads": threads}
        per_rank = {**(per_rank or {}), "random": RandomState(self.device)}
        self._checkpointer = Checkpointer(self.path, self._ranks, shared, per_rank)
        seed_everything(self.seed)
        if self.is_main:
            self._cleanup.enter_context(folder.locked(self.path))
        if self._resume and (state := self._checkpointer.restore(self.config, iterations)):
            self.iteration, self.summary = state["iteration"], state["summary"]
            self._started_at -= state["seconds"]
        for name, part in shared.items():
            self.require_same(f'the starting state ("{name}")', part.state_dict())
        remember(self._options)
        if self.is_main:
            folder.write_options(self.path, self._options, resume=self._resume)
            if self.iteration < iterations:
                (self.path / "summary.json").unlink(missing_ok=True)
            self._report = self.closing(
                Report(self.config, self.path, done=self.iteration, total=iterations, x=x, y=y)
            )
        if self._watchdog is not None:
            self._watchdog.advice, self._watchdog.rescue = self.how_to_resume, self._checkpointer.rescue
        self._stop = self._cleanup.enter_context(StopOnSignal(on_request=_announce_stop))
        self._cleanup.callback(self._checkpointer.rescue)

    def audit(self, loss: torch.nn.Module, batch: TensorDictBase) -> None:
        """Audit the run's first batch. Call it before each update; later calls do nothing.

        Raises:
            RunError: If a finding shows that the batch is wrong. Other findings are printed as warnings.
        """
        if self.iteration == 0:
            audit_first_batch(loss, batch, warn=self.is_main)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """End an iteration: record its scalars, and save a checkpoint if one is due.

        Raises:
            Interrupted: After saving, if Ctrl-C or SIGTERM came during the iteration.
        """
        self.iteration += 1
        if self._report is not None:
            row = {name: v.item() if isinstance(v, torch.Tensor) else v for name, v in metrics.items()}
            self._report.add({"iteration": self.iteration, **row, "seconds": self._seconds()})
        is_due = time.monotonic() - self._saved_at >= self.config.checkpoint_seconds
        received = signal.Signals[self._stop.signal_name] if self._stop.requested else 0
        due, stop = self._ranks.largest(int(is_due), int(received))
        progress = {"iteration": self.iteration, "seconds": self._seconds(), "summary": self.summary}
        save = bool(due or stop) or self.iteration == self._iterations
        self._checkpointer.record({**progress, "options": self._options}, save=save)
        if save:
            self._saved_at = time.monotonic()
        if stop:
            message = f"stopped by {signal.Signals(stop).name}, and saved iteration {self.iteration}."
            raise Interrupted(f"{message} {self.how_to_resume}", stop)

    def save(self, name: str, state: Any) -> None:
        """Write `state` into the run folder with ``torch.save``."""
        if self.is_main:
            with atomic_write(self.path / name) as file:
                torch.save(on_host(state), file)

    def finish(self, **results: Any) -> dict[str, Any]:
        """Write ``curve.png`` and ``summary.json``, whose presence marks the run as finished."""
        self.summary.update(results, seconds=self._seconds())
        if self._report is not None:
            self._report.draw_curve()
            write_json(self.path / "summary.json", self.summary)
        return {**self.summary, "out": str(self.path)}

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started_at, 3)


def _announce_stop(name: str) -> None:
    # A signal may come in the middle of a print, which cannot be entered twice.
    with contextlib.suppress(OSError):
        os.write(2, f"\nobjectives: stopping after this iteration. Another {name} stops now.\n".encode())


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
