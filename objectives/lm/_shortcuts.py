"""Which fast paths are right for a model, found by trying them on a few tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from objectives.lm._patches import checkpointed_layers, without_dropout
from objectives.lm._readers import PAD, CachedReader, PlainReader, last_column, transformer_of


@dataclass(frozen=True)
class Squash:
    """logits = cap · tanh(scale · x / cap), or scale · x without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.scale if self.cap is None else (x * (self.scale / self.cap)).tanh() * self.cap


@dataclass(frozen=True)
class Shortcuts:
    """What a trial of the model showed.

    Attributes:
        returns_head_output: The model does nothing to the logits after its head.
        caches: Left-padded rows can be continued from a cache whose rows were repeated.
        caches_keys_and_values: That cache holds nothing that is overwritten, so gradients pass through it.
        squash: What the model does to the logits after its head, if that is to scale or to cap them.
    """

    returns_head_output: bool
    caches: bool
    caches_keys_and_values: bool
    squash: Squash | None = None

    def after_head(self, model: nn.Module) -> Squash | None:
        """What turns the head's output into the logits, if that is known."""
        head = transformer_of(model).get_output_embeddings()
        if head._forward_hooks and not isinstance(head, FSDPModule):  # a hook expects logits
            return None
        return Squash() if self.returns_head_output else self.squash

    def can_share_prompts(self, model: nn.Module) -> bool:
        # FSDP frees a layer's weights, and checkpointing runs it again, without knowing about the cache.
        sharded = any(isinstance(module, FSDPModule) for module in model.modules())
        return self.caches_keys_and_values and not sharded and not checkpointed_layers(model)


@torch.no_grad()
def find_shortcuts(model: Any) -> Shortcuts:
    prompts = torch.tensor([[PAD, PAD, PAD, 5, 3], [4, 7, 3, 6, 5]], device=transformer_of(model).device)
    with without_dropout(model), torch.autocast(prompts.device.type, enabled=False):
        _check_causal(model, prompts)
        expected = _continue(PlainReader(model), prompts)
        cache = _working_cache(model, prompts, expected)
        layers = {type(layer) for layer in getattr(cache, "layers", [None])}
        squash = _find_squash(model, prompts, vocabulary=expected.shape[1])
        return Shortcuts(
            returns_head_output=squash == Squash(),
            squash=squash,
            caches=cache is not None,
            caches_keys_and_values=layers <= {DynamicLayer, DynamicSlidingWindowLayer},
        )


def _check_causal(model: nn.Module, like: Tensor) -> None:
    texts = like.new_tensor([[4, 7, 3, 6], [4, 7, 5, 5]])
    first, second = PlainReader(model).read(texts, texts == 7).split(1)
    if not (_agree(model, first, second) or first.isnan().any()):
        raise ValueError(
            f"{type(model).__name__} is not causal: its prediction at one token depends on later ones. "
            "Use a decoder. A model like BERT becomes one with is_decoder=True."
        )


def _continue(reader: PlainReader | CachedReader, prompts: Tensor) -> Tensor:
    reader.read(prompts, last_column(prompts))
    reader.select(prompts.new_tensor([1, 0, 0]))
    tokens = prompts.new_tensor([[3], [4], [6]])
    return reader.read(tokens, last_column(tokens))


def _working_cache(model: Any, prompts: Tensor, expected: Tensor) -> Any:
    reader = CachedReader(model)
    try:
        found = _continue(reader, prompts)
    except Exception:  # The same text has just run plainly, so it is the cache that this model cannot take.
        return None
    return reader.cache if _agree(model, found, expected) else None


def _agree(model: nn.Module, found: Tensor, expected: Tensor) -> bool:
    """Whether two sets of logits give the same distributions, up to the model's rounding."""
    full_precision = torch.finfo(transformer_of(model).dtype).bits >= 32
    error = (found.softmax(1, dtype=torch.float32) - expected.softmax(1, dtype=torch.float32)).abs().sum(1)
    return bool(error.max() < (5e-3 if full_precision else 0.25))


def _find_squash(model: Any, prompts: Tensor, vocabulary: int) -> Squash | None:
    """Send known numbers on from the head. The tiny one shows a scale, and the huge one a cap."""
    tiny, huge = 2.0**-40, 2.0**40
    dtype = torch.promote_types(transformer_of(model).dtype, torch.float32)
    marker = torch.linspace(-99.9, 99.9, vocabulary, dtype=dtype, device=prompts.device).repeat(2, 1)
    marker[0, 0], marker[0, 1] = tiny, huge
    sent = marker.clone()
    try:
        logits = PlainReader(model).read(prompts, last_column(prompts), lambda hidden: sent)
    except Exception:  # The model needs its head's output in another shape.
        return None
    width = getattr(transformer_of(model).get_output_embeddings(), "out_features", vocabulary)
    if width != vocabulary or logits.shape != marker.shape or not sent.equal(marker):
        return None
    scale, top = float(logits[0, 0]) / tiny, float(logits[0, 1])
    if not (scale > 0 and top > 0):
        return None
    squash = Squash(scale, top if top < scale * huge / 2 else None)
    return squash if torch.allclose(logits.to(dtype), squash(marker), rtol=1e-5, atol=0) else None
