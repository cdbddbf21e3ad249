"""`Objective`, the class of every loss that the presets build."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives import LossModule

from objectives._utils.checks import check_type
from objectives._utils.distributed import Group, sum_over, world_size
from objectives._utils.internals import clear_pre_hooks, uncompiled
from objectives._utils.keys import Key, join
from objectives._utils.sharding import refusing_sharded_tensordicts
from objectives.batch.layout import Keys, Layout, Steps, as_list
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView, device_of, stand_in
from objectives.filters import Filter
from objectives.loss.reduction import Reducer, Totals
from objectives.loss.report import Report, merge
from objectives.loss.settings import assign
from objectives.loss.terms import check_together
from objectives.scoring.decisions import Decisions
from objectives.scoring.log_probs import scorer_for
from objectives.scoring.modules import state_keys
from objectives.terms import Term


class Objective(LossModule):
    """A loss that is a sum of terms, each masked, filtered and reduced in the same way.

    Args:
        actor: A probabilistic actor, or a TensorDict module that writes `log_prob`. With `None` the live
            `log_prob` is read from the batch.
        terms: Each term gives one number per decision, and is reported as `loss_<its name>`.
        layout: The keys and the shape of a batch.
        filters: They take samples out of the loss and its denominators, in this order.
        reduction: `"mean"` over decisions; `"sequence_mean"`, the mean over sequences of each one's mean;
            or `"sequence_sum"`, the mean over sequences of each one's sum.
        length: A constant that `"sequence_sum"` is divided by.

    Each argument becomes an attribute, and the actor becomes `actor_network`. You can replace any of them
    between calls. `terms` becomes a dictionary by name: `loss.terms["entropy"] = EntropyTerm(0.5)`.

    Examples:
        >>> import objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(log_prob=[0.0, 1.0], old_log_prob=[0.0, 0.0], advantage=[1, 1], batch_size=[2])
        >>> o.Objective(None, terms=[o.PolicyTerm(o.Clip(0.2))])(batch)["total"]
        tensor(-1.1000)
    """

    terms: Any

    def __init__(
        self,
        actor: nn.Module | None,
        *,
        terms: Sequence[Term],
        layout: Layout = Steps(),
        filters: Sequence[Filter] = (),
        reduction: str = "mean",
        length: float | None = None,
    ) -> None:
        super().__init__()
        clear_pre_hooks(self)  # LossModule's only warns about target networks, and slows each call
        self.reduction, self.length = reduction, length
        self.actor_network, self.terms, self.filters, self.layout = actor, terms, filters, layout

    def forward(self, batch: TensorDictBase, totals: Totals | None = None) -> TensorDictBase:
        """Returns the scalars that `out_keys` names, as a flat TensorDict. Call `backward` on `"total"`.

        Args:
            batch: It is not changed.
            totals: If `batch` is a part of a larger batch, pass `count` of the larger one. The gradients of
                the parts then add up to its gradient. Pass their outputs to `merge` before you log them.
        """
        if totals is not None:
            check_type("totals", totals, Totals, "what loss.count(batch) returned")
        report = Report()
        view, valid = self._select(batch, report)
        key = self.layout.weight
        weight = view.number(key) if key is not None and view.has(key) else None
        reduce = Reducer(self.reduction, self.length, valid, weight, totals)
        terms = self.terms.values()
        decisions = self._decisions(view, valid, terms)
        with refusing_sharded_tensordicts(self):
            for term in terms:
                out = term(decisions)
                report.losses[f"loss_{term.name}"] = reduce(term.name, out)
                report.add_metrics(out.metrics)
        return report.output(valid, totals)

    def count(self, batch: TensorDictBase, process_group: Group = None) -> Totals:
        """Returns the denominators of `batch`, or of all ranks' batches together. Runs no network."""
        _, valid = self._select(batch)
        counts = torch.stack([part.dense(device_of(batch)).sum() for part in (valid, valid.of_sequences())])
        counts = sum_over(counts, process_group)
        return Totals(counts[0], counts[1], world_size(process_group))

    def merge(self, outs: Iterable[TensorDictBase], process_group: Group = None) -> TensorDictBase:
        """Returns the output of the whole batch, from those of its parts on this rank or on all."""
        return merge(list(outs), process_group)

    def decisions(self, batch: TensorDictBase) -> Decisions:
        """Returns what the terms would see of `batch`, so that you can try a term by hand."""
        return self._decisions(*self._select(batch))

    def set_keys(self, **keys: Keys | None) -> None:
        """Replace keys of this loss's layout, by the layout's names or by TorchRL's.

        As in TorchRL, `reward`, `done` and `terminated` are read under `"next"`, and `None` restores a
        default (but turns `mask` and `weight` off). `action="action"` leaves the actor's keys in force.
        """
        self.layout = self.layout.with_keys(**keys)

    def named_parameters(self, prefix: str = "", recurse: bool = True, **options: Any) -> Any:
        """Lists the parameters. Only `fully_shard(loss)` passes other options, and it is refused."""
        if options:
            raise TypeError(
                f"A TorchRL loss cannot list its parameters with {options}. If you are sharding the loss "
                "with FSDP, which cannot see inside its output, shard only the networks that return tensors."
            )
        return super().named_parameters(prefix, recurse)

    @property
    def critic_network(self) -> nn.Module | None:
        """The critic of the first term that has one."""
        critics = [term.critic for term in self.terms.values() if hasattr(term, "critic")]
        return critics[0] if critics else None

    @property
    def tensor_keys(self) -> Layout:
        """TorchRL's name for the layout."""
        return self.layout

    @property
    def in_keys(self) -> list[Key]:
        """Every key that a call may read. Some are optional: `batch.select(*loss.in_keys, strict=False)`."""
        layout, scorer = self.layout, scorer_for(self.actor_network, self.layout)
        keys = [*scorer.in_keys, *scorer.old_keys, *layout.structure_keys(), *as_list(layout.weight)]
        keys += scorer.tanh_keys
        keys += [
            join("next", key) for module in self.modules() if module is not self for key in state_keys(module)
        ]
        for part in (*self.terms.values(), *self.filters):
            keys += part.reads(layout) if hasattr(part, "reads") else []
            keys += scorer.parameter_keys if getattr(part, "reads_distributions", False) else []
        return list(dict.fromkeys(place for key in keys for place in layout.places(key)))

    @property
    def out_keys(self) -> list[str]:
        """The keys of the output."""
        reported = [
            name for part in (*self.terms.values(), *self.filters) for name in getattr(part, "reports", ())
        ]
        return ["total", *(f"loss_{term.name}" for term in self.terms.values()), "num_valid", *reported]

    def __setattr__(self, name: str, value: Any) -> None:
        assign(self, name, value, super().__setattr__)

    def _select(self, batch: TensorDictBase, report: Report | None = None) -> tuple[BatchView, Selection]:
        """Select the decisions to train on: those that are not masked, and that every filter keeps."""
        view = BatchView(batch, self.layout)
        if 0 in batch.batch_size:
            view = BatchView(stand_in(batch, self.layout), self.layout)
            valid = view.decisions().only(torch.zeros((), dtype=torch.bool, device=device_of(batch)))
        else:
            valid = view.decisions()
        for keep in self.filters:
            out = keep(view, valid)
            valid = valid.only(out.keep)
            if report is not None:
                report.add_metrics(out.metrics)
        return view, valid

    def _decisions(self, view: BatchView, valid: Selection, terms: Sequence[Term] = ()) -> Decisions:
        terms, scorer = terms or self.terms.values(), scorer_for(self.actor_network, self.layout)
        on_policy = {getattr(term, "on_policy", None) for term in terms}
        if {True, False} <= on_policy or len({term.name for term in terms}) < len(terms):
            check_together(list(terms))  # a term was changed after it was put in
        return Decisions(view, valid, scorer, scorer.trunk, True in on_policy)


def unwrap(loss: Any) -> Objective:
    """Return the `Objective` inside `torch.compile` and DDP, in either order."""
    loss = uncompiled(loss)
    if isinstance(loss, nn.parallel.DistributedDataParallel):
        return unwrap(loss.module)
    check_type("loss", loss, Objective, "an Objective, such as ppo(actor, critic)")
    return loss
