"""One experiment for each law. Each raises `Broken` or `NotApplicable`, or returns."""

import inspect
import math
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Generator, Tensor

from objectives._utils.keys import Key, leaf_keys, path, show
from objectives._utils.numerics import align
from objectives.batch.view import device_of
from objectives.testing import edits, syncs
from objectives.testing.episodes import episodes_are_the_same
from objectives.testing.packing import packing_is_free
from objectives.testing.staleness import nothing_is_stale
from objectives.testing.subject import POSITION, Broken, NotApplicable, Result, Subject, brief


def joint_first(subject: Subject, generator: Generator) -> None:
    batch, shape = subject.batch.clone(), subject.view(subject.batch).shape
    stored = [batch[key].view(*shape, -1) for key in subject.stored(*subject.scorer.old_keys)]
    parts = [part for entry in stored for part in entry.unbind(-1)]
    if len(parts) < 2:
        raise NotApplicable("the action has one stored log-prob")
    shift = torch.full_like(parts[0], 0.5)
    for flag in subject.layout.head_flags().values():
        shift = shift * subject.view(batch).flag(flag)
    parts[0] += shift
    parts[-1] -= shift
    _same(subject, batch, subject.batch, "moving one head's old log-prob by +0.5 and another's by -0.5")


def masked_is_absent(subject: Subject, generator: Generator) -> None:
    batch = edits.partly_masked(subject, generator)
    _same(subject, edits.filled(subject, batch, 7.5, None), batch, "storing 7.5 at masked positions")
    zeroed = edits.filled(subject, batch, 0.0, 0.0)
    for value in (math.nan, math.inf, -math.inf):
        filled = edits.filled(subject, batch, value, value)
        _same(subject, filled, zeroed, f"storing {value} at masked positions")


def padding_is_free(subject: Subject, generator: Generator) -> None:
    batch = subject.batch
    for dim in range(batch.ndim):
        longer = edits.with_rows(subject, batch, dim)
        _same(subject, longer, batch, f"padding dimension {dim} with masked samples")
    if subject.layout.choices_in(batch):
        wider = edits.with_columns(subject.layout, batch, subject.view(batch).shape[1])
        _same(subject, wider, batch, "padding with more tokens")


def dropped_is_deleted(subject: Subject, generator: Generator) -> None:
    filters = getattr(subject.loss, "filters", ())
    drops = [part for part in filters if hasattr(part, "key") and hasattr(part, "required")]
    if not drops:
        raise NotApplicable("the loss has no Drop filter")
    batch = subject.batch
    rows = edits.random_flags(batch.shape[:1], generator).to(device_of(batch))
    places = drops[0].reads(subject.layout)
    key = (subject.stored(*places) or places)[0]
    flag = batch.get(key, torch.zeros(batch.shape, dtype=torch.bool, device=rows.device))
    flagged = batch.copy().set(key, flag.masked_fill(align(rows, flag), 1))
    what = f"flagging rows with {show(key)} instead of deleting them"
    # Filters that come earlier still see the rows.
    earlier = filters[: filters.index(drops[0]) + 1]
    their_metrics = tuple(name for part in earlier for name in getattr(part, "reports", ()))
    _same(subject, flagged, batch[~rows], what, their_metrics)
    if subject.advantage is not None:
        found, wanted = (_advantages(subject, part) for part in (flagged, batch))
        if not subject.close(found, wanted):
            raise Broken(f"flagging rows with {show(key)} changes the advantages")


def any_split(subject: Subject, generator: Generator) -> None:
    batch = edits.partly_masked(subject, generator)
    cut = int(torch.randint(3, len(batch), (), generator=generator))
    parts = [batch[:1], batch[1:2], batch[2:cut], batch[cut:]]  # the second is all masked
    what = f"splitting into {[len(part) for part in parts]} rows"
    if subject.ours:
        totals = subject.loss.count(batch)
        parts.append(batch.filter_non_tensor_data()[:0])
        outputs = subject.result(
            subject.loss.merge(subject.call(part, totals=totals) for part in parts)
        ).outputs
        results = [subject.run(part, what, totals=totals) for part in parts]
        shares = [1.0] * len(parts)
    else:  # the best that a user can do is to weight each part by its valid decisions
        results = [subject.run(part, what) for part in parts]
        counts = [int(subject.view(part).decisions().count()) for part in parts]
        shares = [count / sum(counts) for count in counts]
        outputs = {key: _mix([r.outputs[key] for r in results], shares) for key in results[0].outputs}
    gradients = [_mix(list(each), shares) for each in zip(*(r.gradients for r in results), strict=True)]
    subject.expect_same(Result(outputs, gradients), subject.run(batch, what), what)


