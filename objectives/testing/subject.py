"""A loss under test: running it, and comparing what it gives."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensorclass
from torch import Tensor, nn

from objectives._utils.keys import Key, path
from objectives._utils.numerics import add_up
from objectives._utils.preserve import preserved
from objectives.batch.layout import Layout, Steps
from objectives.batch.view import BatchView, device_of
from objectives.loss.objective import Objective
from objectives.scoring.log_probs import scorer_for
from objectives.scoring.modules import keys_in
from objectives.terms import ValueTerm

POSITION = "_position"


class Broken(Exception):
    """The law does not hold; the message says on which input."""


class NotApplicable(Exception):
    """The subject has nothing that the law speaks of."""


@dataclass
class Result:
    outputs: dict[str, Tensor]
    gradients: list[Tensor]


class Subject:
    """A loss with a batch that it runs on."""

    def __init__(
        self, loss: Any, batch: TensorDictBase, layout: Layout | None, advantage: nn.Module | None
    ) -> None:
        self.loss = loss
        self.advantage = advantage
        self.ours = isinstance(loss, Objective)
        self.layout: Layout = loss.layout if self.ours else layout or Steps()
        view = BatchView(batch, self.layout)
        if len(batch) < 4:
            raise ValueError(f"The laws need a batch of 4 rows or more to mask and split, got {len(batch)}.")
        self.batch = batch.detach().clone()
        actor, terms = loss.actor_network, loss.terms.values() if self.ours else []
        critics = [getattr(loss, "critic_network", None), *(getattr(term, "critic", None) for term in terms)]
        self.networks: list[nn.Module] = [
            each for each in dict.fromkeys([actor, *critics]) if each is not None
        ]
        heads = [head for term in terms if isinstance(term, nn.Module) for head in term.modules()]
        self.inputs = [key for network in (*self.networks, *heads) for key in keys_in(network)]
        self.scorer = scorer_for(
            actor if self.ours or self.layout.action_keys() is not None else None, self.layout
        )
        self.weights = [weight for weight in loss.parameters() if weight.requires_grad]
        self.probes: dict[Key, Tensor] = {}
        own = self.layout
        live = [own.log_prob, own.entropy, own.old_kl, own.ref_kl] if actor is None else []
        live += [t.value or own.state_value for t in terms if isinstance(t, ValueTerm) and t.critic is None]
        if live:  # these entries then have a gradient, wherever a row moves to
            self.batch[POSITION] = torch.arange(view.shape.numel(), device=device_of(batch)).view(view.shape)
            for key in filter(None, map(view.find, live)):
                self.probes[key] = batch[key].new_zeros(view.shape.numel(), requires_grad=True)
        self._per_sample: set[str] = set()
        self.dtype = self.run(self.batch, None).outputs["total"].dtype

    def view(self, batch: TensorDictBase) -> BatchView:
        return BatchView(batch, self.layout)

    def stored(self, *keys: Key) -> list[Key]:
        """Those of `keys` that are in the batch, by their places."""
        return list(filter(None, map(self.view(self.batch).find, keys)))

    def parts(self) -> list[Any]:
        """The terms and filters, and the surrogates and corrections inside them."""
        terms = self.loss.terms.values()
        inner = [getattr(term, "surrogate", None) for term in terms]
        inner += [weights for term in terms for weights in getattr(term, "corrections", ())]
        return [*terms, *self.loss.filters, *(part for part in inner if part is not None)]

    def is_input(self, key: Key) -> bool:
        return any(path(key)[: len(path(read))] == path(read) for read in self.inputs)

    def live(self, batch: TensorDictBase) -> TensorDictBase:
        batch = batch.copy()
        for key, probe in self.probes.items():
            if batch.get(key, None) is not None:
                batch[key] = batch[key] + probe[batch[POSITION]].view_as(batch[key])
        return batch

    def call(self, batch: TensorDictBase, **options: Any) -> TensorDictBase:
        with preserved(self.loss):  # every call sees the same state and the same random numbers
            return self.loss(self.live(batch), **options)

    def result(self, out: Any) -> Result:
        out = out.to_tensordict(retain_none=False) if is_tensorclass(out) else out
        tensors = {key: value for key, value in out.items() if isinstance(value, Tensor)}
        # A peer's outputs per sample cannot be compared across batches.
        self._per_sample.update(key for key, value in tensors.items() if value.numel() != 1)
        outputs = {key: value for key, value in tensors.items() if key not in self._per_sample}
        if "total" not in outputs:
            outputs["total"] = add_up([value for key, value in outputs.items() if key.startswith("loss")])
        leaves = [*self.weights, *self.probes.values()]
        gradients = [torch.zeros_like(leaf) for leaf in leaves]
        if leaves and outputs["total"].requires_grad:
            gradients = list(torch.autograd.grad(outputs["total"], leaves, materialize_grads=True))
        return Result({key: value.detach() for key, value in outputs.items()}, gradients)

    def run(self, batch: TensorDictBase, what: str | None, **options: Any) -> Result:
        """The outputs and gradients on `batch`. If `what` describes it, a failure breaks the law."""
        try:
            return self.result(self.call(batch, **options))
        except Exception as error:
            if what is None:
                raise
            raise Broken(f"{what} raises {brief(error)}") from error

    def expect_same(self, found: Result, wanted: Result, what: str, ignore: tuple[str, ...] = ()) -> None:
        if found.outputs.keys() != wanted.outputs.keys():
            raise Broken(f"{what} changes the keys {sorted(found.outputs.keys() ^ wanted.outputs.keys())}")
        for key in sorted(wanted.outputs, key=lambda key: key != "total"):
            a, b = found.outputs[key], wanted.outputs[key]
            if key not in ignore and not self.close(a, b):
                raise Broken(f'{what} changes "{key}" from {b.item():.6g} to {a.item():.6g}')
        for a, b in zip(found.gradients, wanted.gradients, strict=True):
            if not self.close(a, b):
                raise Broken(f"{what} changes a gradient by {(a - b).abs().max().item():.3g}")

    def expect_finite(self, found: Result, what: str) -> None:
        for key, value in found.outputs.items():
            if not value.isfinite().all():
                raise Broken(f'{what} makes "{key}" {value.item()}')
        if not all(gradient.isfinite().all() for gradient in found.gradients):
            raise Broken(f"{what} makes a gradient NaN or infinite")

    def close(self, a: Tensor, b: Tensor) -> bool:
        tolerance = 1e-10 if self.dtype is torch.float64 else 1e-4
        return a.numel() == 0 or bool((a - b).abs().max() <= tolerance * (1 + b.abs().max()))


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
