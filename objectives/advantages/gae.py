"""Generalised advantage estimation over environment steps."""

from torch import nn

from objectives._utils.checks import Scalar, check_number, check_type
from objectives._utils.keys import Key
from objectives._utils.numerics import wide
from objectives.advantages.module import BatchModule
from objectives.advantages.step_errors import error_keys, step_errors
from objectives.batch.layout import Keys, Steps
from objectives.batch.view import BatchView
from objectives.functional.value_norm import ValueNorm, check_value_norm
from objectives.scoring.modules import check_module


class GAE(BatchModule):
    """A[t] = δ[t] + γλ·A[t + 1], with δ[t] = r[t] + γ·V(next state) - V(state) (Schulman et al., 2016).

    Writes `advantage` and `value_target` with a trailing 1, as TorchRL does, and the critic's values.
    A terminated step has no future value, and a truncated one bootstraps from its own next state. The sum
    stops wherever the following step is not the successor, so a rollout may be flattened, joined or padded.
    Shuffled steps are refused.

    Args:
        critic: Writes `state_value`; it may be recurrent. With `None`, `state_value` and
            `("next", "state_value")` are read from the batch.
        gamma: The discount.
        lmbda: From 0, one-step errors, to 1, whole returns.
        value_norm: The `ValueNorm` of the critic's `ValueTerm`, if it has one.
        layout: `Steps()` or `Agents()`.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> later = {"reward": [1.0, 1.0], "state_value": [3.0, 5.0], "done": [0, 1], "terminated": [0, 0]}
        >>> batch = TensorDict(state_value=[2.0, 3.0], next=later, batch_size=[2])
        >>> o.GAE(None, gamma=0.9, lmbda=0.8)(batch)["advantage"].squeeze(-1)
        tensor([3.5000, 2.5000])
    """

    layout: Steps

    def __init__(
        self,
        critic: nn.Module | None,
        *,
        gamma: Scalar,
        lmbda: Scalar,
        value_norm: ValueNorm | None = None,
        layout: Steps = Steps(),
    ) -> None:
        super().__init__(layout)
        check_type("GAE's layout", layout, Steps, "Steps() or Agents() (for tokens use TokenGAE)")
        check_number("gamma", gamma, high=1)
        check_number("lmbda", lmbda, high=1)
        check_value_norm(value_norm)
        if critic is not None:
            check_module("critic", critic)
        self.critic = critic
        self.gamma = gamma
        self.lmbda = lmbda
        self.value_norm = value_norm
        self._declare()

    def set_keys(self, **keys: Keys | None) -> None:
        """Replace keys of the layout, as `Objective.set_keys` does."""
        self.layout = self.layout.with_keys(**keys)

    def _keys(self) -> tuple[list[Key], list[Key]]:
        return error_keys(self.critic, self.layout), [self.layout.advantage, self.layout.value_target]

    def _write(self, view: BatchView) -> None:
        errors = step_errors(view, self.critic, self.gamma, self.value_norm)
        advantage, moves = (
            errors.to_go(errors.delta, wide(self.gamma) * wide(self.lmbda)),
            errors.episodes.moves,
        )
        view.write(self.layout.advantage, moves.blank(advantage).unsqueeze(-1))
        view.write(self.layout.value_target, moves.blank(advantage + errors.value).unsqueeze(-1))
