"""The filter that compares the sampler's log-probs with the trainer's."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from objectives._utils.checks import Scalar, check_number
from objectives._utils.keys import Key
from objectives._utils.numerics import clamp_log_ratio
from objectives._utils.settings import Settings
from objectives.batch.layout import Layout
from objectives.batch.metrics import Max, Mean, Min, Sum
from objectives.batch.rewards import sample_reward
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.filters.protocol import FilterOutput


@dataclass
class LogProbError(Settings):
    """Drops the sequences on which the sampler and the trainer disagree.

    A sequence's error is its mean of exp(|generation_log_prob - old_log_prob|), which is 1 at best. The
    largest, mean and smallest error are reported before and after the drop, with `num_masked_seqs` and
    `masked_correct_pct`: the share, from 0 to 1, of the dropped sequences whose reward is 1.

    Attributes:
        threshold: The largest error that is kept. A NaN is dropped. With `None`, nothing is dropped.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1, 0], [1, 0, 0]], advantage=[1.0, -4.0], batch_size=[2])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(2, 3)
        >>> batch["generation_log_prob"] = torch.tensor([[-1.0, -1.1, 0.0], [-3.0, 0.0, 0.0]])
        >>> batch["next", "reward"] = torch.tensor([1.0, 0.0])
        >>> o.grpo(None, filters=[o.LogProbError(2.0)])(batch)["num_masked_seqs"]
        tensor(1.)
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
        return [layout.generation_log_prob, *layout.old_keys(), *rewards]

    def __call__(self, view: BatchView, valid: Selection) -> FilterOutput:
        advice = "LogProbError compares joint log-probs: Rescore(actor, into=...) writes one."
        gap = view.log_prob(view.layout.generation_log_prob)
        for key in view.layout.old_keys():
            gap = gap - view.log_prob(key, advice)
        error = valid.sequence_mean(clamp_log_ratio(gap).abs().exp())
        too_far = torch.zeros_like(error, dtype=torch.bool)
        if self.threshold is not None:
            too_far = ~(error <= self.threshold)  # which a NaN is too
        before = valid.of_sequences()
        kept, dropped = before.only(~too_far), before.only(too_far)
        correct = too_far if self.threshold is None else sample_reward(view, view.layout.reward, valid) == 1
        summaries = [kind(error, over) for over in (before, kept) for kind in (Max, Mean, Min)]
        metrics = [*summaries, Sum(too_far, before), Mean(correct, dropped)]
        return FilterOutput(~too_far, dict(zip(self.reports, metrics, strict=True)))
