"""Log-probs and entropies of tokens, from hidden states, one slice of the vocabulary at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Logits held at once: a CPU wants them in its cache, an accelerator wants few kernel launches.
_CPU_LOGITS = 2**20
_ACCELERATOR_LOGITS = 2**25
_NARROWEST_SLICE = 256


@dataclass(frozen=True)
class TokenScores:
    """The log-prob of each token and, if asked for, the entropy of the distribution that it came from."""

    log_prob: Tensor
    entropy: Tensor | None = None


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    bias: Tensor | None = None,
) -> TokenScores:
    """Score `tokens` under `softmax((hidden @ weight.T + bias) / temperature)`.

    The logits are never held whole, in the forward or the backward pass. Half-precision inputs are
    computed in float32, also under autocast. Nothing is shifted: `hidden[i]` predicts `tokens[i]`.

    Args:
        hidden: The input of the model's head, `[*B, H]`.
        weight: The head's matrix, `[V, H]`.
        tokens: Token ids, `[*B]`.
        mask: Which positions to score, `[*B]`. The others cost nothing, may hold anything, and score 0.
        temperature: The temperature at which the tokens were sampled.
        entropy: Whether to compute the entropy too.
        bias: The head's bias, `[V]`.

    Examples:
        >>> weight = torch.tensor([[2.0], [1.0], [0.0]])
        >>> score_tokens(torch.ones(2, 1), weight, torch.tensor([0, 1]), temperature=0.5).log_prob
        tensor([-0.1429, -2.1429])
    """
    check_temperature(temperature)
    mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
    _check_shapes(hidden, weight, tokens, mask, bias)
    chosen = tokens[mask].long()
    check_token_ids(chosen, len(weight))

    dtype = torch.promote_types(torch.promote_types(hidden.dtype, weight.dtype), torch.float32)
    bias = hidden.new_zeros(len(weight)) if bias is None else bias
    log_probs, entropies = _SlicedSoftmax.apply(
        hidden[mask].to(dtype) / temperature, weight, bias.to(dtype) / temperature, chosen, entropy
    )
    return spread(TokenScores(log_probs, entropies), mask)


def spread(scores: TokenScores, mask: Tensor) -> TokenScores:
    """Lay a flat list of scores out over the true positions of `mask`, with 0 elsewhere."""
    zeros = scores.log_prob.new_zeros(mask.shape)
    entropy = None if scores.entropy is None else zeros.masked_scatter(mask, scores.entropy)
    return TokenScores(zeros.masked_scatter(mask, scores.log_prob), entropy)


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(
            f"temperature must be above 0 and finite, but is {temperature}. "
            "For the likeliest tokens, sample with greedy=True."
        )


def check_token_ids(tokens: Tensor, vocabulary: int) -> None:
    outside = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if len(outside):
        raise ValueError(
            f"Token id {int(outside[0])} is outside the vocabulary of {vocabulary}. "
            "Mask that position if it is padding, or else use the model's own tokenizer."
        )


def _check_shapes(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but hidden has shape {list(hidden.shape)}. "
            f"Pass the head's matrix as [vocabulary, {hidden.shape[-1]}]."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {list(bias.shape)}, but the vocabulary has {len(weight)} tokens.")
    if tokens.is_floating_point():
        raise ValueError(f"tokens must hold integer ids, but has dtype {tokens.dtype}.")
    for name, tensor in (("tokens", tokens), ("mask", mask)):
        if tensor.shape != hidden.shape[:-1]:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but hidden has shape {list(hidden.shape)}. "
                "Nothing is shifted here: for a causal model pass hidden[:, :-1], tokens[:, 1:], mask[:, 1:]."
            )


def _slices(hidden: Tensor, vocabulary: int) -> Iterator[slice]:
    budget = _CPU_LOGITS if hidden.device.type == "cpu" else _ACCELERATOR_LOGITS
    width = _NARROWEST_SLICE * max(budget // (_NARROWEST_SLICE * max(len(hidden), 1)), 1)
    return (slice(start, start + width) for start in range(0, vocabulary, width))


class _SlicedSoftmax(torch.autograd.Function):
    """With logits z: log p = z[token] - logsumexp(z), and entropy = logsumexp(z) - E[z].

    Slicing the vocabulary, and not the positions, reads each weight and writes its gradient only once.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, tokens: Tensor, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        log_total = hidden.new_full((len(hidden), 1), -math.inf)
        mean_logit = torch.zeros_like(log_total)
        with torch.autocast(hidden.device.type, enabled=False):
            for part in _slices(hidden, len(weight)):
                logits = torch.addmm(bias[part], hidden, weight[part].to(hidden.dtype).T)
                earlier, log_total = log_total, log_total.logaddexp(logits.logsumexp(1, keepdim=True))
                if entropy:
                    mean_logit *= (earlier - log_total).exp()
                    mean_logit += (logits - log_total).exp_().mul_(logits).sum(1, keepdim=True)
        chosen_logit = (hidden * weight[tokens]).sum(1) + bias[tokens]
        ctx.save_for_backward(hidden, weight, bias, tokens, log_total, mean_logit)
        ctx.set_materialize_grads(False)
        return chosen_logit - log_total[:, 0], (log_total - mean_logit)[:, 0] if entropy else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_prob: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, tokens, log_total, mean_logit = ctx.saved_tensors
        d_chosen = torch.zeros_like(log_total) if d_log_prob is None else d_log_prob[:, None]
        d_hidden, d_bias = torch.zeros_like(hidden), torch.zeros_like(bias)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for part in _slices(hidden, len(weight)):
                rows = weight[part].to(hidden.dtype)
                logits = torch.addmm(bias[part], hidden, rows.T)
                # d log p / dz = onehot - p, and d entropy / dz = -p (z - E[z]).
                pull = (
                    d_chosen if d_entropy is None else d_chosen + d_entropy[:, None] * (logits - mean_logit)
                )
                d_logits = logits.sub_(log_total).exp_().mul_(-pull)
                column = tokens[:, None] - part.start
                inside = column.clamp(0, len(rows) - 1)
                d_logits.scatter_add_(1, inside, d_chosen * (column == inside))
                d_hidden.addmm_(d_logits, rows)
                if d_weight is not None:
                    d_weight[part] = d_logits.T @ hidden
                if ctx.needs_input_grad[2]:
                    d_bias[part] = d_logits.sum(0)
        return d_hidden, d_weight, d_bias, None, None
