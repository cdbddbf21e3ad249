"""The experiments of law 15: the same experience, stored in other ways."""

from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

import torch
from tensordict import TensorDictBase, pad
from torch import Generator, Tensor
from torchrl.modules import set_recurrent_mode

from objectives._utils.keys import Key, show
from objectives._utils.numerics import align
from objectives._utils.preserve import preserved
from objectives.advantages import GDPO
from objectives.batch.episodes import find_episodes, state_pairs
from objectives.batch.layout import Layout, Tokens
from objectives.batch.rewards import rewarded
from objectives.batch.turns import Turns
from objectives.batch.view import BatchView, device_of
from objectives.scoring.modules import state_keys
from objectives.testing import edits
from objectives.testing.subject import Broken, NotApplicable, Subject, brief

_PLACE = "_place"  # each sample's place in the original batch, counted from 1
_MASK = ("collector", "mask")
Storage = tuple[str, TensorDictBase, bool]
"""How the batch was stored, the batch, and whether its order is lost, so that it may be refused."""


def episodes_are_the_same(subject: Subject, generator: Generator) -> None:
    actor = subject.loss.actor_network
    states = [] if actor is None or not subject.ours else state_keys(actor)
    remembers = bool(states) and _is_rollout(subject.view(subject.batch))
    if subject.advantage is None and not remembers:
        raise NotApplicable("there is no advantage module")
    if subject.advantage is not None:
        same_advantages(subject.advantage, subject.batch, subject.layout, generator)
    if remembers:
        _same_first_ratio(subject, generator)


def same_advantages(module: Any, batch: TensorDictBase, layout: Layout, generator: Generator) -> None:
    """What `module` writes for a sample must not depend on how the batch is stored."""

    def written(stored: TensorDictBase) -> TensorDictBase:
        with preserved(module):
            return module.eval()(stored.clone())

    batch = _numbered(batch)
    wanted, view = written(batch), BatchView(batch, layout)
    keys = [key for key in (layout.advantage, layout.value_target) if layout.find(wanted, key)]
    if not keys:
        raise NotApplicable("the module writes no advantage")
    storages = _storages(view, generator) if _is_rollout(view) else _row_storages(view, module, generator)
    for what, stored, may_refuse in storages:
        try:
            found = written(stored)
        except Exception as error:
            if may_refuse and isinstance(error, ValueError):
                continue
            raise Broken(f"{what} raises {brief(error)}") from error
        for key in keys:
            _compare(found, wanted, layout, methodcaller("number", key), f"{what} changes {show(key)}")


def _same_first_ratio(subject: Subject, generator: Generator) -> None:
    """With the weights that acted, each step's log-prob is the one that it gets from its stored state."""
    batch = _numbered(subject.batch)

    def log_prob(view: BatchView) -> Tensor:
        with preserved(subject.loss), torch.no_grad(), set_recurrent_mode(True):
            return subject.loss.decisions(view.batch).log_prob

    with torch.no_grad(), set_recurrent_mode(True):
        step = subject.loss.decisions(batch)
        if not (step.has_ratio and step.log_ratio.abs().max() < 1e-3):
            return  # the weights have moved, so the stored states are no longer theirs
    for what, stored, may_refuse in _storages(subject.view(batch), generator):
        try:
            _compare(stored, batch, subject.layout, log_prob, f"{what} changes the first ratio")
        except ValueError as error:
            if not may_refuse:
                raise Broken(f"{what} raises {brief(error)}") from error


def _storages(view: BatchView, generator: Generator) -> Iterator[Storage]:
    batch = view.batch
    episodes = find_episodes(view)
    ends = episodes.stops.reshape(*batch.shape, -1).all(-1).movedim(episodes.time, -1).reshape(-1)
    order = [dim for dim in range(batch.ndim) if dim != episodes.time]
    by_row = _unnamed(batch.permute(*order, episodes.time).reshape(-1, batch.shape[episodes.time]))
    flat = _unnamed(by_row.reshape(-1))
    ids = (ends.cumsum(0) - ends.long()).to(device_of(batch))
    labelled = flat.copy().set(getattr(view.layout, "traj_ids", None) or ("collector", "traj_ids"), ids)
    pieces = labelled.split(ids.unique_consecutive(return_counts=True)[1].tolist())
    yield "flattening the batch, with trajectory ids,", labelled, False
    yield "joining the trajectories in another order", _unnamed(torch.cat(pieces[::-1])), False
    if view.layout.mask is not None:
        yield "splitting the batch into padded trajectories", _padded(pieces), False
    if state_pairs(view) and _states_show_the_order(view):
        yield "flattening the batch, without ids,", flat.exclude(("collector", "traj_ids"), "traj_ids"), True
        yield "putting time first", _unnamed(by_row.transpose(0, 1)), True
        yield "shuffling the steps", flat[torch.randperm(len(flat), generator=generator)], True


