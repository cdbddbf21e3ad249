"""Two ways to run a Hugging Face causal model over padded rows of tokens: plainly, or with its cache.

Here a row marks its padding with `PAD`, which is no token, so the end token can never be taken for it.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from objectives.lm._patches import replaced_forward

PAD = -1

HeadFunction = Callable[[Tensor], Tensor]
"""Stands in for the model's head: maps hidden states `[N, H]` to any `[N, *]`."""


def run_whole(
    model: nn.Module, tokens: Tensor, where: Tensor, head: HeadFunction | None = None, **arguments: Any
) -> tuple[Tensor, Any]:
    """Run rows that are padded on the right. Return the logits `[N, V]` at `where`, and the whole output."""
    ids = tokens.clamp(min=0)
    # No real token sees the padding after it, and without a mask attention takes its fastest kernel.
    arguments = {"attention_mask": torch.ones_like(ids), **arguments}
    return _call(model, where, head, input_ids=ids, use_cache=False, **arguments)


class PlainReader:
    """Runs the whole text each time, padded on the right, which is right for every causal model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.text: Tensor | None = None

    def read(self, tokens: Tensor, where: Tensor, head: HeadFunction | None = None) -> Tensor:
        """Append `tokens` `[B, T]` to the rows, and return the logits `[N, V]` where `where` is true."""
        self.text = _append(self.text, tokens)
        where = nn.functional.pad(where, (self.text.shape[1] - tokens.shape[1], 0))
        columns = packed_columns(self.text != PAD, "left")
        return run_whole(self.model, self.text.gather(1, columns), where.gather(1, columns), head)[0]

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

    def read(self, tokens: Tensor, where: Tensor, head: HeadFunction | None = None) -> Tensor:
        self.real = _append(self.real, (tokens != PAD).long())
        inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": self.real, self.cache_name: self.cache}
        if "position_ids" in self.arguments:
            inputs["position_ids"] = (self.real.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        logits, output = _call(self.model, where, head, **inputs, use_cache=True)
        self.cache = output[self.cache_name]
        return logits

    def select(self, rows: Tensor) -> None:
        assert self.real is not None
        self.real = self.real[rows]
        self.cache.reorder_cache(rows)

    def branch(self, rows: Tensor) -> "CachedReader":
        """Return a reader that goes on with these rows. The cache must hold only keys and values."""
        other = copy.copy(self)
        other.cache = copy.copy(self.cache)
        other.cache.layers = [copy.copy(layer) for layer in self.cache.layers]
        other.select(rows)
        return other


def transformer_of(model: nn.Module) -> Any:
    """Return the Hugging Face model itself, also from inside a wrapper such as PEFT's, or None."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), None)


def input_device(model: nn.Module) -> torch.device:
    """Where the model takes its tokens. Weights that Accelerate has offloaded are on no real device."""
    embeddings = transformer_of(model).get_input_embeddings()
    if embeddings.weight.is_meta and hasattr(embeddings, "_hf_hook"):
        return torch.device(embeddings._hf_hook.execution_device)
    return embeddings.weight.device


def packed_columns(keep: Tensor, side: Literal["left", "right"]) -> Tensor:
    """Return columns for `gather`, at least one, that move each row's kept entries to one side, in order."""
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


def _call(model: nn.Module, where: Tensor, head: HeadFunction | None, **arguments: Any) -> tuple[Tensor, Any]:
    """Run the model with only the wanted positions passing through its head.

    Whatever the model does before or after its head, such as scaling or soft-capping, it still does.
    """
    transformer = transformer_of(model)
    if getattr(transformer.config.get_text_config(), "output_router_logits", False):
        arguments.setdefault("output_router_logits", False)  # the model's balance loss fails with a cache
    layer = transformer.get_output_embeddings()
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
        output = model(**arguments)
    return (output.logits[0] if picked else pick(output.logits)).to(where.device), output
