"""Two ways to run a Hugging Face causal model over padded rows of tokens: plainly, or with its cache.

Here a row marks its padding with `PAD`, which is no token, so the end token can never be taken for it.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from objectives.lm._patches import replaced_forward

PAD = -1

StandIn = Callable[[Tensor], Tensor]
"""Stands in for the model's head: maps hidden states `[N, H]` to any `[N, *]`."""


class PlainReader:
    """Runs the whole text each time, padded on the right, which is right for every causal model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.text: Tensor | None = None

    def read(self, tokens: Tensor, where: Tensor, head: StandIn | None = None) -> Tensor:
        """Append `tokens` `[B, T]` to the rows, and return the logits `[N, V]` where `where` is true."""
        self.text = _append(self.text, tokens)
        where = nn.functional.pad(where, (self.text.shape[1] - tokens.shape[1], 0))
        columns = packed_columns(self.text != PAD, "left")
        ids = self.text.gather(1, columns).clamp(min=0)

        def run() -> Tensor:
            # No real token sees the padding after it, and without a mask attention takes its fastest kernel.
            return self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

        return _logits_at(self.model, run, where.gather(1, columns), head)

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""
        assert self.text is not None
        self.text = self.text[rows]


class CachedReader:
    """Like `PlainReader`, but runs each token once. Padding must not stand between a row's tokens."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.arguments = inspect.signature(transformer_of(model).forward).parameters
        self.cache_name = "cache" if "cache" in self.arguments else "past_key_values"
        self.cache: Any = None
        self.real: Tensor | None = None

    def read(self, tokens: Tensor, where: Tensor, head: StandIn | None = None) -> Tensor:
        self.real = _append(self.real, (tokens != PAD).long())
        inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": self.real, self.cache_name: self.cache}
        if "position_ids" in self.arguments:
            inputs["position_ids"] = (self.real.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]

        def run() -> Tensor:
            output = self.model(**inputs, use_cache=True)
            self.cache = output[self.cache_name]
            return output.logits

        return _logits_at(self.model, run, where, head)

    def select(self, rows: Tensor) -> None:
        assert self.real is not None
        self.real = self.real[rows]
        self.cache.reorder_cache(rows)


def transformer_of(model: nn.Module) -> Any:
    """The Hugging Face model itself, also from inside a wrapper such as PEFT's."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            if module.get_output_embeddings() is not None and not module.config.is_encoder_decoder:
                return module
            break
    raise ValueError(
        f"model must be a Hugging Face causal language model, but is a {type(model).__name__}. "
        "Load it with transformers.AutoModelForCausalLM.from_pretrained."
    )


def packed_columns(keep: Tensor, side: Literal["left", "right"]) -> Tensor:
    """Columns for `gather` that move each row's kept entries to one side, in order. At least one column."""
    width = max(int(keep.sum(1).max()), 1)
    if side == "left":
        return (~keep).argsort(dim=1, stable=True)[:, :width]
    return keep.argsort(dim=1, stable=True)[:, -width:]


def last_column(tokens: Tensor) -> Tensor:
    where = torch.zeros_like(tokens, dtype=torch.bool)
    where[:, -1] = True
    return where


def _append(earlier: Tensor | None, later: Tensor) -> Tensor:
    return later if earlier is None else torch.cat([earlier, later], dim=1)


def _logits_at(model: nn.Module, run: Callable[[], Tensor], where: Tensor, head: StandIn | None) -> Tensor:
    """Run the model with only the wanted positions passing through its head.

    Whatever the model does before or after its head, such as scaling or soft-capping, it still does.
    """
    layer = transformer_of(model).get_output_embeddings()
    project = head or layer.forward
    picked = False

    def pick(states: Tensor) -> Tensor:
        # Counted from the right, because prompt tuning puts positions of its own on the left.
        return states[:, -where.shape[1] :][where.to(states.device)]

    def project_picked(hidden: Tensor) -> Tensor:
        nonlocal picked
        picked = True
        return project(pick(hidden))[None]

    with replaced_forward(layer, project_picked):
        logits = run()
    return (logits[0] if picked else pick(logits)).to(where.device)
