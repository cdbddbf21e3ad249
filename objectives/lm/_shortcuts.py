"""Finding the fast paths that are right for a model, by trying them on a few tokens."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from objectives._utils.internals import output_is_hooked
from objectives.lm._patches import calling_model, checkpointed_layers, has_checkpoint_wrappers
from objectives.lm._readers import (
    PAD,
    CachedReader,
    PlainReader,
    input_device,
    last_column,
    run_whole,
    transformer_of,
)
from objectives.lm._text import Sequences
from objectives.scoring.modules import refuse_llm_wrapper

_WRAPPERS = (FSDPModule, FullyShardedDataParallel, DistributedDataParallel)
# PEFT's adapters that treat a token the same whether or not it runs in one call with the earlier ones.
_TOKEN_WISE_ADAPTERS = re.compile(
    r"LORA|ADALORA|IA3|LOHA|LOKR|OFT|BOFT|VERA|VBLORA|RANDLORA|FOURIERFT|HRA|LN_TUNING|TRAINABLE_TOKENS"
    r"|PROMPT_TUNING|P_TUNING|PREFIX_TUNING"
)


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output x: cap · tanh(scale · x / cap), or scale · x without a cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.scale if self.cap is None else (x * (self.scale / self.cap)).tanh() * self.cap


@dataclass(frozen=True)
class Shortcuts:
    """What a trial of the model showed.

    Attributes:
        caches: Left-padded rows can be continued from a cache whose rows were repeated.
        caches_keys_and_values: That cache holds nothing that is overwritten, so gradients pass through it.
        squash: How the model turns its head's output into logits. None if it does more than scale or cap.
        packs_under: The attention kernel with which `position_ids` kept packed sequences apart, if any.
    """

    caches: bool
    caches_keys_and_values: bool
    squash: Squash | None
    packs_under: str | None

    def after_head(self, model: nn.Module) -> Squash | None:
        """Return what turns the head's output into the logits, or None if that is not known."""
        head = transformer_of(model).get_output_embeddings()
        if output_is_hooked(head) and not isinstance(head, FSDPModule):  # a hook expects logits
            return None
        return self.squash

    def can_share_prompts(self, model: nn.Module) -> bool:
        if transformer_of(model).dtype is torch.float64:
            return False  # Most norms work in float32, so a shared prompt's gradient would differ by 1e-8.
        # FSDP frees a layer's weights, and checkpointing runs it again, without knowing about the cache.
        if calls_other_ranks(model) or checkpointed_layers(model) or has_checkpoint_wrappers(model):
            return False
        return self.caches_keys_and_values and _adapts_token_wise(model)

    def can_continue(self, model: nn.Module) -> bool:
        return self.caches and _adapts_token_wise(model)

    def can_pack(self, model: nn.Module) -> bool:
        return self.packs_under == _attention_kernel(model) and _adapts_token_wise(model)


def calls_other_ranks(model: nn.Module) -> bool:
    """Whether a call is a collective: FSDP and DeepSpeed's ZeRO-3 gather weights, and DDP sends buffers."""
    wrapped = any(isinstance(module, _WRAPPERS) for module in model.modules())
    return wrapped or hasattr(next(model.parameters()), "ds_id")


def _adapts_token_wise(model: nn.Module) -> bool:
    """No trial can show this: Activated LoRA, for one, starts to act only at certain tokens of a call."""
    return all(
        _TOKEN_WISE_ADAPTERS.fullmatch(config.peft_type) and not _invocation(config)
        for config in _adapters_of(model)
    )


def check_one_invocation(model: nn.Module, text: Sequences) -> None:
    """PEFT starts Activated LoRA at a row's last invocation, so it would not act on the earlier turns."""
    for tokens in filter(None, map(_invocation, _adapters_of(model))):
        given = ~text.predicts.roll(1)
        found = torch.stack([(given & (text.ids == token)).roll(-i) for i, token in enumerate(tokens)]).all(0)
        count = found.cumsum(0)
        before, within = count[text.first_chosen], count[text.ends - 1]
        if ((before > count[text.starts] - found[text.starts].long()) & (within > before)).any():
            raise ValueError(
                "A row invokes the Activated LoRA again after a chosen token. PEFT would apply the adapter "
                "only from there on. Give each turn a row of its own, with the same episode_id."
            )


