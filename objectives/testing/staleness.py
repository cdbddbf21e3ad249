"""The experiments of law 13: stored copies, replaced modules and changed settings."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor, nn

from objectives._utils.internals import children
from objectives._utils.keys import join, leaf_keys, overlap, show
from objectives.scoring.modules import keys_out, unchain
from objectives.testing.subject import Broken, Subject

_MOST_WEIGHTS = 10**7  # a larger module is not copied


def nothing_is_stale(subject: Subject, generator: Generator) -> None:
    _stored_copies(subject)
    _replaced_module(subject)
    if subject.ours:
        _replaced_terms(subject)
        for part in subject.parts():
            _changed_settings(subject, part)


def _stored_copies(subject: Subject) -> None:
    """The loss must not read a stored copy of what the actor writes, except to rebuild the old policy."""
    batch, layout, scorer = subject.batch, subject.layout, subject.scorer
    written = [key for stage in scorer.stages if isinstance(stage, nn.Module) for key in keys_out(stage)]
    critics = [key for network in subject.networks[1:] for key in keys_out(network)[-1:]]
    kept = [
        *scorer.in_keys,
        *scorer.old_keys,
        *scorer.parameter_keys,
        *layout.places(layout.state_value),
        *critics,
        *(join("next", key) for key in scorer.in_keys),  # a recurrent state shows the order of the steps
    ]
    wanted = subject.run(batch, "the batch")
    for key in leaf_keys(batch):
        stale = any(overlap(key, name) for name in written) and not any(overlap(key, name) for name in kept)
        if stale and isinstance(batch[key], Tensor) and batch[key].is_floating_point():
            what = f"changing the stored copy of {show(key)}, which the actor writes,"
            subject.expect_same(subject.run(batch.copy().set(key, 0.5 - batch[key]), what), wanted, what)


def _replaced_module(subject: Subject) -> None:
    """Putting in a copy with other weights must do what changing the weights in place does."""
    old = next((stage for stage in subject.scorer.stages if isinstance(stage, nn.Module)), None)
    homes = [part for network in (subject.loss, *subject.networks) for part in network.modules()]
    slots = [(home, name) for home in homes for name, child in children(home).items() if child is old]
    if old is None or not slots or _shares_weights(subject, old):
        return
    if sum(weight.numel() for weight in old.parameters()) > _MOST_WEIGHTS:
        return
    new, what = copy.deepcopy(old), "replacing the actor's first module, instead of changing its weights,"
    for weight in new.parameters():
        weight.data.mul_(0.9)
    with contextlib.ExitStack() as stack:
        for weight, other in zip(old.parameters(), new.parameters(), strict=True):
            stack.enter_context(_set(weight, "data", other.data))
        wanted = subject.run(subject.batch, what)
    with contextlib.ExitStack() as stack:
        for home, name in slots:
            stack.enter_context(_set(home, name, new))
        found = subject.run(subject.batch, what)
    found.gradients = wanted.gradients = []  # the copy's weights are other tensors
    subject.expect_same(found, wanted, what)


def _shares_weights(subject: Subject, module: nn.Module) -> bool:
    """Whether another of the actor's or the critics' modules has weights of this one."""
    mine = {id(weight) for weight in module.parameters()}
    others = {stage for network in subject.networks for stage in unchain(network)} - {module}
    return any(id(weight) in mine for other in others for weight in other.parameters())


def _replaced_terms(subject: Subject) -> None:
    terms, wanted = subject.loss.terms, subject.run(subject.batch, "the batch")
    for key, term in terms.items():
        terms[key] = spy = _Spy(term)
        try:
            subject.expect_same(subject.run(subject.batch, "replacing a term"), wanted, "replacing a term")
        finally:
            terms[key] = term
        if not spy.ran:
            raise Broken(f'a term that is put in the place of "{key}" is not called')


class _Spy:
    def __init__(self, term: Any) -> None:
        self.term, self.ran = term, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.term, name)

    def __call__(self, step: Any) -> Any:
        self.ran = True
        return self.term(step)


def _changed_settings(subject: Subject, part: Any) -> None:
    """A part whose setting is assigned must equal one that was built with it."""
    names = [] if inspect.isroutine(part) else list(inspect.signature(type(part)).parameters)
    if not all(hasattr(part, name) for name in names):
        return  # it cannot be built again from its attributes
    settings = {name: getattr(part, name) for name in names}
    for name in (name for name, value in settings.items() if isinstance(value, float)):
        value = 0.9 * settings[name]
        what = f"assigning {type(part).__name__}.{name}, instead of building with it,"
        try:
            with torch.random.fork_rng(devices=[]):
                fresh = type(part)(**settings | {name: value})
            if isinstance(part, nn.Module):
                _take_state(fresh, part)
            with _set(part, name, value):
                found = subject.run(subject.batch, what)
        except (AttributeError, TypeError, ValueError):  # a refusal keeps the law
            continue
        with _set(part, "__dict__", vars(fresh)):
            subject.expect_same(found, subject.run(subject.batch, what), what)


def _take_state(fresh: nn.Module, part: nn.Module) -> None:
    """Give `fresh` the networks and weights that `part` has learnt."""
    networks = [(name, child) for name, child in part.named_children() if list(child.parameters())]
    for name, learnt in (*networks, *part.named_parameters(recurse=False)):
        setattr(fresh, name, learnt)


@contextlib.contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
