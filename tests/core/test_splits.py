"""Any split gives the whole, in one process."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import objectives as o
from tests.actors import build, build_tokens
from tests.core.test_laws import STEP_LOSSES, TOKEN_LOSSES
from tests.tools import batch_of, close, grad, same

REDUCTIONS = ["mean", "sequence_mean", "sequence_sum"]
SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def spoil(setup, share):
    """Mask, flag and weight random samples."""
    size = setup.batch.shape
    setup.batch.update(
        {
            "collector": {"mask": torch.rand(size) >= share},
            "mask_sample": torch.rand(size) < share,
            "priority_weight": torch.rand(size).double(),
        }
    )
    return setup.batch


def whole(loss, batch):
    out = loss(batch)
    return out, list(grad(out, *loss.parameters()))


def accumulated(loss, batch, **limits):
    loss.zero_grad()
    return o.accumulate(loss, batch, **limits), [weight.grad for weight in loss.parameters()]


def assert_same(found, expected):
    same(found[0], expected[0])
    same(found[1], expected[1])


@SEEDED
@given(
    seed=st.integers(0, 2**20),
    name=st.sampled_from(list(TOKEN_LOSSES)),
    reduction=st.sampled_from(REDUCTIONS),
    rows=st.integers(1, 12),
    share=st.sampled_from([0, 0.2, 0.6, 1]),
    cuts=st.lists(st.integers(0, 12), max_size=4),
    budget=st.integers(1, 40),
)
def test_any_split_of_tokens_gives_the_whole(seed, name, reduction, rows, share, cuts, budget):
    torch.manual_seed(seed)
    setup = build_tokens(rows=rows)
    loss, batch = TOKEN_LOSSES[name](setup, o.KL(0.2), reduction=reduction), spoil(setup, share)
    expected = whole(loss, batch)
    edges, totals = [0, *sorted(cuts), rows], loss.count(batch)
    outs = [loss(batch[start:end], totals=totals) for start, end in itertools.pairwise(edges)]
    gradients = grad({"total": sum(out["total"] for out in outs)}, *loss.parameters())
    assert_same((loss.merge(outs), list(gradients)), expected)
    assert_same(accumulated(loss, batch, max_tokens=budget), expected)


@SEEDED
@given(
    seed=st.integers(0, 2**20),
    kind=st.sampled_from(
        ["composite", "nested", "no_closed_form", "head_masks", "recurrent", "agents_masked"]
    ),
    variant=st.sampled_from(list(STEP_LOSSES)),
    share=st.sampled_from([0, 0.2, 0.6, 1]),
    size=st.integers(1, 12),
)
def test_any_split_of_steps_gives_the_whole(seed, kind, variant, share, size):
    torch.manual_seed(seed)
    setup = build(kind)
    loss, batch = STEP_LOSSES[variant](o.ppo, setup), spoil(setup, share)
    assert_same(accumulated(loss, batch, micro_batch_size=size), whole(loss, batch))


def uneven():
    advantage = [[-4.0, 0, 0], [-1, -1, -1]]
    return batch_of(log_prob=[[0.0] * 3] * 2, advantage=advantage, token_mask=[[1, 0, 0], [1, 1, 1]])


def test_every_token_weighs_the_same_in_uneven_micro_batches():
    batch = uneven()
    out = o.accumulate(o.grpo(None), batch, micro_batch_size=1)
    close(out["total"], 1.75)
    close(batch["log_prob"].grad, [[1, 0, 0], [0.25, 0.25, 0.25]])
    assert not out["total"].requires_grad


def test_a_token_budget_bounds_each_part_after_its_padding_is_trimmed():
    setup, shapes = build_tokens(rows=6), []
    spans = torch.tensor([[0, 3], [1, 3], [0, 8], [4, 8], [5, 7], [5, 6]])
    setup.batch["attention_mask"] = (torch.arange(8) >= spans[:, :1]) & (torch.arange(8) < spans[:, 1:])
    setup.actor.module.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    loss = o.grpo(setup.actor)
    found = accumulated(loss, setup.batch, max_tokens=7)
    assert shapes == [(2, 3), (1, 8), (1, 4), (2, 2)]
    assert_same(found, whole(loss, setup.batch))


def test_an_empty_batch_accumulates_zeros():
    setup = build_tokens()
    out, gradients = accumulated(o.grpo(setup.actor), setup.batch[:0], micro_batch_size=2)
    assert not any(value.any() for value in (*out.values(), *gradients))


def test_merge_refuses_outputs_without_totals():
    loss = o.grpo(None)
    with pytest.raises(ValueError, match=r"totals=loss\.count"):
        loss.merge([loss(uneven())])


@pytest.mark.parametrize(
    ("spans", "shapes"),
    [([[0, 1], [7, 8], [4, 5], [0, 0], [2, 6]], [2, 2, 2, 8, 4]), (None, [8] * 5)],
    ids=["two columns at least", "no attention mask"],
)
def test_trimming_reaches_nested_entries_and_their_features(spans, shapes):
    seen = []

    def spy(view, valid):
        seen.append(
            (view.shape[1], view.batch["deep", "per_token"].shape[1:], view.batch["deep", "row"].shape[1:])
        )
        assert view.batch["by_token"].shape == view.shape
        return o.FilterOutput(None)

    batch = batch_of(log_prob=[[0.0] * 8] * 5, advantage=[1.0] * 5, token_mask=torch.ones(5, 8))
    batch["deep"] = {"per_token": torch.zeros(5, 8, 3), "row": torch.zeros(5, 3)}
    batch["by_token"] = TensorDict(x=torch.zeros(5, 8), batch_size=[5, 8])
    if spans:
        edges = torch.tensor(spans)
        batch["attention_mask"] = (torch.arange(8) >= edges[:, :1]) & (torch.arange(8) < edges[:, 1:])
    o.accumulate(o.grpo(None, filters=[spy]), batch, micro_batch_size=1)
    assert [entry for entry in seen if entry[0]][-5:] == [(width, (width, 3), (3,)) for width in shapes]


def test_an_empty_part_runs_the_actor_on_one_row_that_has_something_to_attend_to():
    setup, seen = build_tokens(), []
    setup.actor.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].tolist()))
    o.grpo(setup.actor)(setup.batch[:0].set("attention_mask", torch.ones(0, 8, dtype=torch.long)))
    assert seen == [[[1] * 8]]


def test_an_empty_part_keeps_the_graph_of_a_nested_live_log_prob():
    batch = uneven().rename_key_("log_prob", ("live", "log_prob"))
    out = o.grpo(None, layout=o.Tokens(log_prob=("live", "log_prob")))(batch[:0])
    assert not grad(out, batch["live", "log_prob"]).any()


def test_a_row_of_padding_does_not_widen_its_part():
    seen, real = [], torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]])
    batch = batch_of(log_prob=[[0.0] * 4] * 2, advantage=[1.0] * 2, token_mask=real, attention_mask=real)
    o.accumulate(
        o.grpo(None, filters=[lambda view, valid: seen.append(view.shape) or o.FilterOutput(None)]), batch
    )
    assert seen[-1] == (2, 2)


def test_a_merged_metric_may_have_any_name_and_a_single_valid_decision():
    def spy(view, valid):
        return o.FilterOutput(None, {"a:b": o.Mean(view.number("advantage"))})

    out = o.accumulate(o.grpo(None, filters=[spy]), uneven()[:1], micro_batch_size=1)
    assert out["a:b"] == -4


def test_the_moments_of_any_number_of_columns_combine_to_the_wholes():
    def moments(rows):
        return torch.cat([rows.mean(0), rows.var(0, correction=0), rows.new_tensor([len(rows)])])

    table = torch.randn(7, 3, dtype=torch.float64)
    same(o.Mean.combine(torch.stack([moments(part) for part in table.split([2, 5])])), moments(table))


def test_parts_may_share_the_graph_of_a_log_prob_that_was_computed_before():
    batch, leaf = uneven(), torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    o.accumulate(o.grpo(None), batch.set("log_prob", leaf.tanh()), micro_batch_size=1)
    close(leaf.grad, [[1, 0, 0], [0.25, 0.25, 0.25]])
    with pytest.raises(ValueError, match="has no gradient"):
        o.accumulate(o.grpo(None), batch.detach())


def test_a_recurrent_sequence_is_neither_cut_nor_read_across_time():
    setup = build("recurrent")
    setup.batch["is_init"][:] = torch.arange(6)[:, None] == 0
    loss, flat = o.ppo(setup.actor, setup.critic), setup.batch.reshape(-1)
    same(o.accumulate(loss, flat, micro_batch_size=12), loss(setup.batch))
    with pytest.raises(ValueError, match="in the middle of a sequence"):
        o.accumulate(loss, flat, micro_batch_size=4)
    with pytest.raises(ValueError, match="needs time last"):
        loss(setup.batch.refine_names("time", None))
