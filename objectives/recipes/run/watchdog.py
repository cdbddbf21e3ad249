"""Stops all the processes of a run when one of them fails or falls silent.

A process that waits in a collective runs no Python in its main thread, so it sees no error and no signal.
Therefore the processes also talk through ``torchrun``'s store, in a thread. Another thread ends the process
if the main thread does not come back.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist

from objectives.recipes.run.errors import Interrupted, RunError, first_line, note

TIMEOUT = 60.0
_PERIOD = 0.2  # seconds between two heartbeats
_GRACE = 5.0  # seconds for the main thread to stop by itself, and for the others to learn why
_serial = itertools.count()  # a program may train several times, with one store
_active: list["Watchdog"] = []


class Watchdog:
    """Sends this process's heartbeat, and listens for that of the next rank.

    Attributes:
        timeout: The seconds of silence after which the run stops.
        rescue: Called before the process is ended from a thread.
        advice: What a message says after the cause.
        cause: Why the run stops, once that is known.
    """

    def __init__(self, timeout: float) -> None:
        try:
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(minutes=5)))
        except (RuntimeError, ValueError) as error:
            raise RunError(f"cannot join the other processes: {first_line(error)}") from error
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self.store = dist.PrefixStore(f"objectives/{attempt}/{next(_serial)}", store)
        self.timeout, self.advice = timeout, ""
        self.rescue: Callable[[], None] = lambda: None
        self.cause: str | None = None
        self._meetings, self._heard_at, self._closed = itertools.count(), time.monotonic(), threading.Event()
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._signals.settimeout(_PERIOD)
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup.fileno())
        self._threads = [  # two, since a call of the store blocks while the link is down
            threading.Thread(target=self._talk, args=(cast(Any, self.store).clone(),), daemon=True),
            threading.Thread(target=self._supervise, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def meet(self, stage: str, value: Any = None) -> list[Any]:
        """Wait until all ranks have reached `stage`, and return the `value` of each."""
        meeting = next(self._meetings)
        keys = [f"meeting/{meeting}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps([stage, value]))
        while not self.store.check(keys):
            if self.cause is not None:
                raise RunError(self.message())
            time.sleep(0.02)
        stages, values = zip(*map(json.loads, self.store.multi_get(keys)), strict=True)
        if len(set(stages)) > 1:
            raise RunError("some processes have finished, and others begin. Put the run on a shared disk.")
        return list(values)

    def message(self) -> str:
        return f"{self.cause} {self.advice}".strip()

    def close(self) -> None:
        """Stop watching, once the other ranks know the `cause`, if there is one."""
        self._closed.set()
        for thread in self._threads:
            thread.join(_GRACE + 1)
        with contextlib.suppress(AttributeError):
            signal.set_wakeup_fd(self._earlier_wakeup)
        self._signals.close()
        self._wakeup.close()

    def _talk(self, store: dist.Store) -> None:
        beats = 0
        try:
            while not self._closed.wait(_PERIOD) and self.cause is None and not store.check(["cause"]):
                store.add(f"beats/{self.rank}", 1)
                if beats < (beats := store.add(f"beats/{(self.rank + 1) % self.size}", 0)):
                    self._heard_at = time.monotonic()
            if self.cause is not None or store.check(["cause"]):  # the first to be published stands
                self.cause = store.compare_set("cause", "", self.cause or "").decode()
            # The store ends with its machine's processes, so none leaves before all are done with it.
            store.add("done", 1)
            deadline = time.monotonic() + _GRACE
            while store.add("done", 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.02)
        except RuntimeError:
            self.cause = self.cause or "the first machine of the run has gone."

    def _supervise(self) -> None:
        stops = b""
        while self.cause is None and not self._closed.is_set():
            with contextlib.suppress(TimeoutError):
                stops += bytes(n for n in self._signals.recv(64) if n in (signal.SIGINT, signal.SIGTERM))
            if len(stops) > 1:
                self.cause = f"rank {self.rank} was stopped by a second {signal.Signals(stops[-1]).name}."
            elif time.monotonic() - self._heard_at > self.timeout:
                self.cause = (
                    f"rank {self.rank} has not heard from rank {(self.rank + 1) % self.size} for "
                    f"{self.timeout:g} seconds (--rank-timeout). Check that machine and the network."
                )
        if self._closed.wait(_GRACE):
            return
        try:
            note(f"error: {self.message()}")
            self.rescue()
            for worker in multiprocessing.active_children():
                worker.kill()
        finally:
            os._exit(128 + stops[-1] if len(stops) > 1 else 1)


@contextlib.contextmanager
def watching(timeout: float = TIMEOUT) -> Iterator[Watchdog | None]:
    """Inside, an error on one rank stops all ranks with its message. It may be nested.

    There is no watchdog for a process on its own, or in a process group that the caller has made.
    """
    if _active:
        _active[0].timeout = timeout
    if _active or int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield _active[0] if _active else None
        return
    _active.append(watchdog := Watchdog(timeout))
    try:
        try:
            yield watchdog
        except Interrupted:  # all ranks have agreed on it, and the first may still be saving
            watchdog.meet("end")
            raise
        watchdog.meet("end")
    except Interrupted:
        raise
    except BaseException as error:
        if _is_lost_contact(error):
            watchdog.cause = watchdog.cause or f"another process of the run has ended ({first_line(error)})."
            raise RunError(watchdog.message()) from error
        kind = "" if isinstance(error, RunError) else f"{type(error).__name__}: "
        watchdog.cause = watchdog.cause or f"rank {watchdog.rank} stopped: {kind}{first_line(error)}"
        raise
    finally:
        _active.pop().close()


def _is_lost_contact(error: BaseException) -> bool:
    from_gloo = isinstance(error, RuntimeError) and ("gloo" in str(error) or "by peer" in str(error))
    return from_gloo or isinstance(error, dist.DistError)
