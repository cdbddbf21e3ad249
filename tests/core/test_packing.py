"""Law 14: packed rows give what the same sequences give padded."""

import math

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torch.utils._python_dispatch import TorchDispatchMode

import objectives as o
from objectives.testing import check_laws
from tests.actors import build_tokens
from tests.core.test_laws import TOKEN_LOSSES, token_options
from tests.tools import close, f64, grad, policy_loss, same

LOSSES = {
    **{
        f"{name}-{how}": lambda s, make=make, how=how: make(s, o.KL(0.2), reduction=how)
        for name, make in TOKEN_LOSSES.items()
        for how in ("mean", "sequence_mean", "sequence_sum")
    },
    "dr_grpo": lambda s: o.dr_grpo(s.actor, length=16, **token_options(o.KL(0.2))),
    "ppo": lambda s: o.ppo(s.actor, s.critic, entropy_coef=0.1, value_clip=0.2, layout=o.Tokens()),
}


def flagged(setup):
    rows = torch.arange(len(setup.batch))
    extra = {"mask_sample": rows == 1, "collector": {"mask": rows != 5}, "priority_weight": 1 + rows / 4}
    return setup.batch.update(extra)


def result(loss, batch, **split):
    loss.zero_grad()
    return o.accumulate(loss, batch, **split), [weight.grad.clone() for weight in loss.parameters()]


@pytest.mark.parametrize("name", LOSSES)
def test_packed_equals_padded_under_any_split(name):
    setup = build_tokens()
    loss, batch = LOSSES[name](setup), flagged(setup)
    out, gradients = result(loss, batch)
    for room, split in ((8, {"max_tokens": 17}), (15, {"micro_batch_size": 1}), (100, {})):
        found = result(loss, o.pack(batch, max_tokens=room), **split)
        same(found[0], out)
        same(found[1], gradients)


def by_hand(**entries):
    """Sequences of 3, 2 and 4 tokens in one row, whose first tokens are prompts."""
    positions = torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2, 3]])
    log_prob = f64([[9, 0.1, 0.3, 9, -0.1, 9, 0.0, 0.06, 0.03]], grad=True)
    advantage = f64([[1, 1, 1, -2, -2, 4, 4, 4, 4]])
    entries |= {"log_prob": log_prob, "old_log_prob": 0 * log_prob.detach(), "advantage": advantage}
    return TensorDict({"position_ids": positions, "token_mask": positions > 0, **entries}, [1])


def test_each_packed_sequence_has_its_own_ratio_and_share():
    batch = by_hand()
    gains = [math.exp(0.2), -2 * math.exp(-0.1), 4 * math.exp(0.03)]
    out = o.gspo(None, clip=None)(batch)
    close(out["total"], -sum(gains) / 3, 1e-12)
    shares = [0, *[gains[0] / 2] * 2, 0, gains[1], 0, *[gains[2] / 3] * 3]
    close(grad(out, batch["log_prob"]), [-share / 3 for share in shares], 1e-12)
    assert o.grpo(None).count(batch).sequences == 3


def test_a_flag_counts_sequences_where_it_is_per_sample_and_tokens_where_it_is_not():
    whole, some = ([[bool(int(digit)) for digit in flags]] for flags in ("111000000", "000000110"))
    for flags, count in ((whole, 1), (some, 2)):
        out = o.grpo(None)(by_hand(mask_sample=torch.tensor(flags)))
        assert (out["num_mask_sample_filtered"], out["num_valid"]) == (count, 4)


@pytest.mark.parametrize("reward", [[1, 1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0, 0, 0, 0]])
def test_a_reward_is_read_whether_repeated_or_per_token(reward):
    far = f64([[0, 2, 2, 0, 2, 0, 0, 0, 0]])
    batch = by_hand(generation_log_prob=far, next={"reward": f64([reward])})
    out = o.grpo(None, filters=[o.LogProbError(2.0)])(batch)
    assert (out["num_masked_seqs"], out["masked_correct_pct"]) == (2, 0.5)


def test_a_nan_in_one_sequence_stays_out_of_its_neighbours():
    batch = by_hand(collector={"mask": torch.arange(9)[None] >= 3})
    batch["old_log_prob"][0, :3] = math.nan
    close(o.gspo(None, clip=None)(batch)["total"], math.exp(-0.1) - 2 * math.exp(0.03), 1e-12)


