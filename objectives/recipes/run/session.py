"""One run of a recipe, from its folder's creation to its summary."""

import contextlib
import os
import random
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.checkpoint import StopOnSignal

from objectives import audit
from objectives.recipes.run.checkpoint import load_checkpoint, save_checkpoint
from objectives.recipes.run.config import RunConfig, flag
from objectives.recipes.run.errors import Interrupted, RunError, note
from objectives.recipes.run.files import atomic_write, sync, write_json
from objectives.recipes.run.folder import (
    locked,
    new_folder_name,
    read_options,
    refuse_taken,
    resume_command,
    write_options,
)
from objectives.recipes.run.functions import code_in, refuse_training_on_import, source_of
from objectives.recipes.run.ranks import choose_device, joined
from objectives.recipes.run.report import Report
from objectives.recipes.run.restoring import RandomState, Stateful, edited_options, restore
from objectives.recipes.run.snapshot import Snapshot, digest, on_host
from objectives.recipes.run.threads import fitting_threads, using_threads
from objectives.recipes.run.trust import remember
from objectives.recipes.run.watchdog import watching

_Closable = TypeVar("_Closable", bound=Any)
# A sound batch can get these findings by chance. Any other shows that the update would be wrong.
_WARNINGS = ("no_signal", "no_gradient", "kl_clamp", "half_precision", "group_of_one", "nothing_valid")
# The options that may differ between the machines of a run.
_LOCAL = ("out", "device", "sampler_device", "threads", "logger", "progress", "ray_address")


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
        self._unsaved: Snapshot | None = None
        self._saving = threading.RLock()  # the watchdog saves from its own thread
        self._started_at = self._saved_at = time.monotonic()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            self._watchdog = self._cleanup.enter_context(watching())
            self._join()
            self._threads = self.config.threads
            if self._threads is None and self._resume and (self.path / "config.json").exists():
                self._threads = read_options(self.path).get("threads")
            self._cleanup.enter_context(using_threads(self._threads))
            self._cleanup = self._cleanup.pop_all()
        _seed_everything(self.config.seed)  # the same on all ranks, which so build the same networks
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is not None:
                self._save_last_whole_iteration()
        finally:
            self._cleanup.__exit__(kind, error, traceback)

    def _join(self) -> None:
        if self._watchdog is not None:
            self._watchdog.timeout = self.config.rank_timeout
            self._watchdog.rescue = self._save_last_whole_iteration
        Report.require_packages(self.config)
        self.device = choose_device(self.config.device)
        if self._resume:
            self.config = self.config.as_trained()
        elif self.config.out is not None:
            refuse_taken(self.config.out)
        self._ranks = self._cleanup.enter_context(joined(self.device, self._watchdog))
        self.rank, self.world_size, self.process_group = self._ranks.rank, self._ranks.size, self._ranks.group
        self.path: Path = self._ranks.gather(self.config.out or new_folder_name(self.config.recipe))[0]
        self._ranks.require_same(
            {"the command": "resume" if self._resume else "train"} | _comparable(self.config)
        )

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
        return f"Continue with: {resume_command(self.path)}"

    def closing(self, resource: _Closable) -> _Closable:
        """Return `resource`, and call its ``close`` when the run ends, however it ends."""
        return self._cleanup.enter_context(contextlib.closing(resource))

    def require_same(self, name: str, value: Any) -> None:
        """Stop the run if `value` differs between the ranks.

        Args:
            name: What the message calls it, such as "the data".
            value: Tensors and plain values, in any lists and dictionaries.
        """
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
        if self._threads is None:
            self._threads = fitting_threads(shared.values(), self.config.busy_cores)
            self._cleanup.enter_context(using_threads(self._threads))
        self._iterations, self._shared = iterations, shared
        self._options = {**self.config.to_json(), "threads": self._threads}
        self._per_rank = {**(per_rank or {}), "random": RandomState(self.device)}
        _seed_everything(self.seed)
        if self.is_main:
            self._cleanup.enter_context(locked(self.path))
        if self._resume:
            self._restore()
        for name, part in shared.items():
            self.require_same(f'the starting state ("{name}")', part.state_dict())
        remember(self._options)
        if self.is_main:
            self._open_folder()
            self._report = Report(self.config, self.path, done=self.iteration, total=iterations, x=x, y=y)
            self._cleanup.callback(self._report.close)
        if self._watchdog is not None:
            self._watchdog.advice = self.how_to_resume
        self._stop = self._cleanup.enter_context(StopOnSignal(on_request=_announce_stop))

    def audit(self, loss: torch.nn.Module, batch: TensorDictBase) -> None:
        """Audit the run's first batch. Call it before each update; later calls do nothing.

        Raises:
            RunError: If a finding shows that the batch is wrong. Other findings are printed as warnings.
        """
        for finding in audit(loss, batch).findings if self.iteration == 0 else ():
            message = f"the first batch fails the audit ({finding.check}). {finding.message}"
            if finding.check not in _WARNINGS:
                raise RunError(message)
            if self.is_main:
                note(f"warning: {message}")

    def log(self, metrics: Mapping[str, Any]) -> None:
        """End an iteration: record its scalars, and save a checkpoint if one is due.

        Raises:
            Interrupted: After saving, if Ctrl-C or SIGTERM came during the iteration.
        """
        self.iteration, self._unsaved = self.iteration + 1, None
        if self._report is not None:
            row = {name: v.item() if isinstance(v, torch.Tensor) else v for name, v in metrics.items()}
            self._report.add({"iteration": self.iteration, **row, "seconds": self._seconds()})
        is_due = time.monotonic() - self._saved_at >= self.config.checkpoint_seconds
        received = signal.Signals[self._stop.signal_name] if self._stop.requested else 0
        due, stop = self._ranks.largest(int(is_due), int(received))
        state = self._state()
        if due or stop or self.iteration == self._iterations:
            self._checkpoint(state)
        elif self.is_main:
            self._unsaved = Snapshot(state, self._shared.values())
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

    def _open_folder(self) -> None:
        """Record the options. On a resume, another device or number of threads holds only this time."""
        kept = {}
        if not self._resume:
            refuse_taken(self.path)  # again: it may have been taken while the recipe was being built
        elif (self.path / "config.json").exists():
            kept = {name: v for name, v in read_options(self.path).items() if name in ("device", "threads")}
        if self.iteration < self._iterations:
            (self.path / "summary.json").unlink(missing_ok=True)
        write_options(self.path, self._options | kept)

    def _state(self) -> dict[str, Any]:
        return {
            "iteration": self.iteration,
            "seconds": self._seconds(),
            "summary": self.summary,
            "options": self._options,
            "shared": {name: part.state_dict() for name, part in self._shared.items()},
            "per_rank": self._ranks.gather(
                {name: part.state_dict() for name, part in self._per_rank.items()}
            ),
        }

    def _checkpoint(self, state: dict[str, Any]) -> None:
        if self._report is not None:
            with self._saving:
                sync(self._report.table.path)  # so that no checkpoint is ever ahead of the rows
                save_checkpoint(self.path, state)
        self._saved_at = time.monotonic()

    def _save_last_whole_iteration(self) -> None:
        with self._saving:
            unsaved, self._unsaved = self._unsaved, None
            try:
                if unsaved is not None and unsaved.is_whole():
                    self._checkpoint(unsaved.state)
                    note(f"saved iteration {self.iteration}, the last whole one. {self.how_to_resume}")
            except (RunError, RuntimeError) as error:  # a full disk must not hide the first error
                note(f"iteration {self.iteration} was not saved: {error}")

    def _restore(self) -> None:
        # The first rank goes first, since it may set a damaged file aside.
        state = load_checkpoint(self.path, set_aside_damaged=True) if self.is_main else None
        self._ranks.largest(0)
        state = state if self.is_main else load_checkpoint(self.path)
        if len(set(self._ranks.gather(state and state["iteration"]))) > 1:
            raise RunError(f"the machines see different checkpoints in {self.path}. Put it on a shared disk.")
        if state is None:
            note(f"{self.path} has no checkpoint yet, so the run starts over.")
            return
        if (size := len(state["per_rank"])) != self.world_size:
            raise RunError(
                f"the run had {size} processes, and now has {self.world_size}. Resume it with {size}."
            )
        edited = edited_options(self.config, state["options"])
        if state["iteration"] > self._iterations:
            raise RunError(
                f"the run has done {state['iteration']} iterations, but is now to have {self._iterations}. "
                "--frames and --steps are totals: give a larger one."
            )
        restore(
            {**self._shared, **self._per_rank}, {**state["shared"], **state["per_rank"][self.rank]}, edited
        )
        self.iteration, self.summary = state["iteration"], state["summary"]
        self._started_at -= state["seconds"]


def _comparable(config: RunConfig) -> dict[str, Any]:
    """The options, without the paths: each machine may keep its copy of a file in a place of its own."""

    def without_path(value: Any) -> Any:
        if isinstance(value, list):
            return [without_path(item) for item in value]
        return "a path" if isinstance(value, str) and os.path.isabs(value) else value

    options = config.to_json()
    found = {flag(name): without_path(value) for name, value in options.items() if name not in _LOCAL}
    for option, name in code_in(options):
        source = source_of(name)
        code = source.read_text(encoding="latin-1") if source and source.is_file() else None
        found.setdefault(f"the code of {flag(option)}", []).append(
            digest([name.rpartition(":")[2], code])[:12]
        )
    return found


def _announce_stop(signal_name: str) -> None:
    # A signal may come in the middle of a print, which cannot be entered twice.
    with contextlib.suppress(OSError):
        os.write(
            2, f"\nobjectives: stopping after this iteration. Another {signal_name} stops now.\n".encode()
        )


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
