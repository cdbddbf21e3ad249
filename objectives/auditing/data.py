"""Checks of what the batch holds. None of them runs a network."""

from collections.abc import Iterator

import torch
from torch import Tensor

from objectives._utils.keys import Key, join, path, show
from objectives.advantages.grouping import Groups, sample_rewards, unusable
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding, Note
from objectives.batch.packing import unpacked
from objectives.batch.rewards import lost_reward
from objectives.scoring.log_probs import HeadScorer
from objectives.scoring.modules import state_keys
from objectives.scoring.recurrent import KEEP_THE_STATE
from objectives.scoring.workspace import Workspace
from objectives.terms import KLTerm


def nothing_valid(probe: Probe) -> Iterator[Finding]:
    if not probe.mask.any():
        chosen = int(probe.view.decisions().dense(probe.mask.device).sum())
        yield Finding(
            "nothing_valid",
            f"No decision is trained on: of {probe.mask.numel()} positions, the masks leave {chosen} and the "
            "filters 0. A mask is true where a decision counts, a Drop flag where it does not: check that "
            "neither is inverted, and any threshold.",
        )


def masks(probe: Probe) -> Iterator[Finding]:
    layout = probe.layout
    for key in [*layout.masks_in(probe.batch), *layout.choices_in(probe.batch)[:1]]:
        mask = probe.stored(key)
        if mask is not None and (odd := mask[(mask != 0) & (mask != 1)]).numel():
            yield Finding(
                "mask_values",
                f"{show(key)} holds {odd[0].item():g}, and all but 0 counts as true. Store booleans. "
                "An Objective takes weights under its layout's weight.",
            )
    unread = "mask" not in (*layout.masks_in(probe.batch), *probe.scorer.in_keys)
    if layout.is_optional(layout.mask) and unread and isinstance(probe.batch.get("mask", None), Tensor):
        yield Note(
            "mask_values",
            'The batch has a "mask" that nothing reads. To use it, give the layout mask="mask" '
            "(loss_mask_key on a loss of objectives.compat).",
        )


def non_finite(probe: Probe) -> Iterator[Finding]:
    space, scorer = Workspace(probe.view, probe.valid), probe.scorer
    active = {}
    if isinstance(scorer, HeadScorer):
        for head, flag in scorer.head_masks.items():
            for key in (scorer.action_keys[head], scorer.head_keys[head]):
                active[key] = probe.valid.only(probe.view.flag(flag))
    keys = [*probe.loss.in_keys, *probe.layout.places(probe.layout.reward)]
    entries = {name: leaf for key in keys for name, leaf in space.leaves(key).items()}
    for key, entry in entries.items():
        if not isinstance(entry, Tensor) or not entry.is_floating_point():
            continue
        # In logits, -inf is the way to forbid an action.
        bad = ~(entry.isfinite() | (entry == -torch.inf) if "logits" in path(key)[-1] else entry.isfinite())
        if key == probe.layout.reward and _has_columns(probe, key, entry):  # GDPO does without some of them
            bad = unusable(entry.flatten(1)).reshape(entry.shape)
        bad = bad & space.mask_for(key, entry, active.get(key, probe.valid))
        if bad.any():
            yield Finding(
                "non_finite",
                f"{show(key)} has {int(bad.sum())} non-finite values at valid positions; the first is "
                f"{entry[bad][0].item()} at {bad.nonzero()[0].tolist()}. They come from whatever wrote that "
                "entry. Mend it there or, if these samples are padding, set their mask to false.",
            )


def _has_columns(probe: Probe, key: Key, reward: Tensor) -> bool:
    layout = probe.layout
    return reward.ndim > 1 and not (
        layout.per_agent or layout.is_per_decision(key, reward.shape, probe.view.shape)
    )


def episode_ends(probe: Probe) -> Iterator[Finding]:
    layout, view = probe.layout, probe.view
    if view.find(layout.done) is None:
        return
    if view.find(layout.terminated) is None:
        yield Finding(
            "done_without_terminated",
            f"The batch has {show(layout.done)} but no {show(layout.terminated)}, so a time limit cannot be "
            "told from an episode's true end, after which there is no value. "
            "Have the environment write both.",
        )
        return
    truncated: Key = join(path(layout.done)[:-1], "truncated")
    unexplained = view.flag(layout.done) & ~view.flag(layout.terminated)
    if view.find(truncated) is not None:
        unexplained = unexplained & ~view.flag(truncated)
    if (unexplained & probe.mask).any():
        yield Finding(
            "done_without_terminated",
            f"{show(layout.done)} is true with neither {show(layout.terminated)} nor {show(truncated)} at "
            f"{probe.where(unexplained)}, so the value is bootstrapped past those ends. The environment "
            "probably writes only done. Set terminated at true ends and truncated at time limits.",
        )