@pytest.mark.parametrize("on_padding", [0, 1, -1])
def test_the_position_ids_of_padded_rows_change_nothing(on_padding):
    setup = build_tokens()
    batch = setup.actor(flagged(setup)).detach()
    batch["attention_mask"][:, 3] = False  # a hole, as between a padded prompt and its answer
    positions = (batch["attention_mask"].cumsum(1) - 1).masked_fill(~batch["attention_mask"], on_padding)
    with_positions = batch.copy().set("position_ids", positions)
    loss = o.gspo(None, **token_options(o.KL(0.1)))
    same(loss(with_positions), loss(batch))
    for module in (o.GroupAdvantage(), o.ReinforcePlusPlus(), o.TokenGAE(None, gamma=0.9, lmbda=0.8)):
        same(module(with_positions.copy())["advantage"], module(batch.copy())["advantage"])


@pytest.mark.parametrize("room", [8, 30])
@pytest.mark.parametrize(
    "module",
    [
        o.GroupAdvantage(),
        o.GDPO({("next", "reward"): 1.0}),
        o.FlagUniformGroups(),
        o.ReinforcePlusPlus(),
        o.TokenGAE(None, gamma=1, lmbda=1),
        o.TDError(None, layout=o.Tokens()),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_module_that_needs_padded_rows_says_so(module, room):
    batch = build_tokens().batch
    packed = o.pack(batch[batch["attention_mask"].sum(1) > 4], max_tokens=room)  # 8 leaves one to a row
    with pytest.raises(ValueError, match=f"{type(module).__name__} needs one sequence to a row"):
        module(packed)


def test_whitening_and_rescoring_are_right_on_packed_rows():
    setup = build_tokens()
    prepare = torch.nn.Sequential(o.Whiten(layout=o.Tokens()), o.Rescore(setup.actor, layout=o.Tokens()))
    loss, packed = o.gspo(setup.actor), o.pack(setup.batch, max_tokens=20)
    same(loss(prepare(packed)), loss(prepare(setup.batch)))


def test_pack_lays_out_every_kind_of_entry():
    mask = torch.tensor([[0, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0]]).bool()
    tokens, log_prob = torch.arange(16).view(4, 4), torch.randn(4, 4, requires_grad=True)
    batch = TensorDict(attention_mask=mask, token_mask=mask, tokens=tokens, log_prob=log_prob, batch_size=[4])
    batch.update(
        {"next": {"reward": f64([[1], [2], [3], [4]])}, "parts": tokens[:, :2], "text": list("abcd")}
    )
    packed = o.pack(batch, max_tokens=4)
    assert packed["tokens"].tolist() == [[1, 2, 3, 4], [12, 14, 0, 0]]
    assert packed["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 0, 0]]
    assert packed["attention_mask"].tolist() == [[True] * 4, [True, True, False, False]]
    assert packed["next", "reward"].tolist() == [[[1], [1], [1], [2]], [[4], [4], [0], [0]]]
    assert packed["parts"][0, 3].tolist() == [4, 5] and packed["text"] == [["a", "b"], ["d"]]
    assert torch.autograd.grad(packed["log_prob"].sum(), log_prob)[0].bool().equal(mask)
    assert len(o.pack(batch.exclude("text")[:0], max_tokens=4)) == len(o.pack(batch[2:3], max_tokens=4)) == 0


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"max_tokens": 3}, "more than max_tokens=3"),
        ({"pixel_values": torch.zeros(9, 3, 4, 4)}, {}, '"pixel_values".*do not pack'),
        ({"position_ids": (torch.arange(8) % 2).expand(9, 8)}, {}, "this batch is packed"),
        ({"position_ids": torch.zeros(9, 8)}, {}, "whole number per token"),
        ({}, {"layout": o.Tokens(position_ids=None)}, "position_ids=None"),
        ({}, {"layout": o.Steps()}, r"must be Tokens\(\)"),
    ],
)
def test_what_cannot_be_packed_is_refused(change, options, message):
    with pytest.raises(ValueError, match=message):
        o.pack(build_tokens().batch.update(change), **{"max_tokens": 20} | options)


def test_position_ids_are_required_once_named_and_off_when_none():
    with pytest.raises(KeyError, match='"positions" is not in the batch'):
        o.grpo(None, layout=o.Tokens(position_ids="positions"))(by_hand())
    assert o.grpo(None, layout=o.Tokens(position_ids=None)).count(by_hand()).sequences == 1


def test_an_attention_mask_is_required_once_named_and_off_when_none():
    batch = by_hand(attention_mask=torch.zeros(1, 9))
    assert o.grpo(None, layout=o.Tokens(attention_mask=None))(batch)["num_valid"] == 6
    with pytest.raises(KeyError, match="attention_musk"):
        o.grpo(None, layout=o.Tokens(attention_mask="attention_musk"))(batch)


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["gspo-sequence_mean", "sapo-sequence_sum"])
def test_the_laws_hold_on_a_packed_batch(name):
    setup = build_tokens(rows=14)
    report = check_laws(LOSSES[name](setup), o.pack(setup.batch, max_tokens=12), laws=[2, 3, 5, 6, 7, 9, 11])
    assert [result.status for result in report.results] == ["holds"] * 7, report


