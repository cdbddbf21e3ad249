"""Advantages for steps that another policy took."""

from torch import nn
from torchrl.modules import set_recurrent_mode

from objectives._utils.checks import Scalar, check_bound, check_number, check_type
from objectives._utils.keys import Key
from objectives._utils.numerics import bound, clamp_log_ratio
from objectives.advantages.module import BatchModule
from objectives.advantages.step_errors import error_keys, step_errors
from objectives.batch.layout import Keys, Steps
from objectives.batch.view import BatchView
from objectives.functional.scan import growing_sum, shift_left
from objectives.functional.value_norm import ValueNorm, check_value_norm
from objectives.scoring.log_probs import score_for_a_ratio, scorer_for
from objectives.scoring.modules import check_module
from objectives.scoring.workspace import Workspace


class VTrace(BatchModule):
    """x[t] = min(r, ρ)·δ[t] + γ·min(r, c)·x[t + 1], with GAE's δ and episodes (Espeholt et al., 2018).

    r is the ratio of the actor's probability to the old one, so run it before `Rescore`. Writes V + x as
    `value_target`, min(r, ρ)·(δ[t] + γ·x[t + 1]) as `advantage`, and the critic's values.

    Args:
        actor: The policy to learn about. With `None`, `log_prob` is read from the batch.
        critic: As for `GAE`.
        gamma: The discount.
        max_rho: ρ, the bound on the weight of a step's own error.
        max_c: c, the bound on the weight of later ones. Below 1 it also acts as GAE's λ.
        weighted: Whether the advantage holds min(r, ρ). That suits `Reinforce`; a surrogate such as `Clip`
            brings a ratio of its own.
        value_norm: As for `GAE`.
        layout: `Steps()` or `Agents()`.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> ended, zero = torch.tensor([False, True]), torch.zeros(2)
        >>> later = dict(reward=torch.tensor([0.0, 4]), state_value=zero, done=ended, terminated=ended)
        >>> now = {"log_prob": torch.tensor([1.0, 0.5]).log(), "old_log_prob": zero, "state_value": zero}
        >>> VTrace(None, None, gamma=0.5)(TensorDict({**now, "next": later}, [2]))["advantage"].flatten()
        tensor([1., 2.])
    """

    layout: Steps

    def __init__(
        self,
        actor: nn.Module | None,
        critic: nn.Module | None,
        *,
        gamma: Scalar,
        max_rho: Scalar | None = 1.0,
        max_c: Scalar | None = 1.0,
        weighted: bool = True,
        value_norm: ValueNorm | None = None,
        layout: Steps = Steps(),
    ) -> None:
        super().__init__(layout)
        check_type("VTrace's layout", layout, Steps, "Steps() or Agents()")
        check_number("gamma", gamma, high=1)
        check_bound("max_rho", max_rho, above=0)
        check_bound("max_c", max_c)
        check_value_norm(value_norm)
        if critic is not None:
            check_module("critic", critic)
        self.actor, self.critic, self.value_norm = actor, critic, value_norm
        self.gamma, self.max_rho, self.max_c, self.weighted = gamma, max_rho, max_c, weighted
        self._declare()

    def set_keys(self, **keys: Keys | None) -> None:
        """Replace keys of the layout, as `Objective.set_keys` does."""
        self.layout = self.layout.with_keys(**keys)

    def _keys(self) -> tuple[list[Key], list[Key]]:
        layout, scorer = self.layout, scorer_for(self.actor, self.layout)
        reads = [*scorer.in_keys, *scorer.old_keys, *error_keys(self.critic, layout)]
        return reads, [layout.advantage, layout.value_target]

    def _write(self, view: BatchView) -> None:
        errors = step_errors(view, self.critic, self.gamma, self.value_norm)
        layout, moves = self.layout, errors.episodes.moves
        advantage = target = errors.delta
        if 0 not in view.shape:
            with set_recurrent_mode(True):
                scores = score_for_a_ratio(self.actor, Workspace(view, moves))
            ratio = moves.blank(clamp_log_ratio(scores.log_prob - scores.old_log_prob())).exp()
            rho, decay = bound(ratio, None, self.max_rho), self.gamma * bound(ratio, None, self.max_c)
            shrinks = isinstance(self.max_c, int | float) and self.max_c <= 1
            x = errors.to_go(rho * errors.delta, decay, *(() if shrinks else (growing_sum,)))
            later = shift_left(x, 0, errors.episodes.time).masked_fill(errors.episodes.stops, 0)
            advantage = moves.blank((errors.delta + self.gamma * later) * (rho if self.weighted else 1))
            target = moves.blank(errors.value + x)
        view.write(layout.advantage, advantage.unsqueeze(-1))
        view.write(layout.value_target, target.unsqueeze(-1))
