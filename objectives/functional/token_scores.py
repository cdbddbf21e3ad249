"""Log-probs and entropies of tokens, from hidden states, one slice of the vocabulary at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from objectives.functional.products import Products, columns_in, product_dtype, products_of

# Logits held at once: a CPU wants them in its cache, an accelerator wants few kernel launches.
_CPU_LOGITS = 2**20
_ACCELERATOR_LOGITS = 2**25
_NARROWEST_SLICE = 256
# Its exp is 0 in any precision, like that of -inf, but 0 times it is not NaN.
_NEGLIGIBLE = -1e4


@dataclass(frozen=True)
class TokenScores:
    """The log-prob of each token and, if asked for, the entropy of the distribution that it came from.

    Examples:
        >>> score_tokens(torch.zeros(1, 3), torch.zeros(2, 3), torch.tensor([1]), entropy=True)
        TokenScores(log_prob=tensor([-0.6931]), entropy=tensor([0.6931]))
    """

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

    The logits are never held whole, in the forward or the backward pass. The product takes the half
    precision of the inputs, or of autocast, where the device gains by it. Sums, the softmax and the scores
    are float32 or wider. Nothing is shifted: `hidden[i]` predicts `tokens[i]`.

    Args:
        hidden: The input of the model's head, `[*B, H]`.
        weight: The head's matrix, `[V, H]`.
        tokens: Token ids, `[*B]`.
        mask: Which positions to score, `[*B]`. The others cost nothing, may hold anything, and score 0.
        temperature: The temperature at which the tokens were sampled.
        entropy: Whether to compute the entropy too.
        bias: The head's bias, `[V]`.

    Returns:
        `TokenScores`, shaped like `tokens`.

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

    found = sliced_softmax(hidden[mask], weight, bias, chosen[:, None], temperature, entropy=entropy)
    return spread(TokenScores(found.log_probs[:, 0], found.entropy), mask)


def spread(scores: TokenScores, mask: Tensor) -> TokenScores:
    """Lay a flat list of scores out over the true positions of `mask`, with 0 elsewhere."""
    zeros = scores.log_prob.new_zeros(mask.shape)
    entropy = None if scores.entropy is None else zeros.masked_scatter(mask, scores.entropy)
    return TokenScores(zeros.masked_scatter(mask, scores.log_prob), entropy)


class Softmax(NamedTuple):
    """A few numbers of each of N distributions: `log_probs` at `ids`, both `[N, K]`, and `entropy`, `[N]`."""

    log_probs: Tensor
    ids: Tensor
    entropy: Tensor | None


def sliced_softmax(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    temperature: float,
    *,
    entropy: bool,
    likeliest: int = 0,
) -> Softmax:
    """`score_tokens` on flat, checked inputs: at several `ids` each, followed by the `likeliest` ones."""
    hidden = hidden.to(product_dtype(hidden, weight))
    return Softmax(*_SlicedSoftmax.apply(hidden, weight, bias, ids, temperature, entropy, likeliest))


def logits_at_once(device: torch.device) -> int:
    return _CPU_LOGITS if device.type == "cpu" else _ACCELERATOR_LOGITS


def check_temperature(temperature: float) -> None:
    if temperature is None or not 0 < temperature < math.inf:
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
    blocks = logits_at_once(hidden.device) // (_NARROWEST_SLICE * max(len(hidden), 1))
    width = _NARROWEST_SLICE * max(blocks, 1)
    return (slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width))


def _logits(products: Products, part: slice, bias: Tensor | None, temperature: float) -> Tensor:
    logits = products.logits(part)
    if bias is not None:
        logits += bias[part]
    return logits if temperature == 1 else logits.div_(temperature)


class _SlicedSoftmax(torch.autograd.Function):
    """With z the logits less their maximum: log p = z[id] - log Σ exp z, and entropy = log Σ exp z - E[z].

    Slicing the vocabulary, and not the positions, reads each weight and writes its gradient only once.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor,
        temperature: float,
        entropy: bool,
        likeliest: int,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        peak = hidden.new_full((len(hidden), 1), torch.finfo(dtype).min, dtype=dtype)
        total, moment = torch.zeros_like(peak), torch.zeros_like(peak)  # Σ exp z and Σ z exp z so far
        picked, best, best_ids = peak.new_zeros(ids.shape), peak[:, :0], ids[:, :0]
        with torch.autocast(hidden.device.type, enabled=False):
            products = products_of(hidden, weight, ids[:, :1])
            for part in _slices(hidden, len(weight)):
                logits = _logits(products, part, bias, temperature)
                columns, inside = columns_in(part, ids)
                picked = torch.where(inside, logits.gather(1, columns), picked)
                if likeliest:
                    top, top_columns = logits.topk(min(likeliest, logits.shape[1]))
                    best, order = torch.cat([best, top], 1).topk(min(likeliest, part.stop))
                    best_ids = torch.cat([best_ids, top_columns + part.start], 1).gather(1, order)
                earlier, peak = peak, peak.maximum(logits.amax(1, keepdim=True))
                shift, z = (earlier - peak).clamp_(min=_NEGLIGIBLE), logits.sub_(peak)
                odds = z.exp() if entropy else z.exp_()
                if entropy:
                    moment = (moment + shift * total) * shift.exp()
                    moment += z.clamp_(min=_NEGLIGIBLE).mul_(odds).sum(1, keepdim=True)
                total = total * shift.exp() + odds.sum(1, keepdim=True)
        ids, mean = torch.cat([ids, best_ids], 1), moment / total
        ctx.save_for_backward(hidden, weight, bias, ids, peak, total, mean)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(ids)
        log_probs = torch.cat([picked, best], 1) - peak - total.log()
        return log_probs, ids, (total.log() - mean)[:, 0] if entropy else None

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_log_probs: Tensor | None, _: None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids, peak, total, mean = ctx.saved_tensors
        temperature = ctx.temperature
        d_picked = peak.new_zeros(ids.shape) if d_log_probs is None else d_log_probs / temperature
        d_hidden = peak.new_zeros(hidden.shape)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        with torch.autocast(hidden.device.type, enabled=False):
            products = products_of(hidden, weight, ids[:, :1])
            for part in _slices(hidden, len(weight)):
                z = _logits(products, part, bias, temperature).sub_(peak)
                # d log p / dz = onehot - p, and d entropy / dz = -p (z - E[z]).
                pull = d_picked.sum(1, keepdim=True)
                if d_entropy is not None:
                    pull = pull + d_entropy[:, None] / temperature * (z.clamp_(min=_NEGLIGIBLE) - mean)
                d_logits = z.exp_().mul_(pull / -total)
                columns, inside = columns_in(part, ids)
                d_logits.scatter_add_(1, columns, d_picked * inside)
                if d_bias is not None:
                    d_bias[part] = d_logits.sum(0)
                products.backward(part, d_logits, d_hidden, d_weight)
            products.finish(d_hidden, d_weight)
        return d_hidden, d_weight, d_bias, None, None, None, None
