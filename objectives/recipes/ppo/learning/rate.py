"""The learning rate of each update: annealed, and adapted to the KL."""

import torch

from objectives.recipes.ppo.config import PPOConfig

_STEP, _LOWEST, _HIGHEST = 1.5, 1e-5, 1e-2
# In this last part of a run the KL that is aimed at falls to 0, or adapting would undo the annealing.
_LAST_PART = 0.25


class LearningRate:
    """Sets the rate of `optimizer`, a tensor, by ``--lr``, ``--anneal-lr`` and ``--adaptive-lr``.

    The adapted factor lies in the optimiser's parameter group, so a checkpoint of the optimiser holds it.

    Attributes:
        value: The rate of the latest update.
    """

    def __init__(self, config: PPOConfig, optimizer: torch.optim.Optimizer) -> None:
        self._config, self._optimizer, self._left = config, optimizer, 1.0
        self.value = config.lr

    def begin(self, iteration: int) -> None:
        """Set the rate for this iteration's update."""
        config, group = self._config, self._optimizer.param_groups[0]
        self._left = 1 - iteration / config.iterations if config.anneal_lr else 1.0
        if config.adaptive_lr is not None and group.get("first_lr") != config.lr:  # or edited since
            group.update(first_lr=config.lr, factor=1.0)
        factor = 1.0 if config.adaptive_lr is None else group.get("factor", 1.0)
        self.value = config.lr * factor * self._left
        group["lr"].fill_(self.value)

    def adapt(self, kl: torch.Tensor) -> None:
        """Take in the update's KL."""
        config, group = self._config, self._optimizer.param_groups[0]
        if config.adaptive_lr is None:
            return
        factor, excess = (
            group.get("factor", 1.0),
            float(kl) / (config.adaptive_lr * min(self._left / _LAST_PART, 1)),
        )
        if excess > 2:
            group["factor"] = max(factor / _STEP, min(factor, _LOWEST / config.lr))
        elif excess < 0.5:
            group["factor"] = min(factor * _STEP, max(factor, _HIGHEST / config.lr))
