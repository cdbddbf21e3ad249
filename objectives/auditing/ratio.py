"""Before any update the ratio must be 1. When it is not, find the cause."""

from collections.abc import Iterator
from typing import Any, cast

from objectives.auditing import causes, token_causes
from objectives.auditing.gap import Gap
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding, Note

# Experiments that can close the gap exactly come before those that only recognise its pattern.
_OF_STEPS = (
    causes.random_layers,
    causes.shuffled_steps,
    causes.saturated_tanh,
    causes.action_mask,
    causes.temperature,
    causes.half_precision,
    causes.truncation,
    causes.sampled_in_training_mode,
)
_SUSPECTS = {
    "token": (
        causes.random_layers,
        causes.shuffled_steps,
        token_causes.shifted_tokens,
        token_causes.padding_positions,
        token_causes.temperature,
        causes.half_precision,
        token_causes.truncation,
        causes.sampled_in_training_mode,
        token_causes.other_engine,
    )
}


def first_ratio(probe: Probe) -> Iterator[Finding]:
    found = list(_differences(probe))
    yield from found
    key = probe.layout.generation_log_prob
    if probe.stored(key) is not None and all(each.check == "other_engine" for each in found):
        gap = Gap(probe, key, probe.view.log_prob(key), None)
        yield from filter(None, [token_causes.drawn_colder(gap)])


def _differences(probe: Probe) -> Iterator[Finding]:
    old = _old_gaps(probe)
    gaps = [gap for gap in old if gap.off.any()]
    if gaps:
        yield from _explain(gaps, every_head=len(gaps) == len(old))
        return
    # Rescored old log-probs agree by construction, so a sampler's fault shows only in its own.
    key = probe.layout.generation_log_prob
    if probe.stored(key) is None:
        return
    gap = Gap(probe, key, probe.valid.blank(probe.view.log_prob(key)), None)
    expected = ("half_precision", "stale_weights", "ratio") if probe.is_guarded() else ("half_precision",)
    for finding in _explain([gap], every_head=True) if gap.off.any() else ():
        yield Note(finding.check, finding.message) if finding.check in expected else finding


def _old_gaps(probe: Probe) -> list[Gap]:
    scorer, scores = probe.scorer, cast(Any, probe.scores)
    if any(getattr(term, "on_policy", False) for term in probe.terms) or all(
        probe.stored(key) is None for key in scorer.old_keys
    ):
        return []
    keys = [getattr(scorer, "head_keys", {}).get(head.key) for head in scores.heads]
    if not keys or keys != [key for key in keys if key in scorer.old_keys]:
        return [Gap(probe, scorer.old_keys[0], scores.old_log_prob(), None)]
    pairs = enumerate(zip(keys, scores.heads, strict=True))
    return [Gap(probe, key, scores.old_log_prob_of(head), index) for index, (key, head) in pairs]


def _explain(gaps: list[Gap], every_head: bool) -> Iterator[Finding]:
    for gap in gaps:
        suspects = _SUSPECTS.get(gap.probe.layout.decision, _OF_STEPS)
        cause = next(filter(None, (suspect(gap) for suspect in suspects)), None)
        cause = cause or (causes.stale_weights(gap) if every_head else None) or causes.unknown(gap)
        yield type(cause)(cause.check, f"{gap} {cause.message}")
