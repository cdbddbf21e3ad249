"""Running TensorDict modules on a batch without changing it, and without what it excludes doing harm."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import SafeModule, ValueOperator

from objectives._checks import check_type
from objectives._keys import Key, join, lookup, missing, path, show, show_all
from objectives._numerics import align, widen
from objectives.layout import Agents
from objectives.selection import Selection
from objectives.view import BatchView

_PLAIN_MODULES = (TensorDictModule, SafeModule, ValueOperator)
_PLAIN_FORWARDS = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)


class Workspace:
    """A batch with what modules have written laid over it. The batch itself stays as it is.

    Copying a TensorDict and writing into it costs as much as a small network. So a plain
    `TensorDictModule` is called on its tensors directly, and only other modules get a TensorDict.
    """

    def __init__(self, view: BatchView, valid: Selection, entries: TensorDictBase | None = None) -> None:
        self.view = view
        self.valid = valid
        self._below = view.batch if entries is None else entries
        self._written: dict[Key, Tensor] = {}
        self._safe: list[Key] = []

    def fork(self) -> "Workspace":
        other = Workspace(self.view, self.valid, self._below)
        other._written, other._safe = dict(self._written), list(self._safe)
        return other

    def get(self, key: Key) -> Any:
        return self._written[key] if key in self._written else lookup(self._below, key)

    def set(self, key: Key, entry: Tensor) -> None:
        self._written[key] = entry

    def leaves(self, key: Key) -> dict[Key, Any]:
        """The entry at `key`, or all that are nested under it."""
        entry = self.get(key)
        if entry is not None and not isinstance(entry, TensorDictBase):
            return {key: entry}
        prefix = path(key)
        found: dict[Key, Any] = (
            {} if entry is None else {prefix + path(name): leaf for name, leaf in entry.items(True, True)}
        )
        for name, leaf in self._written.items():
            if name[: len(prefix)] == prefix:
                found[name] = leaf
        return found

    def tensordict(self) -> TensorDictBase:
        """Everything, as a shallow copy that may be written into."""
        entries = self._below.copy()
        for key, entry in self._written.items():
            entries.set(key, entry)
        return entries

    def run(self, module: nn.Module) -> None:
        if self.valid.mask is not None:
            self._make_finite(keys_in(module))
            self._safe.extend(keys_out(module))
        try:
            self._call(module)
        except Exception as error:
            cause = _likely_cause(module, self.tensordict())
            if cause is None:
                raise
            raise cause from error

    def _call(self, module: Any) -> None:
        inputs = [self.get(key) for key in module.in_keys] if _is_plain(module) else [None]
        if _are_tensors(inputs):
            self._keep(module, module.module(*inputs))
            return
        entries = self.tensordict()
        out = module(entries)
        check_type(f"The output of {type(module).__name__}", out, TensorDictBase, "a TensorDict")
        self._below, self._written = entries if out is entries else entries.update(out), {}

    def _keep(self, module: TensorDictModule, out: Any) -> None:
        """Take a network's result as `TensorDictModule` would."""
        keys = module.out_keys_source
        if not isinstance(out, tuple):
            by_key = not isinstance(out, Tensor) and isinstance(out, (dict, TensorDictBase))
            out = tuple(out[key] for key in keys) if by_key and all(key in out for key in keys) else (out,)
        if len(out) == len(keys) and _are_tensors(out):
            self._written.update(zip(keys, out, strict=True))
            self._written.pop("_", None)
        else:
            self._below, self._written = module._write_to_tensordict(self.tensordict(), out), {}

    def output(self, module: nn.Module, key: Key, role: str) -> Tensor:
        """What `module` wrote under `key`; never a stored entry that only looks like it."""
        place = output_key(module, self.view, key, role)
        entry = self.get(place)
        if not isinstance(entry, Tensor):
            raise missing([place], self.tensordict(), f"The {role} must write a tensor there.")
        return entry

    def value(self, critic: nn.Module) -> Tensor:
        key = self.view.layout.state_value
        return widen(self.view._fit(key, self.output(critic, key, "critic")))

    def mask_for(self, key: Key, entry: Tensor, valid: Selection) -> Tensor:
        """Where `entry` belongs to a valid decision or, if it is per sample, to a sample that has one."""
        mask, shape = valid.dense(entry.device), self.view.shape
        per_decision = entry.shape[: len(shape)] == shape
        if isinstance(self.view.layout, Agents) and entry.ndim == len(shape):
            # A global state whose width happens to equal the number of agents is still per sample.
            per_decision = per_decision and len(self.view.layout._places(key)) == 1
        return align(mask if per_decision else mask.any(-1), entry)

    def _make_finite(self, keys: Sequence[Key]) -> None:
        """Finite inputs stay, because later positions may depend on them: a prompt, a recurrent step."""
        for key in keys:
            if key in self._safe:
                continue
            self._safe.append(key)
            for name, entry in self.leaves(key).items():
                if isinstance(entry, Tensor) and entry.is_floating_point():
                    finite = entry.nan_to_num(0.0, 0.0, 0.0)
                    self.set(name, torch.where(self.mask_for(name, entry, self.valid), entry, finite))


