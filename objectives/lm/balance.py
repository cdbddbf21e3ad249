"""The loss that keeps a mixture of experts from sending all tokens to a few of them."""

from typing import Any

import torch
from torch import Tensor, nn

from objectives._utils.checks import Scalar, check_number
from objectives._utils.keys import Key
from objectives._utils.numerics import widen
from objectives.batch.layout import Layout
from objectives.batch.metrics import Mean
from objectives.lm._patches import calling_model
from objectives.lm._readers import input_device, run_whole, transformer_of
from objectives.scoring.decisions import Decisions
from objectives.terms.named import NamedTerm
from objectives.terms.protocol import TermOutput

BALANCE = "balance_loss"


class BalanceTerm(NamedTerm):
    """The balance loss of a mixture of experts, as `TokenScorer(model, balance_loss=True)` writes it.

    Each token gets the `aux_loss` that the model gives for its sequence alone. So unlike the `aux_loss` of a
    whole batch, it does not depend on how the batch is split. The term reports `imbalance`, which equals
    `num_experts_per_tok` when all experts are used equally.

    Args:
        coef: The term's weight, usually `model.config.router_aux_loss_coef`.
        name: A name in place of `"balance"`. The metric is then `<name>_imbalance`.

    Examples:
        >>> from tensordict import TensorDict
        >>> from objectives import Objective, Tokens
        >>> loss = Objective(None, terms=[BalanceTerm(0.01)], layout=Tokens())
        >>> per_token = torch.full((1, 2), 3.0)
        >>> loss(TensorDict(balance_loss=per_token, token_mask=per_token > 0, batch_size=[1]))["total"]
        tensor(0.0300)
    """

    name = "balance"
    _metrics = ("imbalance",)

    def __init__(self, coef: Scalar, *, name: str | None = None) -> None:
        super().__init__(name)
        check_number("The balance coefficient", coef)
        self.coef = coef

    def reads(self, layout: Layout) -> list[Key]:
        return [BALANCE]

    def forward(self, step: Decisions) -> TermOutput:
        loss = step.live(BALANCE)
        return TermOutput(loss, self._labelled({"imbalance": Mean(loss)}), self.coef)


def imbalance(model: nn.Module, output: Any, sequence: Tensor) -> Tensor:
    """E · Σ_e (share of tokens sent to e) · (mean probability of e), over a sequence and all layers.

    Args:
        model: A mixture of experts.
        output: What it returned for `[R, W]` tokens, with `output_router_logits=True`.
        sequence: A number for each of those tokens, the same within a sequence.
    """
    top_k = transformer_of(model).config.get_text_config().num_experts_per_tok
    _, index, lengths = sequence.flatten().unique(return_inverse=True, return_counts=True)
    sums: Any = 0
    for logits in output.router_logits:
        probs = widen(logits).to(index.device).reshape(len(index), -1).softmax(1)
        sent = torch.zeros_like(probs).scatter_(1, probs.topk(top_k).indices, 1)
        both = torch.stack([probs, sent], 1)
        sums = sums + both.new_zeros(len(lengths), *both.shape[1:]).index_add(0, index, both)
    means = sums / (lengths * len(output.router_logits))[:, None, None]
    return (means.shape[2] * (means[:, 0] * means[:, 1]).sum(1))[index].view_as(sequence)


@torch.no_grad()
def check_balance(model: nn.Module) -> None:
    """Refuse a model whose own `aux_loss` on one sequence is not what `imbalance` gives."""
    tokens = torch.tensor([[4, 7, 3, 6, 5]], device=input_device(model))
    name = type(model).__name__
    advice = f"balance_loss=True needs a mixture of experts with an aux_loss like Mixtral's, but {name}"
    try:
        with calling_model(model):
            _, output = run_whole(model, tokens, tokens == 5, output_router_logits=True)
        own, ours = float(output.aux_loss), float(imbalance(model, output, tokens * 0)[0, 0])
    except (AttributeError, TypeError, RuntimeError) as error:
        raise ValueError(f"{advice} gives no such loss with output_router_logits=True.") from error
    if not abs(own - ours) <= max(10 * torch.finfo(transformer_of(model).dtype).eps, 1e-4) * ours:
        raise ValueError(f"{advice} gives {own:.4g} where that is {ours:.4g}.")