def _row_storages(view: BatchView, module: Any, generator: Generator) -> Iterator[Storage]:
    layout, batch, episode = view.layout, view.batch, Turns(view, None).episode
    if len(episode.unique()) == len(episode):  # the turns of an episode must stay in order
        yield "shuffling the rows", batch[torch.randperm(len(batch), generator=generator)], False
    if not isinstance(layout, Tokens):
        return
    others = [key for part in module.modules() if isinstance(part, GDPO) for key in part.keys or ()]
    rewards = {layout.reward, *others} & set(batch.keys(True, True))
    padded = edits.with_columns(layout, batch, view.shape[1])
    for key in rewards:
        if batch[key].shape[:2] == view.shape:
            padded[key][:, view.shape[1] :] = 0  # a reward there may be refused as misplaced
    yield "padding with more tokens", padded, False
    if layout.episode_id is not None and not layout.episodes_in(batch):
        yield "holding each episode as a row for each turn", _in_turns(view, layout, rewards), False


def _in_turns(view: BatchView, layout: Tokens, rewards: set[Key]) -> TensorDictBase:
    """Each answer as two rows: its first token, and then the rest."""
    chosen = view.decisions().dense(device_of(view.batch))
    early = (chosen.cumsum(1) < 2) & (chosen.sum(1, keepdim=True) > 1)
    turns, counts = [], rewarded(view, chosen.device)
    for part, is_last in ((early, False), (~early, True)):
        turn = view.batch.exclude(("next", "done")).copy().set(layout.episode_id, view.batch[_PLACE])
        for key in rewards:
            turn[key] = turn[key] * (
                align(part & counts, turn[key]) if turn[key].shape[:2] == view.shape else is_last
            )
        turns.append(turn.set(layout.token_mask, chosen & part))
    return torch.cat(turns)


def _is_rollout(view: BatchView) -> bool:
    flags = [getattr(view.layout, name, None) for name in ("done", "terminated")]
    return all(key is not None and view.find(key) is not None for key in flags)


def _states_show_the_order(view: BatchView) -> bool:
    """In a batch of made-up numbers, no step's next state is any step's state."""
    key = state_pairs(view)[0]
    return bool(torch.isin(view.batch["next", key].double(), view.batch[key].double()).any())


def _padded(pieces: Any) -> TensorDictBase:
    width = max(map(len, pieces)) + 1
    masked = [piece.copy().set(_MASK, piece.get(_MASK, piece[_PLACE] > 0)) for piece in pieces]
    return _unnamed(torch.stack([pad(piece, [0, width - len(piece)]) for piece in masked]))


def _compare(
    found: TensorDictBase,
    wanted: TensorDictBase,
    layout: Layout,
    read: Callable[[BatchView], Tensor],
    what: str,
) -> None:
    def by_sample(batch: TensorDictBase) -> Tensor:
        view = BatchView(batch, layout)
        values = view.decisions().blank(read(view)).reshape(batch.numel(), -1)
        places = batch[_PLACE].reshape(-1)  # padding has the place 0, and turns share theirs
        return values.new_zeros(wanted.numel() + 1, values.shape[1]).index_add_(0, places, values)[1:]

    before, after = by_sample(wanted), by_sample(found)
    after = after[:, : before.shape[1]]
    tolerance = 1e-10 if before.dtype is torch.float64 else 1e-4
    if not torch.allclose(after, before, rtol=0, atol=tolerance * (1 + before.abs().max().item())):
        raise Broken(f"{what} by up to {(after - before).abs().max().item():.3g}")


def _numbered(batch: TensorDictBase) -> TensorDictBase:
    places = torch.arange(1, batch.numel() + 1, device=device_of(batch)).view(batch.shape)
    return batch.detach().copy().set(_PLACE, places)


def _unnamed(batch: TensorDictBase) -> TensorDictBase:
    batch = batch.copy()
    batch.names = None
    return batch
