"""Hooks for TorchRL's trainers."""

from typing import Any

from tensordict import TensorDictBase
from torchrl.trainers import Trainer, TrainerHookBase

from objectives._utils.checks import check_type
from objectives._utils.keys import missing
from objectives.functional.kl import KL


class AdaptKL(TrainerHookBase):
    """A hook that makes a TorchRL trainer call `kl.update` once for each rollout.

    No trainer does that by itself. Add the hook with `AdaptKL(kl).register(trainer)`.

    Args:
        kl: The KL penalty of the trainer's loss.
        key: The loss's output that measures the KL. The trainer averages it over the last epoch.
        steps: Passed on to `kl.update`.

    Examples:
        >>> from tensordict import TensorDict
        >>> from objectives import KL, Band
        >>> from objectives.compat import AdaptKL
        >>> kl = KL(0.2, adapt=Band(0.01))
        >>> AdaptKL(kl)(1, TensorDict(kl=0.05))  # as the trainer calls it
        >>> round(float(kl.coef), 2)
        0.3
    """

    def __init__(self, kl: KL, *, key: str = "kl", steps: float = 1) -> None:
        check_type("kl", kl, KL, "the loss's KL object")
        self.kl = kl
        self.key = key
        self.steps = steps

    def __call__(self, optim_steps: int, average_losses: TensorDictBase | None) -> None:
        if average_losses is None:
            return
        if self.key not in average_losses:
            raise missing([self.key], average_losses, "Give the loss this KL, or name its output with key=.")
        self.kl.update(average_losses[self.key], steps=self.steps)

    def register(self, trainer: Trainer, name: str = "adapt_kl") -> None:
        trainer.register_op("post_optim_complete_log", self)
        trainer.register_module(name, self)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing: the coefficient is saved and loaded with the loss."""
