"""Running TensorDict modules on a batch without changing it, and without what it excludes doing harm."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from objectives._utils.checks import check_type
from objectives._utils.internals import lookup
from objectives._utils.keys import Key, missing, path, show, show_all
from objectives._utils.numerics import align, widen
from objectives.batch.layout import Layout
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.scoring.modules import is_plain, keys_in, keys_out, output_key, state_keys
from objectives.scoring.recurrent import restarting


class Workspace:
    """A batch with what modules have written laid over it. The batch itself stays as it is.

    Copying a TensorDict and writing into it costs as much as a small network. So a plain
    `TensorDictModule` is called on its tensors directly, and only other modules get a TensorDict.

    Attributes:
        outputs: The keys that modules have written.
        written: The entries that lie over the batch.
    """

    def __init__(self, view: BatchView, valid: Selection, entries: TensorDictBase | None = None) -> None:
        self.view, self.valid = view, valid
        self.outputs: list[Key] = []
        self._below = view.batch if entries is None else entries
        self.written: dict[Key, Any] = {}
        self._safe: list[Key] = []

    def fork(self) -> "Workspace":
        other = Workspace(self.view, self.valid, self._below)
        other.written, other.outputs, other._safe = {**self.written}, [*self.outputs], [*self._safe]
        return other

    def above(self, trunk: "Workspace | None") -> "Workspace":
        """A copy for another network. It sees all, but has written only what a shared `trunk` did."""
        other = self.fork()
        other.outputs = []
        if trunk is not None:
            other.outputs = trunk.outputs
            for key in trunk.outputs:  # the actor may have written over it since
                other.written.update(trunk.leaves(key))
        return other

    def get(self, key: Key) -> Any:
        return self.written[key] if key in self.written else lookup(self._below, key)

    def set(self, key: Key, entry: Any) -> None:
        self.written[key] = entry

    def leaves(self, key: Key) -> dict[Key, Any]:
        """The entry at `key`, or all that are nested under it."""
        entry, prefix = self.get(key), path(key)
        if isinstance(entry, Tensor) or not (entry is None or isinstance(entry, TensorDictBase)):
            return {key: entry}
        found = {} if entry is None else {prefix + path(name): leaf for name, leaf in entry.items(True, True)}
        return found | {name: leaf for name, leaf in self.written.items() if name[: len(prefix)] == prefix}

    def tensordict(self) -> TensorDictBase:
        """Everything, as a shallow copy that may be written into."""
        entries = self._below.copy()
        for key, entry in self.written.items():
            entries.set(key, entry)
        return entries

    def run(self, module: nn.Module) -> None:
        if self.valid.mask is not None:
            self.make_finite(keys_in(module))
        try:
            self._call(module)
        except Exception as error:
            cause = _likely_cause(module, self.tensordict())
            if cause is None:
                raise
            raise cause from error

    def adopt(self, entries: TensorDictBase, written: list[Key]) -> None:
        """Go on from a `tensordict()` that a module has written into."""
        self._below, self.written = entries, {}
        self.outputs += written

    def output(self, key: Key, role: str) -> Tensor:
        """What the modules wrote under `key`; never a stored entry that only looks like it."""
        place = output_key(self.outputs, self.view, key, role)
        entry = self.get(place)
        if not isinstance(entry, Tensor):
            raise missing([place], self.tensordict(), f"The {role} must write a tensor there.")
        return entry

    def value(self, key: Key | None = None) -> Tensor:
        key = key or self.view.layout.state_value
        return widen(self.view.fit(key, self.output(key, "critic")))

    def mask_for(self, key: Key, entry: Tensor, valid: Selection) -> Tensor:
        """Where `entry` belongs to a valid decision or, if it is per sample, to a sample that has one."""
        mask = valid.dense(entry.device)
        return align(
            mask if self.view.layout.is_per_decision(key, entry.shape, mask.shape) else mask.any(-1), entry
        )

    def make_finite(self, keys: Iterable[Key]) -> None:
        """Finite inputs stay, because later positions may depend on them: a prompt, a recurrent step."""
        for key in keys:
            if key in self._safe or key in self.outputs:
                continue
            self._safe.append(key)
            for name, entry in self.leaves(key).items():
                if isinstance(entry, Tensor) and entry.is_floating_point():
                    finite = entry.nan_to_num(0.0, 0.0, 0.0)
                    self.set(name, torch.where(self.mask_for(name, entry, self.valid), entry, finite))

    def _call(self, module: Any) -> None:
        inputs = [self.get(key) for key in module.in_keys] if is_plain(module) else [None]
        if set(map(type, inputs)) == {Tensor}:
            self._keep(module.out_keys_source, module.module(*inputs))
            return
        entries, layout = self.tensordict(), getattr(module, "layout", None)
        if isinstance(layout, Layout) and layout is not self.view.layout:
            self.view.layout.impose(layout, entries)
        with restarting(module, entries, self.view, self.valid):
            out = module(entries)
        check_type(f"The output of {type(module).__name__}", out, TensorDictBase, "a TensorDict")
        self.adopt(entries if out is entries else entries.update(out), keys_out(module))

    def _keep(self, keys: Sequence[Key], out: Any) -> None:
        """Take a network's result as `TensorDictModule` would."""
        if not isinstance(out, tuple):
            by_key = not isinstance(out, Tensor) and isinstance(out, (dict, TensorDictBase))
            out = tuple(out[key] for key in keys) if by_key and all(key in out for key in keys) else (out,)
        if len(out) != len(keys):
            how = "more" if len(out) > len(keys) else "fewer"
            raise RuntimeError(f"A network gave {how} tensors than its out_keys, {show_all(keys)}.")
        self.written.update(zip(keys, out, strict=True))
        self.written.pop("_", None)
        self.outputs += keys
        if set(map(type, out)) != {Tensor}:  # only a TensorDict can look inside a nested result
            self.written = {key: TensorDict.from_any(entry) for key, entry in self.written.items()}
            self.adopt(self.tensordict(), [])


def _likely_cause(module: nn.Module, entries: TensorDictBase) -> Exception | None:
    """Name the input that made a network fail, where that is plain to see."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    optional = [key for part in module.modules() for key in getattr(part, "optional_in_keys", ())]
    for key in (key for key in keys_in(module) if key not in optional):
        entry = entries.get(key, None)
        if entry is None and key not in state_keys(module):  # a first step needs no state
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
