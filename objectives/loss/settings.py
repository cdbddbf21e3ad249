"""Checks an assignment to an `Objective`, so that it takes effect in the next call or is refused."""

from collections.abc import Callable
from typing import Any

from objectives._utils.checks import check_type
from objectives._utils.settings import check_name, is_built_in
from objectives.batch.layout import Layout
from objectives.batch.layout.base import DEFAULT
from objectives.loss.reduction import check_reduction
from objectives.loss.terms import Terms, checked_filters
from objectives.scoring.log_probs import scorer_for
from objectives.scoring.modules import check_module

# Names that TorchRL's losses and our presets have, and what to do instead on an Objective.
_INSTEAD = {
    **dict.fromkeys(("clip_epsilon", "clip"), 'Set loss.terms["objective"].surrogate.eps'),
    **dict.fromkeys(("entropy_coeff", "entropy_coef", "entropy_bonus"), 'Set loss.terms["entropy"].coef'),
    **dict.fromkeys(("critic_coeff", "value_coef"), 'Set loss.terms["critic"].coef'),
    **dict.fromkeys(("clip_value", "value_clip"), 'Set loss.terms["critic"].clip'),
    "loss_critic_type": 'Set loss.terms["critic"].loss',
    "beta": 'Set loss.terms["kl"].coef',
    "actor": "Set actor_network",
    "critic": "Set critic_network",
    "kl": 'Add a term: loss.terms["kl"] = KLTerm(kl)',
    "normalize_advantage": "Run Whiten() on the batch first",
}


def assign(loss: Any, name: str, value: Any, store: Callable[[str, Any], None]) -> None:
    ours = is_built_in(loss)  # a subclass may read names of its own
    if name == "terms":
        value = value if isinstance(value, Terms) else Terms(value)
    elif name == "filters":
        value = checked_filters(value)
    elif name == "reduction":
        check_reduction(value, getattr(loss, "length", None))
    elif name == "length":
        check_reduction(loss.reduction, value)
    elif name == "layout":
        check_type("layout", value, Layout, "Steps(), Agents() or Tokens()")
        scorer_for(loss.actor_network, value)
    elif name == "actor_network" and hasattr(loss, "layout"):
        scorer_for(value, loss.layout)
    elif name == "loss_mask_key":
        loss.set_keys(mask=DEFAULT if value == "auto" else value)
    elif name == "critic_network":
        return _set_critic(loss, value)
    elif name in _INSTEAD and ours:
        raise AttributeError(f"Nothing reads {name} on an Objective. {_INSTEAD[name]}.")
    elif ours and hasattr(loss, "layout"):  # the constructor sets that last
        check_name(loss, name)
    return store(name, value)


def _set_critic(loss: Any, critic: Any) -> None:
    owners = [term for term in loss.terms.values() if hasattr(term, "critic")]
    if not owners:
        raise AttributeError(
            'No term has a critic to replace. Add one: loss.terms["critic"] = ValueTerm(critic).'
        )
    check_module("critic_network", critic)
    owners[0].critic = critic
