"""Check that no setting of TRL's loss is silently lost when an objective replaces that loss."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

from objectives.compat._adapters import is_same, terms_of
from objectives.loss.objective import Objective
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm
from objectives.terms.correction import Correction
from objectives.terms.off_policy import OffPolicyMask

# These choose the formula of TRL's loss, so the objective replaces them.
_REPLACED = (
    *("loss_type", "epsilon", "epsilon_high", "delta", "importance_sampling_level", "use_bias_correction_kl"),
    *("sapo_temperature_pos", "sapo_temperature_neg"),
    *("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
)


def warn_of_replaced(settings: Any, defaults: Any) -> None:
    changed = [name for name in _REPLACED if getattr(settings, name) != getattr(defaults, name)]
    if changed:
        warnings.warn(f"The objective takes the place of {', '.join(changed)} in args.", stacklevel=3)


def check_settings(settings: Any, objective: Objective, *, has_sampler: bool, compare_values: bool) -> None:
    """Refuse a setting for which the objective has no matching part.

    `settings` is TRL's configuration, or its trainer, which has a copy of each setting. With
    `compare_values`, the part must also have the same numbers as the setting. `has_sampler` says whether the
    batch has a sampler's log-probs.
    """
    problems = [
        *_unsupported(settings),
        *_missing_terms(settings, objective, compare_values),
        *_missing_corrections(settings, objective, has_sampler, compare_values),
    ]
    if problems:
        raise ValueError(" ".join(problems))


def _unsupported(settings: Any) -> Iterator[str]:
    if settings.top_entropy_quantile < 1:
        yield "top_entropy_quantile is not supported, since it depends on the micro-batch. Leave it at 1."
    if settings.use_adaptive_entropy:
        yield "use_adaptive_entropy is not supported. Change an EntropyTerm's coef in a callback instead."


def _missing_terms(settings: Any, objective: Objective, compare_values: bool) -> Iterator[str]:
    terms, beta, bonus = objective.terms.values(), settings.beta, settings.entropy_coef
    penalties = [term.kl.coef for term in terms if isinstance(term, KLTerm) and term.against == "reference"]
    bonuses = [term.coef for term in terms if isinstance(term, EntropyTerm)]
    reads_reference = objective.layout.ref_log_prob in objective.in_keys
    if reads_reference and not beta:
        yield "The objective needs a reference model, and TRL has none at beta=0. Set beta to the KL's coef."
    if beta and (not reads_reference or (compare_values and penalties and not _among(beta, penalties))):
        yield f"beta={beta} would be lost. Give the objective kl=KL({beta}), or change beta."
    if bonus and (not bonuses or (compare_values and not _among(bonus, bonuses))):
        yield f"entropy_coef={bonus} would be lost. Give the objective EntropyTerm({bonus}), or set it to 0."


def _missing_corrections(
    settings: Any, objective: Objective, has_sampler: bool, compare_values: bool
) -> Iterator[str]:
    def matches(part: Any, wanted: Any) -> bool:
        if type(part) is not type(wanted):
            return False
        if isinstance(part, OffPolicyMask) and not has_sampler:  # the old policy is then the sampler
            part = dataclasses.replace(part, against=wanted.against)
        return part == wanted if compare_values else getattr(part, "against", None) != "old"

    policies = [term.corrections for term in terms_of(objective, PolicyTerm)]
    for name, off, wanted in _corrections(settings):
        if not policies or not all(any(matches(part, wanted) for part in parts) for parts in policies):
            yield f"{name} would be lost. Give the objective correction={wanted}, or set {name}={off}."


def _corrections(settings: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each setting that is on, the value that turns it off, and the equivalent correction."""
    if settings.use_vllm and settings.vllm_importance_sampling_correction:
        level, mode = settings.vllm_importance_sampling_mode.split("_")
        same = Correction(
            level="action" if level == "token" else level,
            mode=mode,
            min_weight=settings.vllm_importance_sampling_clip_min,
            max_weight=settings.vllm_importance_sampling_clip_max,
        )
        yield "vllm_importance_sampling_correction", False, same
    if (threshold := settings.off_policy_mask_threshold) is not None:
        yield "off_policy_mask_threshold", None, OffPolicyMask(threshold, against="generation")


def _among(number: float, coefs: list[Any]) -> bool:
    return any(is_same(number, coef) for coef in coefs)
