"""The experiment of law 14."""

import torch
from torch import Generator

from objectives.batch.packing import is_packed, pack
from objectives.scoring.modules import keys_in
from objectives.testing import edits
from objectives.testing.subject import NotApplicable, Subject


def packing_is_free(subject: Subject, generator: Generator) -> None:
    loss, positions = subject.loss, getattr(subject.layout, "position_ids", None)
    if positions is None or not subject.ours:
        raise NotApplicable("the loss takes no packed rows")
    if is_packed(subject.view(subject.batch)):
        raise NotApplicable("the batch is packed already: give the padded one")
    blind = [network for network in subject.networks if positions not in keys_in(network)]
    if not blind:
        return _compare(subject, generator)
    actor = loss.actor_network
    if blind != [actor] or any(getattr(term, "critic", None) is actor for term in loss.terms.values()):
        raise NotApplicable("a critic does not read position_ids")
    # An actor that does not read position_ids makes no claim. The rest of the loss is tried on its outputs.
    with torch.no_grad():
        scored = actor(subject.batch.copy())
    loss.actor_network = None
    try:
        return _compare(Subject(loss, scored, None, None), generator)
    finally:
        loss.actor_network = actor


def _compare(subject: Subject, generator: Generator) -> None:
    layout, width = subject.loss.layout, subject.view(subject.batch).shape[1]
    masked = edits.partly_masked(subject, generator)
    for batch, room in ((subject.batch, 3 * width), (masked, 2 * width)):
        try:
            packed = pack(batch, max_tokens=room, layout=layout)
        except ValueError as error:
            raise NotApplicable(str(error)) from error
        what = f"packing into rows of {room} tokens"
        subject.expect_same(subject.run(packed, what), subject.run(batch, what), what)
