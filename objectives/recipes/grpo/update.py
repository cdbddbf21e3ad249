"""The optimiser steps on one batch. Every collector, and any number of ranks, goes through this one class."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchrl.data import TensorDictReplayBuffer

from objectives import Objective, accumulate
from objectives.recipes.grpo.compiling import compile_layers
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.run import GuardedStep, Run


class Update:
    """Trains on a buffer for ``--epochs`` epochs, and returns the metrics of the last."""

    def __init__(
        self, model: LanguageModel, loss: Objective, optimizer: torch.optim.Optimizer, run: Run
    ) -> None:
        self._model, self._config, self._loss = model, model.config, loss
        self._step = GuardedStep(optimizer, max_grad_norm=model.config.max_grad_norm)
        self.compile_seconds = round(compile_layers(model), 3) if model.config.compile else 0.0
        self._replicated: Objective | DistributedDataParallel = loss
        if run.process_group is not None:
            self._replicated = DistributedDataParallel(loss, broadcast_buffers=False)

    def __call__(self, buffer: TensorDictReplayBuffer) -> dict[str, Tensor]:
        size = len(buffer) // self._config.minibatches
        for _ in range(self._config.epochs):
            minibatches = [buffer.sample(size) for _ in range(self._config.minibatches)]
            outs = [self._train_on(minibatch) for minibatch in minibatches]
            self._step.check(self._loss, minibatches)
        return {
            name: _summary(name, torch.stack([out[name] for out in outs])) for name in outs[0].sorted_keys
        }

    def _train_on(self, minibatch: TensorDictBase) -> TensorDictBase:
        with self._model.autocast():
            out = accumulate(self._replicated, minibatch, max_tokens=self._config.micro_batch_tokens)
        return out.set("grad_norm", self._step(out["total"]))


def _summary(name: str, by_minibatch: Tensor) -> Tensor:
    kind = name.partition("_")[0]
    if kind in ("max", "min"):
        return by_minibatch.max() if kind == "max" else by_minibatch.min()
    return by_minibatch.sum() if kind == "num" else by_minibatch.mean()
