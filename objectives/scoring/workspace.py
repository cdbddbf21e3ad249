"""Running TensorDict modules on a batch without changing it, and without what it excludes doing harm."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from objectives._utils.checks import check_type
from objectives._utils.keys import Key, lookup, missing, path
from objectives._utils.numerics import align, widen
from objectives.batch.layout import Agents
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.scoring.modules import is_plain, keys_in, keys_out, likely_cause, output_key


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
        self._outputs: list[Key] = []
        self._safe: list[Key] = []

    def fork(self) -> "Workspace":
        other = Workspace(self.view, self.valid, self._below)
        other._written = dict(self._written)
        other._outputs, other._safe = list(self._outputs), list(self._safe)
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
        try:
            self._call(module)
        except Exception as error:
            cause = likely_cause(module, self.tensordict())
            if cause is None:
                raise
            raise cause from error

    def _call(self, module: Any) -> None:
        inputs = [self.get(key) for key in module.in_keys] if is_plain(module) else [None]
        if _are_tensors(inputs):
            self._keep(module, module.module(*inputs))
            return
        entries = self.tensordict()
        out = module(entries)
        self._outputs += keys_out(module)
        check_type(f"The output of {type(module).__name__}", out, TensorDictBase, "a TensorDict")
        self._below, self._written = entries if out is entries else entries.update(out), {}

    def _keep(self, module: TensorDictModule, out: Any) -> None:
        """Take a network's result as `TensorDictModule` would."""
        keys = module.out_keys_source
        self._outputs += keys
        if not isinstance(out, tuple):
            by_key = not isinstance(out, Tensor) and isinstance(out, (dict, TensorDictBase))
            out = tuple(out[key] for key in keys) if by_key and all(key in out for key in keys) else (out,)
        if len(out) == len(keys) and _are_tensors(out):
            for key, entry in zip(keys, out, strict=True):
                self._written[key] = entry
            self._written.pop("_", None)
        else:
            self._below, self._written = module._write_to_tensordict(self.tensordict(), out), {}

    def output(self, key: Key, role: str) -> Tensor:
        """What the modules wrote under `key`; never a stored entry that only looks like it."""
        place = output_key(self._outputs, self.view, key, role)
        entry = self.get(place)
        if not isinstance(entry, Tensor):
            raise missing([place], self.tensordict(), f"The {role} must write a tensor there.")
        return entry

    def value(self) -> Tensor:
        key = self.view.layout.state_value
        return widen(self.view._fit(key, self.output(key, "critic")))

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
            if key in self._safe or key in self._outputs:
                continue
            self._safe.append(key)
            for name, entry in self.leaves(key).items():
                if isinstance(entry, Tensor) and entry.is_floating_point():
                    finite = entry.nan_to_num(0.0, 0.0, 0.0)
                    self.set(name, torch.where(self.mask_for(name, entry, self.valid), entry, finite))


def _are_tensors(entries: Sequence[Any]) -> bool:
    return set(map(type, entries)) == {Tensor}
