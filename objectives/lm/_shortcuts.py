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
class Shortcuts:
    """What a trial of the model showed.

    Attributes:
        returns_head_output: The model does nothing to the logits after its head.
        caches: Left-padded rows can be continued from a cache whose rows were repeated.
        caches_keys_and_values: That cache holds nothing that is overwritten, so gradients pass through it.
    """

    returns_head_output: bool
    caches: bool
    caches_keys_and_values: bool

    def plain_head(self, model: nn.Module) -> nn.Linear | None:
        """The model's head, if the logits are exactly its `hidden @ weight.T + bias`."""
        head = transformer_of(model).get_output_embeddings()
        linear = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
        hooked = bool(head._forward_hooks) and not isinstance(head, FSDPModule)  # a hook expects logits
        return head if linear and self.returns_head_output and not hooked else None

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
        return Shortcuts(
            returns_head_output=_returns_head_output(model, prompts),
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


def _returns_head_output(model: Any, prompts: Tensor) -> bool:
    layer = transformer_of(model).get_output_embeddings()
    if not isinstance(layer, nn.Linear):
        return False
    # Wide enough for any cap, scale, bias or rounding to show.
    marker = torch.linspace(-999.9, 999.9, layer.out_features, device=prompts.device).repeat(len(prompts), 1)
    logits = PlainReader(model).read(prompts, last_column(prompts), lambda hidden: marker.clone())
    return logits.shape == marker.shape and bool((logits == marker).all())
