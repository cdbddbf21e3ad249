"""From an observation, with whatever structure it has, to one vector."""

import math
from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec
from torchrl.modules import ConvNet

from objectives.networks.layers import linear

Network = str | Callable[[TensorSpec], nn.Module]

# By the shortest side that it suits: the channels, kernel and stride of each layer, and the output's width.
_CNNS = {
    36: ([32, 64, 64], [8, 4, 3], [4, 2, 1], 512),  # Mnih et al., 2015
    13: ([16, 32], [3, 3], [2, 2], 128),
    3: ([16], [3], [1], 128),  # Young and Tian, 2019
}


def is_image(spec: TensorSpec) -> bool:
    """Whether ``network="auto"`` gives `spec` a CNN. It does for a grid with channels or a plane of bytes."""
    return _is_grid(spec) and (spec.ndim > 2 or spec.dtype is torch.uint8)


def has_own_scale(spec: TensorSpec) -> bool:
    """Whether `spec` is an image that is scaled by its bounds. Running moments per pixel would distort it."""
    return is_image(spec) and isinstance(spec, Bounded) and bool((spec.high - spec.low).isfinite().all())


def options_in(spec: TensorSpec) -> int:
    """The options of an observed choice, which becomes one-hot. 0 if `spec` is a number or a flag."""
    if isinstance(spec, MultiCategorical):
        return int(spec.nvec.max())
    return spec.n if type(spec) is Categorical and spec.n > 2 and not is_image(spec) else 0


def make_encoder(spec: TensorSpec, network: Network) -> tuple[nn.Module, int]:
    """Build a module from a list of `spec`'s tensors to ``[N, width]``. Return it and that width."""
    leaves = list(spec.values(True, True)) if isinstance(spec, Composite) else [spec]
    encoder = _Custom(spec, network) if callable(network) else _SideBySide(_built_in(leaves, network))
    with torch.no_grad():
        found = encoder.eval()([leaf.zero((2,)) for leaf in leaves])
    if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != 2:
        shown = list(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise ValueError(
            f"For 2 observations the network must give a tensor [2, features], but gives {shown}."
        )
    return encoder.train(), found.shape[1]


def _built_in(leaves: list[TensorSpec], network: str) -> list[nn.Module]:
    suits = {"auto": is_image, "cnn": _is_grid, "mlp": lambda _: False}.get(network)
    if suits is None:
        raise ValueError(f'network must be "auto", "mlp", "cnn" or a function, but is {network!r}.')
    if network == "cnn" and not any(map(suits, leaves)):
        shapes = ", ".join(str(list(leaf.shape)) for leaf in leaves)
        raise ValueError(
            f"A CNN needs an image of at least 3 × 3, but the observation has the shape {shapes}."
        )
    return [
        _Cnn(leaf) if suits(leaf) else _OneHot(leaf) if options_in(leaf) else _Scaled(leaf) for leaf in leaves
    ]


def _as_planes(images: Tensor) -> Tensor:
    """Reorder images to ``[N, channels, height, width]``. Stacked frames become more channels."""
    if images.ndim == 3:
        return images.unsqueeze(1)
    first, middle, last = images.shape[-3:]
    if first == middle or (middle != last and last < first):
        images = images.movedim(-1, -3)
    return images.flatten(1, -3)


def _sides(spec: TensorSpec) -> torch.Size:
    return _as_planes(torch.empty(1, *spec.shape, device="meta")).shape[1:]


def _is_grid(spec: TensorSpec) -> bool:
    return spec.ndim >= 2 and min(_sides(spec)[1:]) >= min(_CNNS)


class _Scaled(nn.Module):
    """Casts to float, and scales a bounded image to lie between -1 and 1."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.size = float(max(spec.low.abs().max(), spec.high.max())) if has_own_scale(spec) else 1.0

    def forward(self, values: Tensor) -> Tensor:
        return values.float() if self.size in (0, 1) else values.float() / self.size


class _OneHot(nn.Module):
    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        self.options = options_in(spec)

    def forward(self, choices: Tensor) -> Tensor:
        return (choices.unsqueeze(-1) == torch.arange(self.options, device=choices.device)).float()


class _Cnn(nn.Module):
    def __init__(self, spec: TensorSpec) -> None:
        super().__init__()
        planes = _sides(spec)
        *layers, width = next(cnn for side, cnn in _CNNS.items() if min(planes[1:]) >= side)
        options = dict(zip(("num_cells", "kernel_sizes", "strides"), layers, strict=True))
        self.scaled = _Scaled(spec)
        self.convolutions = ConvNet(planes[0], **options, activation_class=nn.ReLU, aggregator_class=None)
        for layer in self.convolutions:
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)
            elif isinstance(layer, nn.ReLU):
                layer.inplace = True
        self.layer = linear(self.convolutions(torch.zeros(1, *planes)).numel(), width, gain=math.sqrt(2))

    def forward(self, images: Tensor) -> Tensor:
        # Channels last is the faster order for a convolution, and is then flattened without a copy.
        planes = self.scaled(_as_planes(images).movedim(1, -1).contiguous()).movedim(-1, 1)
        return self.layer(self.convolutions(planes).movedim(1, -1).flatten(1)).relu()


class _SideBySide(nn.ModuleList):
    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        parts = [part(leaf).reshape(leaf.shape[0], -1) for part, leaf in zip(self, leaves, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class _Custom(nn.Module):
    """The user's module. It gets a tensor, or a TensorDict if the observation has parts."""

    def __init__(self, spec: TensorSpec, make: Callable[[TensorSpec], nn.Module]) -> None:
        super().__init__()
        self.module = make(spec)
        if not isinstance(self.module, nn.Module):
            raise ValueError(
                f"The network's function must return a module, not a {type(self.module).__name__}."
            )
        self._names = list(spec.keys(True, True)) if isinstance(spec, Composite) else None

    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        leaves = [leaf.float() if leaf.dtype is torch.float64 else leaf for leaf in leaves]
        if self._names is None:
            return self.module(leaves[0])
        rows = [] if torch.compiler.is_exporting() else leaves[0].shape[:1]  # there the size is a symbol
        return self.module(TensorDict(dict(zip(self._names, leaves, strict=True)), rows))
