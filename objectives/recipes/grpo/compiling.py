"""``--compile``: the layers that treat each token alike, whose graphs serve batches of every shape.

Attention stays eager, since its cache and masks change with every batch, and so does sampling.
"""

import functools
import time
from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from objectives.recipes.grpo.model import LanguageModel
from objectives.recipes.run.compiler import can_compile
from objectives.recipes.run.errors import note


def compile_layers(model: LanguageModel) -> float:
    """Compile the gated feed-forward layers and RMS norms for training. Returns the seconds taken."""
    start = time.perf_counter()
    layers = [module for module in model.network.modules() if _treats_tokens_alike(module)]
    if not layers:
        note("--compile finds no gated feed-forward layer or RMS norm, so the update runs in eager mode.")
    elif can_compile(model.device):
        for layer in layers:
            layer.forward = functools.partial(
                _forward, layer.forward, torch.compile(layer.forward, dynamic=True)
            )
        _rehearse(model)
    return time.perf_counter() - start


def _treats_tokens_alike(module: nn.Module) -> bool:
    name = type(module).__name__
    return name.endswith("RMSNorm") or (name.endswith("MLP") and hasattr(module, "down_proj"))


def _forward(eager: Callable[..., Tensor], compiled: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if len(inputs) > 1 or not torch.is_grad_enabled() or inputs[0].shape[:-1].numel() < 2:
        return eager(*inputs)
    # To the compiler, all lists of two or more tokens have one shape, unless they are views of a batch.
    return compiled(inputs[0].flatten(0, -2).clone()).unflatten(0, inputs[0].shape[:-1])


def _rehearse(model: LanguageModel) -> None:
    tokens = torch.arange(7, device=model.device)[None]
    batch = TensorDict(tokens=tokens, attention_mask=tokens >= 0, token_mask=tokens >= 4, batch_size=[1])
    with model.autocast():
        model.scorer(batch)["log_prob"].sum().backward()
    model.network.zero_grad()
