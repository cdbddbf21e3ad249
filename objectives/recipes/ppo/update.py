"""The epochs of one PPO update. Every collector, and any number of ranks, goes through this one class."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from objectives import Objective, accumulate
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.flat import FlatParameters
from objectives.recipes.ppo.metrics import epoch_metrics
from objectives.recipes.ppo.minibatches import Minibatches
from objectives.recipes.ppo.tracing import Traced
from objectives.recipes.run import GuardedStep, Run, RunError
from objectives.recipes.run.compiler import can_compile
from objectives.recipes.run.ranks import replicate


class Update:
    """Trains on a buffer for ``--epochs`` or until ``--stop-kl``, and returns the last epoch's metrics."""

    def __init__(
        self,
        config: PPOConfig,
        loss: Objective,
        weights: FlatParameters,
        optimizer: torch.optim.Optimizer,
        run: Run,
    ) -> None:
        start = time.perf_counter()
        self._config, self._loss, self._weights = config, loss, weights
        self._guard = GuardedStep(optimizer, max_grad_norm=config.max_grad_norm)
        self._alone = run.process_group is None
        self._forward: Any = replicate(loss, run.process_group)
        self._traced: Traced | None = None
        compile = config.compile and can_compile(run.device)
        if config.trace and self._alone:  # a trace would miss DDP's hooks and waits
            self._traced = Traced(self._step, loss, compile=compile)
        elif compile:
            self._forward = torch.compile(self._forward, dynamic=False)
        self._warm: set[torch.Size] = set()
        self._seconds = time.perf_counter() - start

    @property
    def compile_seconds(self) -> float:
        """The time that tracing and compiling have taken."""
        return self._seconds + (0.0 if self._traced is None else self._traced.seconds)

    def __call__(self, buffer: TensorDictReplayBuffer) -> dict[str, Tensor]:
        epochs, stop_kl = self._config.epochs, self._config.stop_kl
        if self._traced is not None:
            self._traced.doubt()
            if not self._guard.optimizer.state:  # or the first step would differ from the others
                with self._guard.rehearsal():
                    self._weights.take_gradients()
                    self._guard(self._weights.flat.new_zeros(()))
        for epoch in range(1, epochs + 1):
            # One shuffle an epoch, cut into views, is far cheaper than sampling each minibatch.
            minibatches = Minibatches(
                buffer.sample(len(buffer)).exclude("index"), self._config.minibatch_size
            )
            report = epoch == epochs or stop_kl is not None
            with _naming_lone_samples():
                outs = [self._take(minibatches, index, report) for index in range(len(minibatches))]
            self._guard.check(self._loss, minibatches)  # the epoch's only wait for the device
            if stop_kl is not None and epoch_metrics(outs)["kl_approx"] > stop_kl:
                break
        return epoch_metrics(outs)

    def _step(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        if self._alone:
            out = self._forward(minibatch)
            out["total"].backward()
        else:  # ranks hold different numbers of valid steps, so a mean of their means would be wrong
            out = accumulate(self._forward, minibatch)
        self._weights.take_gradients()
        return {**out.detach(), "grad_norm": self._guard(out["total"])}

    def _take(self, minibatches: Minibatches, index: int, report: bool) -> dict[str, Tensor]:
        if self._traced is not None:
            return self._traced(minibatches, index, report=report)
        minibatch = minibatches[index]
        if minibatch.shape in self._warm:
            return self._step(minibatch)
        start = time.perf_counter()
        out = self._step(minibatch)
        self._seconds += time.perf_counter() - start
        self._warm.add(minibatch.shape)
        return out


@contextlib.contextmanager
def _naming_lone_samples() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise RunError("BatchNorm cannot train on a minibatch of one. Change --minibatch-size.") from error