def empty_is_zero(subject: Subject, generator: Generator) -> None:
    batch = subject.batch
    keys = subject.run(batch, "the batch").outputs.keys()
    nothing = edits.masked(subject, batch, torch.ones(batch.shape, dtype=torch.bool))
    for what, empty in (
        ("masking everything", nothing),
        ("a batch of no rows", batch.filter_non_tensor_data()[:0]),
    ):
        found = subject.run(empty, what)
        subject.expect_finite(found, what)
        if found.outputs["total"] != 0 or any(gradient.any() for gradient in found.gradients):
            raise Broken(f"{what} leaves a loss of {found.outputs['total'].item():.6g}, or a gradient")
        if found.outputs.keys() != keys:
            raise Broken(f"{what} changes the output's keys")


def extremes_stay_finite(subject: Subject, generator: Generator) -> None:
    batch, layout = subject.batch, subject.layout
    log_probs = subject.stored(*subject.scorer.old_keys, layout.ref_log_prob, layout.generation_log_prob)
    for key in log_probs:
        for shift in (-1e4, -100.0, 100.0, 1e4):
            what = f"moving {show(key)} by {shift:g}"
            subject.expect_finite(subject.run(batch.copy().set(key, batch[key] + shift), what), what)
    constants = log_probs + subject.stored(layout.advantage, layout.value_target)
    half = batch.copy().update({key: batch[key].bfloat16() for key in constants})
    rounded = batch.copy().update({key: half[key].float() for key in constants})
    _same(subject, half, rounded, "storing in bfloat16 instead of the same numbers in float32")
    wanted = subject.run(batch, "the batch").outputs["total"]
    if all(batch[key].dtype is torch.float64 for key in constants) and wanted.dtype is not torch.float64:
        raise Broken(f"float64 inputs give a {wanted.dtype} loss")
    for key in constants:
        moved, spoilt = (
            subject.run(batch.copy().set(key, batch[key] + x), "a NaN").outputs for x in (0.1, math.nan)
        )
        if not subject.close(moved["total"], wanted) and not any(value.isnan() for value in spoilt.values()):
            raise Broken(f"NaN in all of {show(key)} shows in no output")


def one_kl(subject: Subject, generator: Generator) -> None:
    reward_side = getattr(subject.advantage, "kl", None)
    terms = [term for term in subject.loss.modules() if getattr(term, "against", None) == "reference"]
    if reward_side is None or not terms:
        raise NotApplicable("there is no KL on both the loss side and the reward side")
    if all(term.kl is not reward_side for term in terms):
        raise Broken("the loss and the advantage module hold two KL objects, which can drift apart")


def off_is_absent(subject: Subject, generator: Generator) -> None:
    if not subject.ours:
        raise NotApplicable("the loss is not made of terms")
    terms = subject.loss.terms.values()
    if not all(
        hasattr(part, "reads") and hasattr(part, "reports") for part in (*terms, *subject.loss.filters)
    ):
        raise NotApplicable("a part does not declare what it reads and reports")
    try:
        needed = [*subject.loss.in_keys, POSITION]
        _same(subject, subject.batch.select(*needed, strict=False), subject.batch, "keeping only in_keys")
        extra = subject.run(subject.batch, "the batch").outputs.keys() - {"total", *subject.loss.out_keys}
        if extra:
            raise Broken(f"the output has {sorted(extra)}, which out_keys does not list")
    except Broken as fault:
        if any(inspect.isfunction(part) and not vars(part) for part in subject.parts()):
            raise NotApplicable(f"a function does not declare what it reads and reports: {fault}") from None
        raise


def no_signal(subject: Subject, generator: Generator) -> None:
    layout, batch = subject.layout, subject.batch.copy()
    if getattr(subject.advantage, "baseline", None) in (None, "given"):
        raise NotApplicable("there is no group baseline")
    rows = torch.arange(batch.numel(), device=device_of(batch)).view(batch.shape)
    batch.update({layout.group_id: rows.clamp_max(1), layout.reward: torch.where(rows == 0, 0.3, 0.7)})
    if getattr(subject.advantage, "kl", None) is not None:  # a penalty in the reward is a signal
        batch[layout.ref_log_prob] = batch[layout.old_keys()[0]]
    largest = _advantages(subject, batch).abs().max().item()
    if largest != 0:
        raise Broken(f"a group of one and a group of equal rewards get advantages of up to {largest:.3g}")