def keys_in(module: nn.Module) -> list[Key]:
    return list(getattr(_unwrapped(module), "in_keys", ()))


def keys_out(module: nn.Module) -> list[Key]:
    return list(getattr(_unwrapped(module), "out_keys", ()))


def state_keys(module: nn.Module) -> list[Key]:
    """The recurrent states: what the module reads, and writes for the next step."""
    return [key for key in keys_in(module) if join("next", key) in keys_out(module)]


def output_key(module: nn.Module, view: BatchView, key: Key, role: str) -> Key:
    written = keys_out(module)
    for place in view.layout._places(key):
        if place in written:
            return place
    raise KeyError(
        f"The {role} does not write {show(key)}; its out_keys are {show_all(written)}. "
        "Make it write that key, or name its key in the layout."
    )


def check_module(name: str, module: nn.Module) -> None:
    if not isinstance(module, nn.Module) or not keys_out(module):
        raise ValueError(
            f"{name} must be a TensorDict module, got a {type(module).__name__} without out_keys. "
            "Wrap a network in TensorDictModule(network, in_keys=[...], out_keys=[...])."
        )


def unchain(module: nn.Module) -> list[nn.Module]:
    """The modules that a plain sequence runs, in order."""
    plain = type(module).forward in _PLAIN_FORWARDS and not module.partial_tolerant
    if not plain or _is_hooked(module):
        return [module]
    return [leaf for child in chained(module) for leaf in unchain(child)]


def chained(sequence: TensorDictSequential) -> list[nn.Module]:
    children = sequence.module
    return list(children.values() if isinstance(children, nn.ModuleDict) else children)


def _are_tensors(entries: Sequence[Any]) -> bool:
    return set(map(type, entries)) == {Tensor}


def _is_plain(module: Any) -> bool:
    """Whether calling the module does no more than to call its network on its `in_keys`."""
    if type(module) not in _PLAIN_MODULES or _is_hooked(module):
        return False
    options = module.method or module.method_kwargs or module._kwargs or module._get_kwargs
    return not options and module.inplace is True


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module


def _likely_cause(module: nn.Module, entries: TensorDictBase) -> Exception | None:
    """Name the input that made a network fail, where that is plain to see."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    for key in keys_in(module):
        entry = entries.get(key, None)
        if entry is None and key not in state_keys(module):  # a missing state means zeros
            return missing([key], entries, "A network reads it: keep it in the batch, or correct in_keys.")
        if not isinstance(entry, Tensor) or not weights:
            continue
        if all(entry.device != weight.device for weight in weights):
            return ValueError(
                f"{show(key)} is on {entry.device}, but the network that reads it is on {weights[0].device}. "
                "Move the batch with batch.to(device)."
            )
        autocast = torch.is_autocast_enabled(entry.device.type) and entry.dtype is not torch.float64
        if entry.is_floating_point() and not autocast and all(entry.dtype != w.dtype for w in weights):
            return ValueError(
                f"{show(key)} has dtype {entry.dtype}, but the network that reads it has {weights[0].dtype}. "
                "Cast one of them; TorchRL's DoubleToFloat transform does so for an environment."
            )
    return None
