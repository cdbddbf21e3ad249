"""The epochs of one PPO update. Every collector, and any number of ranks, goes through this one class."""

import time
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from objectives import Objective, accumulate
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.ppo.flat import FlatParameters
from objectives.recipes.ppo.tracing import Step, Traced
from objectives.recipes.run import GuardedStep, Run
from objectives.recipes.run.compiler import can_compile
from objectives.recipes.run.epoch import summarize
from objectives.recipes.run.ranks import replicate


class Update:
    """Trains on a buffer for ``--epochs`` epochs, and returns the metrics of the last.

    Attributes:
        compile_seconds: The time that tracing and compiling have taken.
    """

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
        self._reporting_step: Step = self._step
        self._quiet_step: Step = self._step
        compile = config.compile and can_compile(run.device)
        if config.trace and self._alone:  # a trace would miss DDP's hooks and waits
            self._quiet_step = self._reporting_step = Traced(
                self._step, self._guard.rehearsal, compile=compile
            )
            if not compile:  # compiled, the metrics cost too little to be worth a second compilation
                self._quiet_step = Traced(self._step_without_metrics, self._guard.rehearsal, compile=False)
        elif compile:
            self._forward = torch.compile(self._forward, dynamic=False)
        self._warm: set[tuple[Step, torch.Size]] = set()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self, buffer: TensorDictReplayBuffer) -> dict[str, Tensor]:
        for step in [*[self._quiet_step] * (self._config.epochs - 1), self._reporting_step]:
            # One shuffle an epoch, cut into views, is far cheaper than sampling each minibatch.
            minibatches = buffer.sample(len(buffer)).exclude("index").split(self._config.minibatch_size)
            outs = [self._take(step, minibatch) for minibatch in minibatches]
            self._guard.check(self._loss, minibatches)  # the epoch's only wait for the device
        return summarize(outs)

    def _step(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        if self._alone:
            out = self._forward(minibatch)
            out["total"].backward()
        else:  # ranks hold different numbers of valid steps, so a mean of their means would be wrong
            out = accumulate(self._forward, minibatch)
        self._weights.take_gradients()
        return {**out.detach(), "grad_norm": self._guard(out["total"])}

    def _step_without_metrics(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        self._step(minibatch)
        return {}

    def _take(self, step: Step, minibatch: TensorDictBase) -> dict[str, Tensor]:
        if (step, minibatch.shape) in self._warm:
            return step(minibatch)
        start = time.perf_counter()
        out = step(minibatch)
        self.compile_seconds += time.perf_counter() - start
        self._warm.add((step, minibatch.shape))
        return out