def _adapters_of(model: nn.Module) -> list[Any]:
    holders = (model, transformer_of(model))
    return [config for holder in holders for config in getattr(holder, "peft_config", {}).values()]


def _invocation(config: Any) -> list[int] | None:
    return getattr(config, "alora_invocation_tokens", None)


def _attention_kernel(model: nn.Module) -> str:
    return str(transformer_of(model).config.get_text_config()._attn_implementation)  # it has no public name


@torch.no_grad()
def find_shortcuts(model: Any) -> Shortcuts:
    refuse_llm_wrapper(model)
    inner = transformer_of(model)
    if inner is None or inner.get_output_embeddings() is None or inner.config.is_encoder_decoder:
        raise ValueError(
            f"model must be a Hugging Face causal language model, but is a {type(model).__name__}. "
            "Load it with transformers.AutoModelForCausalLM.from_pretrained."
        )
    prompts = torch.tensor([[PAD, PAD, PAD, 5, 3], [4, 7, 3, 6, 5]], device=input_device(model))
    with calling_model(model), torch.autocast(prompts.device.type, enabled=False):
        _check_causal(model, prompts)
        expected = _continue(PlainReader(model), prompts)
        cache = _working_cache(model, prompts, expected)
        layers = {type(layer) for layer in getattr(cache, "layers", [None])}
        only_attention = layers <= {DynamicLayer, DynamicSlidingWindowLayer}
        return Shortcuts(
            squash=_find_squash(model, prompts, vocabulary=expected.shape[1]),
            caches=cache is not None,
            caches_keys_and_values=only_attention,
            packs_under=_attention_kernel(model) if only_attention and _packs(model, prompts) else None,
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


def _packs(model: nn.Module, like: Tensor) -> bool:
    """Whether a packed sequence scores as it does alone, and the same whatever stands before it."""
    # Two rows, because some kernels see where sequences begin only in a batch of one.
    texts = like.new_tensor([[4, 7, 3, 6, 5, 3, 7], [6, 5, 4, 4, 7, 6, 3]])
    positions = like.new_tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)
    second = (positions == 0).cumsum(1) == 2
    try:
        with warnings.catch_warnings(action="ignore"):  # some say that they ignore position_ids
            found, after_another = (
                run_whole(model, rows, second, position_ids=positions, attention_mask=None)[0]
                for rows in (texts, torch.where(second, texts, texts.flip(0)))
            )
    except Exception:  # It takes no position_ids, or needs a mask.
        return False
    # Only a router's grouping of tokens may change the rounding. In half precision, nothing may.
    rounding = 16 * torch.finfo(torch.promote_types(found.dtype, torch.float32)).eps * found.abs().max()
    alone = run_whole(model, texts[:, 3:], second[:, 3:])[0]
    return bool((found - after_another).abs().max() <= rounding) and _agree(model, found, alone)


def _agree(model: nn.Module, found: Tensor, expected: Tensor) -> bool:
    """Whether two sets of logits give the same distributions, up to the model's rounding."""
    full_precision = torch.finfo(transformer_of(model).dtype).bits >= 32
    error = (found.softmax(1, dtype=torch.float32) - expected.softmax(1, dtype=torch.float32)).abs().sum(1)
    # The logits of an untrained model are close together, and so are its mistakes.
    spread = expected.float().std(1).nan_to_num(1.0).clamp(max=1)
    return bool((error <= spread * (5e-3 if full_precision else 0.25)).all())


def _find_squash(model: Any, prompts: Tensor, vocabulary: int) -> Squash | None:
    """Replace the head's output with known numbers. A tiny one reveals the scale, and a huge one the cap."""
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
