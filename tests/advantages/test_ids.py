"""Text as `group_id`, in each form that a TensorDict can hold it."""

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, lazy_stack
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import objectives as o
from tests.actors import build_tokens
from tests.tools import close, same

NAMES = ["aa", "b", "ccc"] * 3
FORMS = {"list": lambda: list(NAMES), "NonTensorStack": lambda: NonTensorStack(*NAMES)}
AS_ONE_VALUE = {
    "tuple": lambda: tuple(NAMES),
    "array of str": lambda: np.array(NAMES),
    "array of objects": lambda: np.array(NAMES, dtype=object),
    "column of bytes": lambda: np.array(NAMES, dtype="S")[:, None],
    "NonTensorData of a list": lambda: NonTensorData(list(NAMES), batch_size=[9]),
    "NonTensorData of a tuple": lambda: NonTensorData(tuple(NAMES), batch_size=[9]),
}


def named(batch, ids):
    batch = batch.copy()
    batch["group_id"] = ids
    return batch


def drawn(batch, rows):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20))
    buffer.extend(batch)
    return buffer[rows]


@pytest.mark.parametrize("form", FORMS)
def test_text_groups_as_numbers_do_and_then_moves_with_its_rows(form):
    setup, advantage, rows = build_tokens(), o.GroupAdvantage(), torch.tensor([5, 0, 7, 2, 3, 1])
    numbers, text = advantage(setup.batch), advantage(named(setup.batch, FORMS[form]()))
    same(text["advantage"], numbers["advantage"])
    for part in (text[rows], drawn(text, rows)):
        same(advantage(part)["advantage"], advantage(numbers[rows])["advantage"])


@pytest.mark.parametrize("form", FORMS)
def test_accumulate_and_audit_take_text_and_leave_it_as_it_is(form):
    setup = build_tokens(drift=0)
    setup.batch["next", "reward"][::3] = 1  # a group that the audit remarks on
    loss, text = o.grpo(setup.actor), named(setup.batch, FORMS[form]())
    stored = text.get("group_id")
    same(o.accumulate(loss, text, micro_batch_size=2), loss(setup.batch))
    assert str(o.audit(loss, text)) == str(o.audit(loss, setup.batch))
    assert "no_signal" in str(o.audit(loss, text))
    assert text.get("group_id") is stored


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
def test_rows_that_each_have_their_text_are_stacked(stack):
    batch = build_tokens().batch
    rows = stack([named(row, name) for row, name in zip(batch, NAMES, strict=True)])
    same(o.GroupAdvantage()(rows)["advantage"], o.GroupAdvantage()(batch)["advantage"])


def test_one_text_for_the_whole_batch_is_one_group_even_with_a_letter_for_each_row():
    batch = named(build_tokens().batch, "nine long")
    reward = batch["next", "reward"]
    close(o.GroupAdvantage(scale=None)(batch)["advantage"], reward - reward.mean())


@pytest.mark.parametrize("form", AS_ONE_VALUE)
@pytest.mark.parametrize("move", [lambda b: b[torch.randperm(9)], lambda b: b[2:], lambda b: b])
def test_ids_that_do_not_move_with_their_rows_are_refused(form, move):
    with pytest.raises(ValueError, match=r'"group_id" holds .* for each row'):
        o.GroupAdvantage()(move(named(build_tokens().batch, AS_ONE_VALUE[form]())))


def test_a_chat_is_no_id():
    chats = NonTensorStack(*(NonTensorData([{"role": "user", "content": name}]) for name in NAMES))
    with pytest.raises(ValueError, match='"group_id" holds a list for one sample'):
        o.GroupAdvantage()(named(build_tokens().batch, chats))
