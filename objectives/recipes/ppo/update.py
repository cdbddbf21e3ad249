"""The epochs of one PPO update. Every collector, and any number of ranks, goes through this one class."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchrl.data import TensorDictReplayBuffer

from objectives import Objective, accumulate
from objectives.recipes.ppo.config import PPOConfig
from objectives.recipes.run import GuardedStep, Run


class Update:
    """Trains on a buffer for ``--epochs`` epochs, and returns the metrics of the last."""

    def __init__(
        self, config: PPOConfig, loss: Objective, optimizer: torch.optim.Optimizer, run: Run
    ) -> None:
        self._config, self._loss = config, loss
        self._step = GuardedStep(optimizer, max_grad_norm=config.max_grad_norm)
        self._replicated = None
        if run.process_group is not None:
            self._replicated = DistributedDataParallel(loss, broadcast_buffers=False)

    def __call__(self, buffer: TensorDictReplayBuffer) -> dict[str, Tensor]:
        for _ in range(self._config.epochs):
            # One shuffle an epoch, cut into views, is far cheaper than sampling each minibatch.
            minibatches = buffer.sample(len(buffer)).split(self._config.minibatch_size)
            outs = [self._train_on(minibatch) for minibatch in minibatches]
            self._step.check(self._loss, minibatches)
        with torch.no_grad():
            stacked = TensorDict.stack(outs)
            return {
                name: v.sum() if name.startswith("num_") else v.mean() for name, v in sorted(stacked.items())
            }

    def _train_on(self, minibatch: TensorDictBase) -> TensorDictBase:
        if self._replicated is None:
            out = self._loss(minibatch)
            out["total"].backward()
        else:  # ranks hold different numbers of valid steps, so a mean of their means would be wrong
            out = accumulate(self._replicated, minibatch)
        return out.set("grad_norm", self._step(out["total"]))