def groups(probe: Probe) -> Iterator[Finding]:
    layout, view = probe.layout, probe.view
    advantage = (
        None if probe.stored(layout.advantage) is None else probe.valid.blank(view.number(layout.advantage))
    )
    found = _groups(probe) if probe.loss.critic_network is None else None  # a critic is a baseline
    if found is not None:
        size, flat = found.local(found.size()), found.local(found.is_uniform())
        # An advantage shows that a sample has a signal, as from mates in another minibatch.
        silent = True if advantage is None else ~advantage.reshape(*size.shape, -1).any(-1)
        idle, flat = (size == 1) & silent, flat & silent
        if idle.sum() > (size == 0).sum():  # masked rows may have left their mates alone
            yield Finding(
                "group_of_one",
                f"{int(idle.sum())} of {size.numel()} samples are alone in their {show(layout.group_id)}, so "
                "their advantage is 0. Sample several answers to each prompt, and give them the same id.",
            )
            return
        if flat.any() and advantage is not None and advantage.any():
            share = f"{int(flat.sum())} of {flat.numel()} samples"
            yield Note("no_signal", f"{share} are in groups whose rewards are all equal, and teach nothing.")
    if advantage is not None and probe.mask.any() and not advantage.any():
        yield Finding(
            "no_signal",
            f"{show(layout.advantage)} is 0 at all {int(probe.mask.sum())} valid decisions, "
            "so the policy learns nothing from this batch. The rewards of each group are probably all equal: "
            "check the reward function, give partial credit, or sample more answers at a higher temperature.",
        )


def _groups(probe: Probe) -> Groups | None:
    keys = [probe.layout.reward]
    if probe.view.find(probe.layout.group_id) is None or probe.stored(keys[0]) is None:
        return None
    try:
        view = unpacked(probe.view, "Groups")
        return Groups(view, sample_rewards(view, keys), keys, None)
    except ValueError:  # packed rows, several rewards, or a non-finite one, which has a check of its own
        return None


def unread_reference(probe: Probe) -> Iterator[Finding]:
    key = probe.layout.ref_log_prob
    penalties = [term for term in probe.terms if isinstance(term, KLTerm)]
    if penalties and probe.stored(key) is not None and probe.view.find(key) not in probe.loss.in_keys:
        yield Finding(
            "unread_reference",
            f'The batch has {show(key)}, but "{penalties[0].name}" is the KL to the old policy, as in '
            'ppo(kl=). To hold the policy near the reference, set loss.terms["ref_kl"] = KLTerm(kl, '
            'name="ref_kl"). If the old policy is meant, leave that entry out of the batch.',
        )


def token_entries(probe: Probe) -> Iterator[Finding]:
    layout, view = probe.layout, probe.view
    for key in (layout.old_log_prob, layout.ref_log_prob, layout.generation_log_prob):
        positive = None if probe.stored(key) is None else (view.log_prob(key) > 0) & probe.mask
        if positive is not None and positive.sum() > probe.mask.sum() / 2:
            yield Finding(
                "positive_log_prob",
                f"{show(key)} is above 0 at {probe.where(positive)}, which no token's log-prob can be. "
                "It holds probabilities, logits or negative log-likelihoods: store the log-softmax at each "
                "token.",
            )
    real, chosen = (part.dense(probe.mask.device) for part in (view.real(), view.decisions()))
    padding = view.flag(layout.token_mask) & real & ~chosen
    if padding.any():
        yield Finding(
            "mask_values",
            f"{show(layout.token_mask)} is true at {int(padding.sum())} positions where "
            f"{show(layout.attention_mask)} is false, and those are not trained on. "
            "If the end token doubles as padding, build both masks from lengths, not from token ids.",
        )
    if probe.stored(layout.reward) is not None and (fault := lost_reward(view, layout.reward)):
        yield Finding(fault.check, str(fault))


def critic_state(probe: Probe) -> Iterator[Finding]:
    """A collector runs only the actor, so a critic's state is often missing. The ratio does not show that."""
    critics = [term.critic for term in probe.terms if hasattr(term, "critic")]
    actors_own = [] if probe.actor is None else state_keys(probe.actor)
    running = probe.mask if probe.stored("is_init") is None else probe.mask & ~probe.view.flag("is_init")
    for key in dict.fromkeys(key for critic in critics for key in state_keys(critic)):
        stored = probe.stored(key)
        if key in actors_own or not running.any() or (stored is not None and stored.any()):
            continue
        found = "the batch lacks" if stored is None else "the batch holds only zeros as"
        yield Finding(
            "recurrent",
            f"The critic is recurrent, but {found} its state {show(key)}, so it starts from zeros in the "
            f"middle of episodes. {KEEP_THE_STATE}",
        )
