"""The lengths at which a model starts to behave differently, read from its configuration."""

import math
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from objectives.lm._readers import input_device, transformer_of

# From these lengths on, a token's column in the batch may matter, and not just its position in its sequence.
# A sliding window is not among them: it goes by distances, which neither left padding nor packing changes.
_LIMITS = (
    "max_position_embeddings",
    "max_seq_len",
    "attention_chunk_size",
    "floor_scale",
    "log_scaling_n_floor",
    "index_topk",
    "keep_window_size",
)


@dataclass(frozen=True)
class LengthLimits:
    """The lengths at which a model changes its behaviour. A trial on a few tokens cannot show them.

    Attributes:
        max_columns: Left padding and packing are right in rows of fewer columns than this.
        longrope_after: Past each of these lengths, all positions of a call get other frequencies (LongRoPE).
        dynamic_after: Past this length, the frequencies differ for every length (dynamic NTK scaling).
    """

    max_columns: float
    longrope_after: tuple[int, ...]
    dynamic_after: int | None

    def rope_regimes(self, lengths: Tensor) -> Tensor:
        """Number the rotary frequencies of each length, from 0. Only equal numbers may share a call."""
        regimes = sum((lengths > start for start in self.longrope_after), torch.zeros_like(lengths))
        return regimes + (0 if self.dynamic_after is None else (lengths - self.dynamic_after).clamp(min=0))

    def is_short(self, width: int) -> bool:
        return width < self.max_columns and not self.rope_regimes(torch.tensor(width))

    def check(self, longest: int) -> None:
        """Refuse a length after which `reset_rope` would not work."""
        if self.dynamic_after is not None and longest > self.dynamic_after and _minor_version() < (5, 13):
            raise ValueError(
                f"A sequence may have {longest} tokens, and this model's dynamic RoPE scaling starts "
                f"after {self.dynamic_after}. Before Transformers 5.13 it then scores all shorter ones "
                "wrongly. Upgrade Transformers, or shorten the sequences."
            )

    @torch.no_grad()
    def reset_rope(self, model: nn.Module) -> None:
        """Run one token, since dynamic scaling keeps its longest call's frequencies until a short call."""
        if self.dynamic_after is not None:
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=input_device(model)))


def length_limits(model: nn.Module) -> LengthLimits:
    config = transformer_of(model).config.get_text_config()
    virtual = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)  # prompt tuning
    ropes = _ropes(config)
    limits = [getattr(config, name, None) for name in _LIMITS]
    # Early in Transformers 5, Ministral 3 scales its queries by their column.
    limits += [rope["original_max_position_embeddings"] for rope in ropes if rope.get("llama_4_scaling_beta")]
    longrope_after = [
        rope["original_max_position_embeddings"] - virtual
        for rope in ropes
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope
    ]
    dynamic = any("dynamic" in rope.get("rope_type", "") for rope in ropes)
    lowest = min((n for n in limits if isinstance(n, int | float) and n > 0), default=math.inf)
    return LengthLimits(
        max_columns=lowest - virtual,
        longrope_after=tuple(longrope_after),
        dynamic_after=config.max_position_embeddings - virtual if dynamic else None,
    )


def _minor_version() -> tuple[int, ...]:
    return tuple(map(int, version("transformers").split(".")[:2]))


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The settings of the rotary embedding, which may differ between types of layer."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return [rope, *(entry for entry in rope.values() if isinstance(entry, dict))]
