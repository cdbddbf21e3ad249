"""The one loss class."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from objectives._utils.checks import check_type
from objectives._utils.distributed import Group, sum_over, world_size
from objectives._utils.keys import Key
from objectives.batch.layout import Keys, Layout, Steps, Tokens, as_list
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView, device_of, stand_in
from objectives.filters import Filter
from objectives.loss.parts import checked_filters, checked_terms, per_decision
from objectives.loss.reduction import Reducer, Totals, check_reduction
from objectives.loss.report import Report, merge
from objectives.scoring.decisions import Decisions
from objectives.scoring.joint import joint_scorer
from objectives.scoring.modules import unchain
from objectives.scoring.scorers import scorer_for
from objectives.terms import PolicyTerm, Term


class Objective(LossModule):
    """A loss that is a sum of terms, each masked, filtered and reduced in the same way.

    Args:
        actor: A probabilistic actor, or a TensorDict module that writes `log_prob`. With `None` the live
            `log_prob` is read from the batch.
        terms: Each gives one number per decision, and is reported as `loss_<its name>`.
        layout: Where things are in a batch.
        filters: Each takes samples out of the loss and its denominators, in this order.
        reduction: `"mean"` over decisions; `"sequence_mean"`, the mean over sequences of each one's mean;
            or `"sequence_sum"`, the mean over sequences of each one's sum.
        length: A constant that `"sequence_sum"` is divided by.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from objectives import Clip, Objective, PolicyTerm
        >>> loss = Objective(None, terms=[PolicyTerm(Clip(0.2))])
        >>> batch = TensorDict(
        ...     log_prob=torch.tensor([1.1, 1.5]).log(),
        ...     old_log_prob=torch.zeros(2),
        ...     advantage=torch.ones(2),
        ...     batch_size=[2],
        ... )
        >>> loss(batch)["total"]
        tensor(-1.1500)
    """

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
        self._forward_pre_hooks.clear()  # LossModule's only warns about target networks, and slows each call
        check_reduction(reduction, length)
        self._terms = checked_terms(terms)
        self.filters = checked_filters(filters)
        self.reduction = reduction
        self.length = length
        self.actor_network = actor
        # By name, so that a state_dict does not depend on which other terms there are.
        self.terms = nn.ModuleDict({term.name: term for term in self._terms if isinstance(term, nn.Module)})
        self.layout = layout

    def forward(self, batch: TensorDictBase, totals: Totals | None = None) -> TensorDictBase:
        """The named scalars of a batch. Call `backward` on `"total"`.

        Args:
            batch: Left unchanged.
            totals: When `batch` is a part of a larger one, that one's `count`. The gradients of the parts
                then add up to the whole's; log only what `merge` makes of their outputs.
        """
        if totals is not None:
            check_type("totals", totals, Totals, "what loss.count(batch) returned")
        report = Report()
        view, valid = self._select(batch, report)
        key = self.layout.weight
        weight = view.number(key) if key is not None and view._has(key) else None
        reduce = Reducer(self.reduction, self.length, valid, weight, totals)
        decisions = self._decisions(view, valid)
        for term in self._terms:
            out = term(decisions)
            report.losses[f"loss_{term.name}"] = reduce(per_decision(term, out, view.shape), out.coef)
            report.add_metrics(out.metrics)
        return report.output(valid, totals)

    def count(self, batch: TensorDictBase, process_group: Group = None) -> Totals:
        """The denominators of `batch`, or of all ranks' batches together. Runs no network."""
        counts = sum_over(self._counts(batch), process_group)
        return Totals(counts[0], counts[1], world_size(process_group))

    def merge(self, outs: Iterable[TensorDictBase], process_group: Group = None) -> TensorDictBase:
        """The output of the whole batch, from those of its parts on this rank or on all."""
        return merge(list(outs), process_group)

    def set_keys(self, **keys: Keys | None) -> None:
        """Replace keys of this loss's layout, by the layout's names or by TorchRL's.

        As in TorchRL, `reward`, `done` and `terminated` are read under `"next"`, and `None` restores a
        default (but turns `mask` and `weight` off). `action="action"` leaves the actor's keys in force.
        """
        self.layout = self.layout._with_keys(**keys)

    @property
    def critic_network(self) -> nn.Module | None:
        """The critic of the first term that has one."""
        critics = [term.critic for term in self._terms if hasattr(term, "critic")]
        return critics[0] if critics else None

    @property
    def tensor_keys(self) -> Layout:
        """TorchRL's name for the layout."""
        return self.layout

    @property
    def in_keys(self) -> list[Key]:
        """Every key that a call may read. Some are optional: `batch.select(*loss.in_keys, strict=False)`."""
        layout = self.layout
        keys = [*self._scorer.in_keys, *self._scorer.old_keys, *layout._mask_keys(), *as_list(layout.weight)]
        if isinstance(layout, Tokens):
            keys += [layout.tokens, layout.attention_mask, layout.token_mask]
        for part in (*self._terms, *self.filters):
            keys += part.reads(layout) if hasattr(part, "reads") else []
            keys += self._scorer.parameter_keys if getattr(part, "_reads_parameters", False) else []
        return list(dict.fromkeys(place for key in keys for place in layout._places(key)))

    @property
    def out_keys(self) -> list[str]:
        """The keys of the output."""
        reported = [name for part in (*self._terms, *self.filters) for name in getattr(part, "reports", ())]
        return ["total", *(f"loss_{term.name}" for term in self._terms), "num_valid", *reported]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "layout":
            self._plan(self.actor_network, value)
        elif name == "actor_network" and hasattr(self, "layout"):
            self._plan(value, self.layout)
        super().__setattr__(name, value)

    def _plan(self, actor_network: Any, layout: Any) -> None:
        """Work out once what depends only on the actor and the layout."""
        check_type("layout", layout, Layout, "Steps(), Agents() or Tokens()")
        self._scorer = scorer_for(actor_network, layout)
        # The fast path gives only sums over the heads, so such a term would have them scored twice.
        apart = any(getattr(term, "_tells_heads_apart", False) for term in self._terms)
        self._fastest_scorer = (None if apart else joint_scorer(self._scorer)) or self._scorer
        critic = [] if self.critic_network is None else unchain(self.critic_network)
        pairs = zip(critic, self._scorer.stages, strict=False)
        self._trunk = tuple(module for module, _ in takewhile(lambda pair: pair[0] is pair[1], pairs))

    def _select(self, batch: TensorDictBase, report: Report | None = None) -> tuple[BatchView, Selection]:
        """The decisions to train on: chosen, not masked, and kept by every filter."""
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

    def _decisions(self, view: BatchView, valid: Selection) -> Decisions:
        return Decisions(view, valid, self._fastest_scorer, self._trunk, self._is_on_policy())

    def _is_on_policy(self) -> bool:
        return any(isinstance(term, PolicyTerm) and term.on_policy for term in self._terms)

    def _counts(self, batch: TensorDictBase) -> Tensor:
        _, valid = self._select(batch)
        return torch.stack([part.dense(device_of(batch)).sum() for part in (valid, valid.of_sequences())])


def unwrap(loss: Any) -> Objective:
    """The `Objective` inside `torch.compile` and DDP, in either order."""
    while hasattr(loss, "_orig_mod") or isinstance(loss, nn.parallel.DistributedDataParallel):
        loss = loss._orig_mod if hasattr(loss, "_orig_mod") else loss.module
    check_type("loss", loss, Objective, "an Objective, such as ppo(actor, critic)")
    return loss
