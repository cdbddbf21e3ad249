"""The optimiser steps on one batch. Every collector, and any number of ranks, goes through this one class."""

import time

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from objectives import Objective, accumulate
from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.run import GuardedStep, Run
from objectives.recipes.run.epoch import summarize
from objectives.recipes.run.ranks import replicate


class Update:
    """Trains on a buffer for ``--epochs`` epochs, and returns the metrics of the last."""

    def __init__(
        self, model: LanguageModel, loss: Objective, optimizer: torch.optim.Optimizer, run: Run
    ) -> None:
        self._model, self._config, self._loss = model, model.config, loss.to(model.device)
        self._step = GuardedStep(optimizer, max_grad_norm=model.config.max_grad_norm)
        self.compile_seconds = _compile(model) if model.config.compile else 0.0
        # With an adapter, activations are most of the memory, and a CPU gains little from large passes.
        is_lean = model.has_adapter and model.device.type == "cpu"
        self._max_tokens = model.config.micro_batch_tokens or (256 if is_lean else 4096)
        self._replicated = replicate(loss, run.process_group)

    def __call__(self, buffer: TensorDictReplayBuffer) -> dict[str, Tensor]:
        size = len(buffer) // self._config.minibatches
        for _ in range(self._config.epochs):
            minibatches = [buffer.sample(size) for _ in range(self._config.minibatches)]
            outs = [self._train_on(minibatch) for minibatch in minibatches]
            self._step.check(self._loss, minibatches)
        return summarize(outs)

    def _train_on(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        with self._model.autocast():
            out = accumulate(self._replicated, minibatch, max_tokens=self._max_tokens)
        return {**out, "grad_norm": self._step(out["total"])}


def _compile(model: LanguageModel) -> float:
    """Compile by a pass over a few tokens, and return the seconds taken."""
    start = time.perf_counter()
    model.compile()
    tokens = torch.arange(7, device=model.device).repeat(3, 1)
    batch = TensorDict(tokens=tokens, attention_mask=tokens >= 0, token_mask=tokens >= 4, batch_size=[3])
    with model.autocast():
        model.scorer(batch)["log_prob"].sum().backward()
    model.network.zero_grad()
    return round(time.perf_counter() - start, 3)