def device_never_waits(subject: Subject, generator: Generator) -> None:
    batch = edits.partly_masked(subject, generator)
    wanted = subject.run(batch, "the batch")
    live, state = subject.live(batch), _state(subject)
    before = live.detach().clone()
    with syncs.watch(subject.networks) as (waits, waits_in_networks):
        subject.loss(live)
    if waits:
        raise Broken(f"a call reads a tensor on the host ({waits[0]})")
    for key in {*leaf_keys(live), *leaf_keys(before)}:
        if not _equal(live.get(key, None), before.get(key, None)):
            raise Broken(f"a call changes {show(key)} in its input")
    for key, value in _state(subject).items():
        if not _equal(value, state[key]):
            raise Broken(f'a call changes "{key}" in the loss')
    if waits_in_networks:  # then the networks themselves cannot be one graph
        return
    try:
        torch.compiler.reset()
        found = subject.result(
            torch.compile(subject.loss, fullgraph=True, backend="eager")(subject.live(batch))
        )
    except Exception as error:
        raise Broken(f"compiling with fullgraph=True raises {brief(error)}") from error
    subject.expect_same(found, wanted, "compiling")


def no_silent_guess(subject: Subject, generator: Generator) -> None:
    batch, layout = subject.batch, subject.layout
    wanted = subject.run(batch, "the batch").outputs["total"]
    for key in subject.stored(
        layout.advantage, layout.value_target, layout.ref_log_prob, *subject.scorer.old_keys
    ):
        moved = subject.run(batch.copy().set(key, batch[key] + 0.1), "the batch").outputs["total"]
        if subject.close(moved, wanted):
            continue  # this loss does not use it
        _expect_error(subject, batch.exclude(key), KeyError, key, f"without {show(key)}")
        wide = batch[key].unsqueeze(-1).repeat_interleave(subject.view(batch).shape[-1] + 1, -1)
        _expect_error(
            subject, batch.copy().set(key, wide), ValueError, key, f"{show(key)} of shape {list(wide.shape)}"
        )


LAWS: dict[int, tuple[str, Callable[[Subject, Generator], None]]] = {
    1: ("Joint first", joint_first),
    2: ("Masked is absent", masked_is_absent),
    3: ("Padding is free", padding_is_free),
    4: ("Dropped is deleted", dropped_is_deleted),
    5: ("Any split gives the whole", any_split),
    6: ("Empty is zero", empty_is_zero),
    7: ("Extremes stay finite", extremes_stay_finite),
    8: ("One KL", one_kl),
    9: ("Off is absent", off_is_absent),
    10: ("No signal, no push", no_signal),
    11: ("The device never waits", device_never_waits),
    12: ("No silent guess", no_silent_guess),
    13: ("Nothing is stale", nothing_is_stale),
    14: ("Packing is free", packing_is_free),
    15: ("An episode is the same however it is stored", episodes_are_the_same),
}


def _same(
    subject: Subject, batch: TensorDictBase, like: TensorDictBase, what: str, ignore: tuple[str, ...] = ()
) -> None:
    subject.expect_same(subject.run(batch, what), subject.run(like, what), what, ignore)


def _expect_error(
    subject: Subject, batch: TensorDictBase, kind: type[Exception], key: Key, what: str
) -> None:
    try:
        subject.call(batch)
    except Exception as error:
        if isinstance(error, kind) and path(key)[-1] in str(error):
            return
        raise Broken(f"{what}: no {kind.__name__} that names the key, but {brief(error)}") from error
    raise Broken(f"{what}: no error")


def _advantages(subject: Subject, batch: TensorDictBase) -> Tensor:
    assert subject.advantage is not None
    return subject.view(subject.advantage(batch.copy())).tensor(subject.layout.advantage)


def _mix(values: list[Tensor], shares: list[float]) -> Tensor:
    return torch.stack([value * share for value, share in zip(values, shares, strict=True)]).sum(0)


def _state(subject: Subject) -> dict[str, Tensor]:
    return {
        key: value.clone() for key, value in subject.loss.state_dict().items() if isinstance(value, Tensor)
    }


def _equal(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return type(a) is type(b)
