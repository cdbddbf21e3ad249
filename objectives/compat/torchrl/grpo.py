"""TorchRL's losses for language models by their own names. Each converts a batch for an `Objective`."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.modules.llm import LLMWrapperBase
from torchrl.objectives.llm import grpo as rl

from objectives._utils.checks import check_choice, check_type
from objectives._utils.keys import path, show
from objectives._utils.numerics import align, widen
from objectives.batch.histories import check_end_log_probs
from objectives.batch.layout import Tokens
from objectives.batch.metrics import Mean
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.compat.torchrl.base import check_options, check_setting
from objectives.compat.torchrl.masks import Masks
from objectives.compat.torchrl.rows import Rows
from objectives.filters import FilterOutput
from objectives.functional.kl import KL
from objectives.functional.surrogates import CISPO, Clip
from objectives.loss.objective import Objective
from objectives.loss.reduction import Totals
from objectives.scoring.decisions import Decisions
from objectives.scoring.heads import CategoricalHead
from objectives.scoring.modules import random_layer_fault
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, Term, TermOutput

_REDUCTIONS = {"token_mean": "mean", "prompt_mean": "sequence_mean", "none": "mean"}
_NOT_CALLED = (
    "_aggregate_loss_value",
    "_compute_policy_objective",
    "_get_entropy",
    "_kl_to_ref",
    "_log_weight",
)
_NO_OLD = (
    "Couldn't find the log-probs of the policy that acted. TransformersWrapper generates no usable ones, so "
    "score each rollout once before training on it, with a wrapper that has generate=False."
)
_NO_REFERENCE = "Couldn't find the ref log-probs. Add RetrieveKL, or call set_keys(ref_log_probs=...)."


class GRPOLoss(rl.GRPOLoss):
    """Replaces `torchrl.objectives.llm.GRPOLoss`, which is PPO's clipped surrogate on the chosen tokens.

    A call reads `("tokens", "full")`, `("log_probs", "full")` and `advantage`, padded or not, and returns
    TorchRL's output class. Unlike in TorchRL, the KLs and the metrics are means over the chosen tokens only.

    Examples:
        >>> from objectives.compat import GRPOLoss
        >>> list(GRPOLoss(None, kl_to_ref_coeff=0.1, entropy_bonus=False).as_objective().terms)
        ['objective', 'kl_to_ref']
    """

    _surrogate: Any = Clip

    def __init__(self, actor_network: Any = None, **options: Any) -> None:
        check_options(self, options)
        for name in filter(options.get, ("gamma", "clip_value")):
            raise TypeError(
                f"{type(self).__name__} has no critic, so nothing would read {name}. Leave it out."
            )
        super().__init__(actor_network, **options)
        GRPOLoss.as_objective(self)  # checks the settings

    def forward(self, tensordict: TensorDictBase) -> Any:
        return self._output(self.as_tokens(tensordict))

    def as_objective(self, batch: TensorDictBase | None = None) -> Objective:
        """Build the `Objective` that computes this loss from the result of `as_tokens`."""
        check_choice("aggregation", self.aggregation, _REDUCTIONS)
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        check_choice("masking_strategy", self.masking_strategy, ("sft", "rlhf", "generic"))
        terms: list[Term] = [PolicyTerm(self._surrogate((self.clip_epsilon_low, self.clip_epsilon_high)))]
        if self.entropy_bonus:
            terms.append(EntropyTerm(self.entropy_coeff))
        if self.kl_to_ref_coeff:
            terms.append(KLTerm(KL(self.kl_to_ref_coeff, output_clamp=None), name="kl_to_ref"))
        if self.kl_to_inference_coeff is not None:
            kl = KL(self.kl_to_inference_coeff, output_clamp=None)
            terms.append(_KLToSampler(kl, against="old", name="kl_to_inference"))
        filters = [self._near_the_sampler] if (self.kl_mask_threshold or 0) > 0 else []
        reduction = _REDUCTIONS[self.aggregation]
        return Objective(None, terms=terms, layout=Tokens(), filters=filters, reduction=reduction)

    def as_tokens(self, batch: TensorDictBase) -> TensorDictBase:
        """Run the wrapper, and return its log-probs and the stored entries as a `Tokens` batch."""
        rows = self._checked_rows(batch)
        log_prob, dist, _ = self._get_cur_log_prob(rows.batch)  # torch.compile traces only this
        return self._converted(rows, log_prob, dist)

    def __setattr__(self, name: str, value: Any) -> None:
        if "kl_to_inference_coeff" in vars(self):  # the constructor sets that last
            check_setting(self, name)
        super().__setattr__(name, value)

    @torch.compiler.disable
    def _checked_rows(self, batch: TensorDictBase) -> Rows:
        check_type("The batch", batch, TensorDictBase, "a TensorDict")
        keys, actor = self.tensor_keys, self.actor_network
        rows = Rows(batch.copy() if batch.ndim == 1 else batch.reshape(-1).copy(), keys.action, actor)
        for key in (keys.action, keys.advantage):
            if not rows.get(key):  # TorchRL raises a ValueError too
                raise ValueError(f"{show(key)} is not in the batch. Store it, or name its key with set_keys.")
        if (fault := random_layer_fault(actor, [actor])) is not None:
            raise fault
        rows.check_fit()
        return rows

    @torch.compiler.disable
    def _converted(self, rows: Rows, log_prob: Tensor, dist: Any) -> TensorDictBase:
        keys, tokens, chosen = self.tensor_keys, rows.dense(rows.tokens), dist.mask.bool()
        marked = chosen
        if isinstance(self.actor_network, LLMWrapperBase):
            chosen = self._chosen(rows, marked)
        if chosen_anew := chosen is not marked:
            log_prob = LLMMaskedCategorical(dist.logits, chosen).log_prob(tokens)
        old = rows.dense(keys.sample_log_prob, _NO_OLD)
        chosen = chosen & old.isfinite()  # vLLM has no log-probs for the prompt
        if (kept := Masks(rows.batch, self._loss_mask_keys()).combined(chosen)) is not None:
            chosen = chosen & align(kept, chosen)
        entries = {"tokens": tokens, "token_mask": chosen, "log_prob": log_prob, "old_log_prob": old}
        entries["advantage"] = rows.dense(keys.advantage)
        if self.entropy_bonus:
            head = CategoricalHead(widen(dist.logits)) if type(dist) is LLMMaskedCategorical else dist
            entries["entropy"] = head.entropy()
        if self.kl_to_ref_coeff:
            key, parent = keys.ref_log_probs, path(keys.ref_log_probs)[:-1]
            is_bare = parent and rows.get(parent)  # as KLRewardTransform writes them
            entries["ref_log_prob"] = rows.dense(parent if is_bare else key, _NO_REFERENCE)
        if chosen_anew and self.actor_network.input_mode == "history":
            stored = {"old_log_prob": keys.sample_log_prob, "ref_log_prob": keys.ref_log_probs}
            for name in stored.keys() & entries.keys():
                check_end_log_probs(stored[name], entries[name], chosen, marked)
        return TensorDict(entries, rows.batch.shape)

    def _chosen(self, rows: Rows, marked: Tensor) -> Tensor:
        """Correct a wrapper's mask. The wrapper has already made the device wait."""
        actor, strategy = self.actor_network, self.masking_strategy
        if strategy == "generic":
            return marked & (marked.cumsum(-1) > 1)  # nothing predicts a row's first token
        if actor.input_mode == "history" and (strategy == "rlhf" or not rows.get(("tokens", "prompt"))):
            marked = rows.turns(marked, actor.tokenizer, all_turns=strategy == "rlhf")
        elif strategy == "sft" and (responses := rows.misplaced_responses()) is not None:
            marked = responses
        if not marked.any():
            raise ValueError(
                f'Under masking_strategy="{strategy}" the wrapper marks no token, so the loss would be 0. '
                'Give it a chat template with generation markers, or use "sft" on the rollout\'s own tokens, '
                'with input_mode="tokens".'
            )
        return marked

    @torch.compiler.disable
    def _output(self, batch: TensorDictBase) -> Any:
        for name in _NOT_CALLED:
            if not getattr(type(self), name).__module__.startswith("torchrl."):
                raise TypeError(
                    f"{type(self).__name__} overrides {name}, which this loss never calls. Override "
                    "as_objective instead, and change the terms of the Objective that it returns."
                )
        objective, one = self.as_objective(batch), batch["log_prob"].new_ones(())
        out = objective(batch, Totals(one, one) if self.reduction == "sum" else None)
        if "none" in (self.reduction, self.aggregation):
            step = objective.decisions(batch)
            for name in {"objective", "entropy"} & {*objective.terms}:  # TorchRL reduces its KLs even so
                each = objective.terms[name](step)
                out[f"loss_{name}"] = step.valid.blank(each.coef * each.loss).unsqueeze(-1)
        known = {*rl.LLMLossOutput.__annotations__, *self.output_type.__annotations__}
        for name in {f"loss_{term.name}" for term in objective.terms.values()} - known:
            raise TypeError(f'{self.output_type.__name__} has no field "{name}". Give output_type one.')
        return self.output_type.from_tensordict(out.select(*sorted(known), strict=False))

    def _near_the_sampler(self, view: BatchView, valid: Selection) -> FilterOutput:
        gap = view.log_prob("log_prob") - view.log_prob("old_log_prob")
        return FilterOutput(torch.logical_not(0.5 * gap**2 > self.kl_mask_threshold))  # a NaN stays in sight


class DAPO(GRPOLoss, rl.DAPO):
    """Replaces `torchrl.objectives.llm.DAPO`, which is `GRPOLoss` with another output class.

    Examples:
        >>> from objectives.compat import DAPO
        >>> loss = DAPO(None, clip_epsilon=(0.2, 0.28))  # the paper's range is not the default
    """


class CISPOLoss(GRPOLoss, rl.CISPOLoss):
    """Replaces `torchrl.objectives.llm.CISPOLoss`. As in the paper, a clipped token keeps its gradient.

    Examples:
        >>> from objectives.compat import CISPOLoss
        >>> type(CISPOLoss(None).as_objective().terms["objective"].surrogate).__name__
        'CISPO'
    """

    _surrogate = CISPO


class _KLToSampler(KLTerm):
    """TorchRL puts the live policy first, where `against="old"` puts the old one."""

    def forward(self, step: Decisions) -> TermOutput:
        divergence = self.kl(step.log_prob, step.old_log_prob)
        return TermOutput(divergence, {self.name: Mean(divergence)}, self.kl.coef)
