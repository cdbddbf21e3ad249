"""Faults planted between a small GPT-2 that samples and the loss that trains it."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from transformers import GPT2Config, GPT2LMHeadModel

import objectives as o
from objectives.lm import TokenSampler, TokenScorer

TOKENS = ("tokens", "attention_mask", "token_mask", "advantage")


class HandWritten(torch.nn.Module):
    """A scorer as users write it, with a switch for each of their slips."""

    def __init__(self, model, positions=True, shift=True, temperature=1.0):
        super().__init__()
        self.model, self.options = model, (positions, shift, temperature)

    def forward(self, tokens, attention_mask):
        positions, shift, temperature = self.options
        ids = (attention_mask.cumsum(1) - 1).clamp_min(0) if positions else None
        logits = self.model(tokens, attention_mask=attention_mask, position_ids=ids).logits / temperature
        return logits.roll(int(shift), 1).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def hand_written(model, **slips):
    return TensorDictModule(HandWritten(model, **slips), ["tokens", "attention_mask"], ["log_prob"])


@pytest.fixture
def model():
    config = GPT2Config(
        vocab_size=24,
        n_positions=32,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.4,
        bos_token_id=0,
        eos_token_id=0,
    )
    return GPT2LMHeadModel(config).eval()


def sample(model, lengths=(4, 2, 3), **options):
    attention = (torch.arange(4) >= 4 - torch.tensor(lengths)[:, None]).repeat_interleave(4, 0)
    tokens = torch.randint(1, 24, (3, 4)).repeat_interleave(4, 0) * attention
    batch = TensorDict(prompt=tokens, prompt_mask=attention, group_id=torch.arange(12) // 4, batch_size=[12])
    batch = TokenSampler(TokenScorer(model, **options), max_new_tokens=7)(batch)
    batch.update({"old_log_prob": batch["generation_log_prob"], "next": {"reward": torch.rand(12)}})
    return o.GroupAdvantage()(batch)


def checks(actor, batch, **options):
    return {finding.check: finding.message for finding in o.audit(o.grpo(actor, **options), batch).findings}


@pytest.mark.parametrize("scorer", [TokenScorer, hand_written])
@pytest.mark.parametrize("rescored", [False, True])
class TestSamplerAgainstScorer:
    """After Rescore a fault shows only against generation_log_prob."""

    @pytest.fixture
    def found(self, model, scorer, rescored):
        actor = scorer(model)
        return lambda batch: checks(actor, o.Rescore(actor, layout=o.Tokens())(batch) if rescored else batch)

    def test_sound(self, model, found):
        assert not found(sample(model))

    @pytest.mark.parametrize("temperature", [0.7, 1.5])
    def test_temperature(self, model, found, temperature):
        result = found(sample(model, temperature=temperature))
        assert list(result) == ["temperature"]
        assert f"{temperature} times" in result["temperature"]

    def test_top_p(self, model, found):
        assert list(found(sample(model, top_p=0.8))) == ["top_p"]

    @pytest.mark.parametrize("shift", [1, -1])
    def test_log_probs_stored_one_position_off(self, model, found, shift):
        batch = sample(model)
        batch["old_log_prob"] = batch["generation_log_prob"] = batch["old_log_prob"].roll(shift, 1)
        assert list(found(batch)) == ["shifted_tokens"]

    def test_stale_weights(self, model, found):
        earlier = copy.deepcopy(model)
        for weight in earlier.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
        assert list(found(sample(earlier))) == ["stale_weights"]


def as_another_engine_gives(batch, log_prob):
    noisy = (log_prob + 0.012 * torch.randn_like(log_prob)).detach() * batch["token_mask"]
    return batch.update({"old_log_prob": noisy, "generation_log_prob": noisy})


@pytest.mark.parametrize("rescored", [False, True])
def test_the_gap_between_two_engines_is_a_note_and_no_stale_weights(model, rescored):
    actor, batch = TokenScorer(model), sample(model)
    as_another_engine_gives(batch, batch["old_log_prob"])
    report = o.audit(o.grpo(actor), o.Rescore(actor)(batch) if rescored else batch)
    assert report.ok and [note.check for note in report.notes] == ["other_engine"]


@pytest.mark.parametrize(("drawn", "scored"), [(0.9, 0.9), (0.5, 0.5), (0.5, 1.0)])
def test_log_probs_from_before_the_temperature(model, drawn, scored):
    batch = torch.cat([sample(model, temperature=drawn).select(*TOKENS) for _ in range(2)])
    as_another_engine_gives(batch, TokenScorer(model)(batch.copy())["log_prob"])
    found = checks(TokenScorer(model, temperature=scored), batch)
    assert list(found) == ["temperature"] and "log-probs from before" in found["temperature"]


def test_a_scorer_that_does_not_shift(model):
    assert list(checks(hand_written(model, shift=False), sample(model))) == ["shifted_tokens"]


@pytest.mark.parametrize("lengths", [(4, 2, 3), (3, 2, 1)])
def test_a_scorer_that_counts_padding_as_positions(model, lengths):
    assert list(checks(hand_written(model, positions=False), sample(model, lengths))) == ["padding_positions"]


def test_a_scorer_that_leaves_dropout_on(model):
    batch = sample(model)
    assert list(checks(hand_written(model.train()), batch)) == ["dropout"]


def test_a_gap_that_is_corrected_or_mere_rounding_is_only_a_note(model):
    batch = sample(model)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    actor = TokenScorer(model)
    o.Rescore(actor, layout=o.Tokens())(batch)
    rounded = batch.copy().set("generation_log_prob", batch["old_log_prob"].bfloat16())
    for report, name in (
        (o.audit(o.grpo(actor, correction=o.Correction()), batch), "stale_weights"),
        (o.audit(o.grpo(actor), rounded), "half_precision"),
    ):
        assert report.ok
        assert [note.check for note in report.notes] == [name]


def test_groups_of_one_and_groups_without_signal(model):
    actor, batch = TokenScorer(model), sample(model)
    assert not checks(actor, batch[::4])  # a minibatch, whose advantages came from whole groups
    alone = o.GroupAdvantage()(batch.copy().set("group_id", torch.arange(12)))
    assert list(checks(actor, alone)) == ["group_of_one"]
    batch["next", "reward"][:8] = 1
    report = o.audit(o.grpo(actor), o.GroupAdvantage()(batch))
    assert report.ok
    assert "8 of 12 samples" in report.notes[0].message
    batch["next", "reward"][8:] = 0
    assert list(checks(actor, o.GroupAdvantage()(batch))) == ["no_signal"]


@pytest.mark.parametrize("clamp", [{"input_clamp": 0.5}, {"output_clamp": 0.1}])
def test_a_kl_clamp_that_binds_widely(model, clamp):
    batch = sample(model)
    batch["ref_log_prob"] = batch["old_log_prob"] + 0.7 * torch.randn_like(batch["old_log_prob"])
    assert not checks(TokenScorer(model), batch, kl=o.KL(0.1))
    assert list(checks(TokenScorer(model), batch, kl=o.KL(0.1, **clamp))) == ["kl_clamp"]


def test_entries_that_cannot_be_what_they_claim(model):
    actor, batch = hand_written(model), sample(model)
    assert list(checks(actor, batch.copy().set("ref_log_prob", batch["old_log_prob"].exp()))) == [
        "positive_log_prob"
    ]
    assert "mask_values" in checks(
        actor, batch.copy().set("token_mask", batch["token_mask"] | ~batch["attention_mask"])
    )
    rewards = torch.zeros(batch["tokens"].shape)
    rewards[:, 0] = torch.rand(12)
    assert list(checks(actor, batch.set(("next", "reward"), rewards))) == ["lost_reward"]
