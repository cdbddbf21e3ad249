"""Filters: they take real samples out of the loss, after those have counted in the advantages."""

from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Protocol

from torch import Tensor

from objectives._checks import Scalar, check_number
from objectives._keys import Key, as_key, missing, path
from objectives._numerics import clamp_log_ratio, outside
from objectives.layout import Layout
from objectives.metrics import Max, Mean, Metric, Min, Nothing, Sum
from objectives.selection import Selection
from objectives.view import BatchView


@dataclass
class FilterOutput:
    """What a filter gives back.

    Attributes:
        keep: False where decisions leave the loss; it broadcasts against them. `None` keeps all.
        metrics: What to report, by name.
    """

    keep: Tensor | None
    metrics: dict[str, Metric] = field(default_factory=dict)


class Filter(Protocol):
    """Decides from stored entries alone, so that a batch can be counted without running a network.

    A filter may also have `reads(layout)` and `reports`, which feed the loss's `in_keys` and `out_keys`.
    """

    def __call__(self, view: BatchView, valid: Selection) -> FilterOutput:
        """Choose among `valid`, the decisions that the mask and the earlier filters have left."""


@dataclass
class Drop:
    """Samples whose flag is true leave the loss. Reports how many did as `num_<key>_filtered`.

    Attributes:
        key: The flag. A plain key is looked up under `"next"` first, where an environment's step writes it.
        required: If false, a batch without the flag drops nothing.
    """

    key: Key
    _: KW_ONLY
    required: bool = True

    def __post_init__(self) -> None:
        self.key = as_key("The flag", self.key)
        self.reports = (f"num_{path(self.key)[-1]}_filtered",)

    def reads(self, layout: Layout) -> list[Key]:
        return [("next", self.key), self.key] if isinstance(self.key, str) else [self.key]

    def __call__(self, view: BatchView, valid: Selection) -> FilterOutput:
        for key in self.reads(view.layout):
            if view.find(key) is not None:
                flag = view.flag(key)
                samples = valid if flag.shape == view.shape else valid.of_sequences()
                return FilterOutput(~flag, {self.reports[0]: Sum(flag, samples)})
        if self.required:
            raise missing(self.reads(view.layout), view.batch, "Store the flag, or pass required=False.")
        return FilterOutput(None, {self.reports[0]: Nothing()})


@dataclass
class LogProbError:
    """Drops the sequences on which the sampler and the trainer disagree.

    A sequence's error is its mean of exp(|generation_log_prob - old_log_prob|), which is 1 at best. The
    largest, mean and smallest error are reported before and after the drop, with `num_masked_seqs` and
    `masked_correct_pct`: the share, from 0 to 1, of the dropped sequences whose reward is 1.

    Attributes:
        threshold: The largest error that is kept. `None` only measures.
    """

    threshold: Scalar | None

    reports: ClassVar[tuple[str, ...]] = (
        *(
            f"{kind}_seq_mult_prob_error{when}"
            for when in ("", "_after_mask")
            for kind in ("max", "mean", "min")
        ),
        "num_masked_seqs",
        "masked_correct_pct",
    )

    def __post_init__(self) -> None:
        if self.threshold is not None:
            check_number("threshold, a multiplicative error,", self.threshold, low=1)

    def reads(self, layout: Layout) -> list[Key]:
        rewards = [] if self.threshold is None else [layout.reward]
        return [layout.generation_log_prob, *layout._old_keys(), *rewards]

    def __call__(self, view: BatchView, valid: Selection) -> FilterOutput:
        advice = "LogProbError compares joint log-probs: Rescore(actor, into=...) writes one."
        gap = view.log_prob(view.layout.generation_log_prob)
        for key in view.layout._old_keys():
            gap = gap - view.log_prob(key, advice)
        error = valid.sequence_mean(clamp_log_ratio(gap).abs().exp())
        too_far = outside(error, None, self.threshold)
        before = valid.of_sequences()
        kept, dropped = before.only(~too_far), before.only(too_far)
        correct = too_far if self.threshold is None else view._sample_reward(view.layout.reward, valid) == 1
        summaries = [kind(error, over) for over in (before, kept) for kind in (Max, Mean, Min)]
        metrics = [*summaries, Sum(too_far, before), Mean(correct, dropped)]
        return FilterOutput(~too_far, dict(zip(self.reports, metrics, strict=True)))
