"""From the hidden states that reach a model's head to scores, holding few logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from objectives._utils.numerics import widen
from objectives.functional.token_scores import Softmax, logits_at_once, sliced_softmax
from objectives.lm._patches import replaced_forward, without_dropout
from objectives.lm._readers import HeadFunction, input_device, transformer_of
from objectives.lm._settings import SamplingSettings
from objectives.lm._shortcuts import Squash

Run = Callable[[HeadFunction], Tensor]
"""Runs the model with a stand-in for its head, and gives what it returns as logits at N positions."""


class Scored(NamedTuple):
    """The scores of N positions. `entropy` and `value` are `[N, 1]`, or `[N, 0]` if they are turned off."""

    ids: Tensor
    log_probs: Tensor
    entropy: Tensor
    value: Tensor


@dataclass
class Head:
    """Scores in the place of the model's head, inside the model's call, where sharded weights are whole.

    Attributes:
        squash: What the model does to its head's output, or None if it must compute the logits itself.
        kept: The ids that the sampler kept at each of the N positions, if they are known.
    """

    transformer: Any
    squash: Squash | None
    settings: SamplingSettings
    kept: Tensor | None
    entropy: bool
    likeliest: int
    value_head: nn.Module | None

    def __post_init__(self) -> None:
        self.layer = self.transformer.get_output_embeddings()
        self.project = self.layer.forward
        self.linear = type(self.layer).forward is nn.Linear.forward and "forward" not in vars(self.layer)

    def score(self, run: Run, ids: Tensor) -> Scored:
        """Return the scores of `ids`, `[N, K]`, whose first column holds the chosen tokens."""
        if self.squash is None:
            all_ids, columns = self._from_the_models_logits(run, ids)
        else:
            all_ids, columns = self._from_hidden_states(run, ids, self.squash)
        widths = [all_ids.shape[1], int(self.entropy), int(self.value_head is not None)]
        return Scored(all_ids.to(ids.device), *columns.split(widths, 1))

    def _from_hidden_states(self, run: Run, ids: Tensor, squash: Squash) -> tuple[Tensor, Tensor]:
        kept: dict[str, Tensor] = {}
        forward = self.transformer.forward

        def stand_in(hidden: Tensor) -> Tensor:
            found = self._softmax(hidden, ids.to(hidden.device), squash)
            kept["ids"] = found.ids
            return self._columns(found, hidden)

        @wraps(forward)
        def unsquashed(*args: Any, **kwargs: Any) -> Any:
            # The scores leave as the head's output and the model's, where FSDP and DDP wait for backward.
            with self.layer.register_forward_hook(lambda _, __, columns: kept.update(columns=columns)):
                output = forward(*args, **kwargs)
            output.logits = kept["columns"]
            return output

        with replaced_forward(self.transformer, unsquashed):
            columns = run(stand_in)
        return kept["ids"], columns

    def _from_the_models_logits(self, run: Run, ids: Tensor) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []

        def stand_in(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return self.project(hidden)

        found = self.settings.score(
            run(stand_in), ids, self.kept, entropy=self.entropy, likeliest=self.likeliest
        )
        return found.ids, self._columns(found, seen[-1] if seen else None)

    def _softmax(self, hidden: Tensor, ids: Tensor, squash: Squash) -> Softmax:
        wanted: dict[str, Any] = {"entropy": self.entropy, "likeliest": self.likeliest}
        if self.linear and squash.cap is None and not self.settings.truncates and self.kept is None:
            temperature = self.settings.temperature / squash.scale
            return sliced_softmax(hidden, self.layer.weight, self.layer.bias, ids, temperature, **wanted)

        def score(hidden: Tensor, rows: slice) -> Softmax:
            with without_dropout(self.layer):  # also when this runs again, during backward
                logits = squash(widen(self.project(hidden)))
            kept = None if self.kept is None else self.kept[rows].to(ids.device)
            return self.settings.score(logits, ids[rows], kept, **wanted)

        # Each piece costs a whole gradient of the head's weights, so it may be a fair share of their size.
        vocabulary = self.transformer.config.get_text_config().vocab_size
        size = max(logits_at_once(hidden.device) // vocabulary, hidden.shape[1] // 4, 1)
        if len(hidden) <= size:
            return score(hidden, slice(None))
        pieces = [
            checkpoint(score, part, slice(index * size, (index + 1) * size), use_reentrant=False)
            for index, part in enumerate(hidden.split(size))
        ]
        log_probs, all_ids, entropies = zip(*pieces, strict=True)
        entropy = torch.cat(entropies) if self.entropy else None
        return Softmax(torch.cat(log_probs), torch.cat(all_ids), entropy)

    def _columns(self, found: Softmax, hidden: Tensor | None) -> Tensor:
        columns = [found.log_probs] + ([] if found.entropy is None else [found.entropy[:, None]])
        if self.value_head is not None:
            if hidden is None:
                name = type(self.transformer).__name__
                raise ValueError(f"{name} never calls its head, so value_head=True has nothing to read.")
            weight = next(self.value_head.parameters())
            with torch.autocast(weight.device.type, enabled=False):
                columns.append(self.value_head(hidden.to(weight.device, weight.dtype)).to(found.log_probs))
        return torch.cat(columns, 1)


def new_value_head(model: nn.Module) -> nn.Linear:
    """Build a value head in full precision. Its small weights give first values near 0 at any width."""
    transformer = transformer_of(model)
    layer = transformer.get_output_embeddings()
    dtype = torch.promote_types(transformer.dtype, torch.float32)
    device = input_device(model) if layer.weight.is_meta else layer.weight.device
    head = nn.Linear(layer.in_features, 1, device=device, dtype=dtype)
    nn.init.normal_(head.weight, std=1 / (layer.in_features + 1))
    nn.init.zeros_(head.bias)
    return head


def check_sharded_alike(model: nn.Module, value_head: nn.Module) -> None:
    """Refuse a trained value head that FSDP2 does not know of, beside a model that it shards."""
    shards_model, shards_head = (
        any(isinstance(module, FSDPModule) for module in part.modules()) for part in (model, value_head)
    )
    if shards_model and not shards_head and any(weight.requires_grad for weight in value_head.parameters()):
        raise ValueError(
            "The model is sharded with FSDP2, but the scorer's value head is not, so each rank would train "
            "a head of its own. Call fully_shard(scorer.value_head) too."
        )
