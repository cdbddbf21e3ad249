"""Checks of what the batch holds. None runs a network."""

from collections.abc import Iterator

import torch
from torch import Tensor

from objectives._keys import Key, join, path, show, under_next
from objectives.advantages.grouping import Groups, sample_rewards
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding, Note
from objectives.layout import Steps, Tokens
from objectives.scoring.scorers import DistributionScorer
from objectives.scoring.workspace import Workspace


def nothing_valid(probe: Probe) -> Iterator[Finding]:
    if not probe.mask.any():
        chosen = int(probe.view.decisions().dense(probe.mask.device).sum())
        yield Finding(
            "nothing_valid",
            f"No decision is trained on: of {probe.mask.numel()} positions, the masks leave {chosen} and the "
            "filters 0. A mask is true where a decision counts, a Drop flag where it does not: check that "
            "neither is inverted, and any threshold.",
        )


def fractional_masks(probe: Probe) -> Iterator[Finding]:
    layout = probe.layout
    for key in [*layout._mask_keys(), *([layout.token_mask] if isinstance(layout, Tokens) else [])]:
        mask = probe.stored(key)
        if mask is not None and (odd := mask[(mask != 0) & (mask != 1)]).numel():
            yield Finding(
                "mask_values",
                f"{show(key)} holds {odd[0].item():g}, and all but 0 counts as true. If these are weights, "
                "name them as the layout's weight; otherwise store booleans.",
            )


def non_finite(probe: Probe) -> Iterator[Finding]:
    space, scorer = Workspace(probe.view, probe.valid), probe.loss._scorer
    active = {}
    if isinstance(scorer, DistributionScorer):
        for head, flag in scorer.head_masks.items():
            for key in (scorer.action_keys[head], scorer.head_keys[head]):
                active[key] = probe.valid.only(probe.view.flag(flag))
    keys = [*probe.loss.in_keys, *probe.layout._places(probe.layout.reward)]
    entries = {name: leaf for key in keys for name, leaf in space.leaves(key).items()}
    for key, entry in entries.items():
        if not isinstance(entry, Tensor) or not entry.is_floating_point():
            continue
        # In logits, -inf is the way to forbid an action.
        bad = ~(entry.isfinite() | (entry == -torch.inf) if "logits" in path(key)[-1] else entry.isfinite())
        bad = bad & space.mask_for(key, entry, active.get(key, probe.valid))
        if bad.any():
            yield Finding(
                "non_finite",
                f"{show(key)} has {int(bad.sum())} non-finite values at valid positions; the first is "
                f"{entry[bad][0].item()} at {bad.nonzero()[0].tolist()}. They come from whatever wrote that "
                "entry. Mend it there or, if these samples are padding, set their mask to false.",
            )


def episode_ends(probe: Probe) -> Iterator[Finding]:
    layout, view = probe.layout, probe.view
    if not isinstance(layout, Steps) or view.find(layout.done) is None:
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
    found = _groups(probe)
    if found is not None:
        size, flat = found.local(found.size()), found.local(found.sum(found.above_lowest()) == 0)
        # A minibatch cuts groups up, but then its advantages show that they had company.
        idle = size == 1 if advantage is None else (size == 1) & ~advantage.reshape(*size.shape, -1).any(-1)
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
            "so the policy learns "
            "nothing from this batch. The rewards of each group are probably all equal: check the reward "
            "function, give partial credit, or sample more answers at a higher temperature.",
        )


def _groups(probe: Probe) -> Groups | None:
    keys = [probe.layout.reward]
    if probe.view.find(probe.layout.group_id) is None or probe.stored(keys[0]) is None:
        return None
    try:
        return Groups(probe.view, sample_rewards(probe.view, keys), keys, None)
    except ValueError:  # several rewards, or a non-finite one, which has a check of its own
        return None


def time_order(probe: Probe) -> Iterator[Finding]:
    """A shuffled batch is sound, unless its advantages were computed after the shuffle."""
    layout, view = probe.layout, probe.view
    if not isinstance(layout, Steps) or layout.traj_ids is None or probe.stored(layout.traj_ids) is None:
        return
    ids = view.read(layout.traj_ids)
    jumps = ids != ids.roll(-1, probe.batch.ndim - 1)
    if jumps.sum() < 2 * len(ids.unique()) or jumps.float().mean() < 0.4:
        return
    keys = [layout.value_target, layout.reward, under_next(layout.state_value), layout.terminated]
    if probe.stored(layout.advantage) is not None:
        if any(probe.stored(key) is None for key in keys):
            return
        # GAE stops at each jump, which leaves target = reward + γ·next value there, for one γ.
        at = jumps & probe.mask & ~view.flag(layout.terminated)
        target, reward, value = (view.number(key).expand(view.shape)[at] for key in keys[:3])
        gamma = ((target - reward) * value).sum() / (value * value).sum()
        if len(target) < 8 or not torch.allclose(target, reward + gamma * value, rtol=1e-4, atol=1e-5):
            return
    yield Finding(
        "time_order",
        f"{show(layout.traj_ids)} changes after {jumps.float().mean():.0%} of the steps, "
        "so they are out of time "
        "order, and an advantage computed on them is only a one-step error. Run GAE on the rollout, "
        "before it goes into the buffer.",
    )