def blind(setup):
    return TensorDictModule(setup.actor.module, ["tokens", "attention_mask"], ["log_prob", "entropy"])


def test_the_law_finds_a_term_that_sums_along_the_row():
    class ByRow:
        name = "by_row"

        def __call__(self, step):
            return o.TermOutput(step.log_prob * step.log_prob.sum(-1, keepdim=True))

    setup = build_tokens()
    assert "packing into rows" in check_laws(ByRow(), laws=14).broken[0].message
    assert not check_laws(o.Objective(blind(setup), terms=[ByRow()], layout=o.Tokens()), setup.batch, laws=14)
    assert check_laws(o.gspo(blind(setup)), setup.batch, laws=14).results[0].status == "holds"


def packed_findings(loss, batch):
    return [finding.message for finding in o.audit(loss, batch).findings if finding.check == "packed"]


@pytest.mark.parametrize(
    ("sign", "message"),
    [
        (lambda packed: packed.exclude("position_ids", "group_id"), '"advantage" is constant along each run'),
        (lambda packed: packed.select(*BARE).set("places", packed["position_ids"]), "counts from 0"),
        (lambda packed: packed.select(*BARE).set("cu_seqlens", packed["tokens"][:, :3]), "cu_seqlens"),
        (lambda packed: packed.select(*BARE).set("attention_mask", 2 * packed["attention_mask"]), "numbers"),
        (lambda packed: packed.set("position_ids", packed["position_ids"] + 2), "falls back to 2"),
        (lambda packed: packed.set("advantage", torch.ones(len(packed))), "one value per row"),
    ],
)
def test_audit_names_rows_that_look_packed(sign, message):
    setup = build_tokens(drift=0)
    packed = o.pack(setup.batch.exclude("generation_log_prob"), max_tokens=20)
    assert o.audit(o.grpo(setup.actor), packed).ok
    assert message in packed_findings(o.grpo(setup.actor), sign(packed))[0]


BARE = ("tokens", "attention_mask", "token_mask", "old_log_prob")


def test_audit_names_an_actor_that_attends_across_sequences_and_passes_turns():
    setup = build_tokens(drift=0)
    packed = o.pack(setup.batch, max_tokens=20)
    assert "depends on another sequence" in packed_findings(o.grpo(blind(setup)), packed)[0]
    turns = setup.batch.set("advantage", setup.batch["advantage"][:, None].expand(9, 8))
    assert packed_findings(o.grpo(setup.actor), turns) == []


@pytest.mark.parametrize("form", ["jagged", "lazy"])
def test_ragged_rows_are_refused_with_the_call_that_pads_them(form):
    entries = {
        "log_prob": [f64([0.1, 0.0, -0.1]), f64([0.05])],
        "old_log_prob": [f64([0, 0, 0]), f64([0])],
        "token_mask": [torch.tensor([False, True, True]), torch.tensor([True])],
    }
    if form == "jagged":
        nested = {key: torch.nested.nested_tensor(rows, layout=torch.jagged) for key, rows in entries.items()}
        batch = TensorDict(nested, [2])
    else:
        batch = lazy_stack([TensorDict({key: rows[row] for key, rows in entries.items()}) for row in (0, 1)])
    batch["advantage"] = f64([1, 2])
    with pytest.raises(ValueError, match=r"objectives\.pad\(batch\)"):
        o.grpo(None)(batch)
    close(o.grpo(None)(o.pad(batch))["total"], -(1 + math.exp(-0.1) + 2 * math.exp(0.05)) / 3, 1e-12)


class Elements(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.count += out.numel() if isinstance(out, torch.Tensor) and not func.is_view else 0
        return out


@pytest.mark.parametrize("layout", [o.Tokens(), o.Steps()], ids=["tokens", "steps"])
def test_accumulate_without_an_actor_does_linear_work_and_one_backward_pass(layout):
    def work(rows):
        shape = (rows, 64)
        weight, passes = torch.randn(shape).double().requires_grad_(), []
        log_prob = weight.tanh()
        log_prob.register_hook(passes.append)
        ones = torch.ones(shape)
        entries = {"log_prob": log_prob, "old_log_prob": 0 * ones, "advantage": ones, "token_mask": ones}
        batch = TensorDict(entries, shape if layout == o.Steps() else [rows])
        with Elements() as elements:
            o.accumulate(policy_loss(o.Clip(None), layout=layout), batch, micro_batch_size=1)
        assert len(passes) == 1
        same(weight.grad, (-log_prob.exp() * (1 - log_prob**2) / ones.numel()).detach())
        return elements.count

    assert work(64) < 4.2 * work(16)
