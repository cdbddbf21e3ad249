"""Behaviours that must survive the whole way: environment, collector, advantages, replay buffer, loss."""

import itertools

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer

from objectives import (
    KL,
    Clip,
    Drop,
    EntropyTerm,
    GroupAdvantage,
    KLTerm,
    LogProbError,
    Objective,
    PolicyTerm,
    ReinforcePlusPlus,
    Rescore,
    TokenGAE,
    Tokens,
    grpo,
)
from objectives.lm import TokenSampler, TokenScorer
from objectives.testing import check_laws
from objectives_envs.text import Example, TextEnv
from tests.lm.models import tiny_model, tiny_tokenizer
from tests.versions import Collector

LAYOUT = Tokens(mask=("next", "rewarded"))
ROWS, END_TOKENS = 18, [2, 3, 4, 5, 6, 7]


def collect(scorer, rewards=(1.0, 0.0, 0.3, 1.0, 2.0), sampler=None, **options):
    """Three groups of six answers, with their old and reference log-probs."""
    examples, rewards = [Example(p) for p in ("1+1=", "20+3=", "4=")], itertools.cycle(rewards)
    sizes = {"prompts_per_batch": 3, "group_size": 6, "max_new_tokens": 4, "end_tokens": END_TOKENS}
    env = TextEnv(examples, tiny_tokenizer(), reward=lambda *_: next(rewards), **sizes, **options)
    policy = TokenSampler(sampler or scorer, max_new_tokens=4, end_tokens=END_TOKENS)
    rescore = TensorDictSequential(
        Rescore(scorer, layout=LAYOUT), Rescore(TokenScorer(tiny_model()), layout=LAYOUT, into="ref_log_prob")
    )
    collector = Collector(env, policy, frames_per_batch=ROWS, auto_register_policy_transforms=False)
    return rescore(next(iter(collector)).reshape(-1))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_a_collector_gives_new_answers_in_each_batch(use_buffers):
    sizes = {"prompts_per_batch": 1, "group_size": 2, "max_new_tokens": 4, "end_tokens": END_TOKENS}
    env = TextEnv([Example("3 4", "5"), Example("6 7 8", "9")], tiny_tokenizer(), **sizes)
    policy = TokenSampler(TokenScorer(tiny_model()), max_new_tokens=4, end_tokens=END_TOKENS)
    options = {"use_buffers": use_buffers, "auto_register_policy_transforms": False}
    for batch in Collector(env, policy, frames_per_batch=2, total_frames=6, **options):
        width = batch["prompt"].shape[-1]
        assert batch["token_mask"][..., width].all() and not batch["token_mask"][..., :width].any()


def through_buffer(batch):
    """The same rows, shuffled. `index` says where each one stood."""
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(ROWS), sampler=SamplerWithoutReplacement())
    buffer.extend(batch)
    return buffer.sample(ROWS)


def gradients(loss, batch):
    return torch.autograd.grad(loss(batch)["total"], list(loss.parameters()))


def standardised(rewards):
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)


@pytest.mark.parametrize("advantage", ["TokenGAE", "ReinforcePlusPlus"])
@pytest.mark.parametrize(
    ("estimator", "formula", "output_clamp"),
    [("k1", lambda d: -d, 0.4), ("k2", lambda d: d**2 / 2, 0.1), ("k3", lambda d: d.exp() - 1 - d, 0.2)],
)
@pytest.mark.parametrize("clamped", ["input", "output"])
def test_the_reward_side_kl_has_the_estimator_and_clamps_of_the_loss_side(
    advantage, estimator, formula, output_clamp, clamped
):
    scorer = TokenScorer(tiny_model())
    batch = collect(scorer)
    chosen, gap = batch["token_mask"], batch["ref_log_prob"] - batch["old_log_prob"]
    if clamped == "input":
        kl, penalty = KL(0.5, estimator=estimator, input_clamp=0.5), formula(gap.clamp(-0.5, 0.5))
    else:
        kl = KL(0.5, estimator=estimator, output_clamp=output_clamp)
        penalty = formula(gap).clamp(-output_clamp, output_clamp)
    assert 0 < (penalty != formula(gap))[chosen].float().mean() < 1

    critic = TensorDictModule(lambda tokens: torch.zeros(tokens.shape), ["tokens"], ["state_value"])
    modules = {
        "TokenGAE": TokenGAE(critic, gamma=1.0, lmbda=1.0, kl=kl, layout=LAYOUT),
        "ReinforcePlusPlus": ReinforcePlusPlus(kl=kl, layout=LAYOUT),
    }
    sample = through_buffer(modules[advantage](batch))

    returns = batch["next", "reward"] - 0.5 * penalty.flip(1).cumsum(1).flip(1)
    if advantage == "ReinforcePlusPlus":
        returns = (returns - returns[chosen].mean()) / returns[chosen].std()
    assert_close(sample["advantage"], (returns * chosen)[sample["index"]], atol=1e-4, rtol=1e-4)
    assert_close(grpo(scorer, kl=kl, layout=LAYOUT)(sample)["loss_kl"], 0.5 * penalty[chosen].mean())


def test_a_flagged_sample_counts_in_its_group_but_gives_no_gradient_through_any_term():
    scorer = TokenScorer(tiny_model(), entropy=True)
    batch = collect(scorer, mask_overlong=True)
    sample = through_buffer(GroupAdvantage(layout=LAYOUT)(batch))
    terms = [PolicyTerm(Clip(0.2)), KLTerm(KL(0.5)), EntropyTerm(0.1)]
    loss = Objective(scorer, terms=terms, layout=LAYOUT, filters=[Drop("mask_sample")])

    ended = (torch.isin(sample["tokens"], torch.tensor(END_TOKENS)) & sample["token_mask"]).any(1)
    assert 0 < loss(sample)["num_mask_sample_filtered"] == (~ended).sum() < ROWS
    assert loss(sample)["num_valid"] == sample["token_mask"][ended].sum()
    with_flagged = torch.cat([standardised(group) for group in batch["next", "reward"].view(3, 6)])
    assert_close(sample["advantage"].flatten(), with_flagged[sample["index"]])
    unfiltered = Objective(scorer, terms=terms, layout=LAYOUT)
    assert_close(gradients(loss, sample), gradients(unfiltered, sample[ended]), atol=1e-5, rtol=1e-4)


def test_a_sample_without_a_reward_is_out_of_its_groups_baseline():
    scorer = TokenScorer(tiny_model())
    batch = collect(scorer, rewards=(1.0, None, 3.0, float("nan"), 0.0, 0.0))
    sample = through_buffer(GroupAdvantage(scale=None, layout=LAYOUT)(batch))
    assert sample["advantage"].flatten()[sample["index"].argsort()].tolist() == [0, 0, 2, 0, -1, -1] * 3
    assert all(gradient.isfinite().all() for gradient in gradients(grpo(scorer, layout=LAYOUT), sample))


@pytest.mark.parametrize("threshold", [None, 1.25])
def test_sequences_on_which_sampler_and_trainer_disagree_are_measured_and_dropped(threshold):
    scorer = TokenScorer(tiny_model())
    batch = collect(scorer, sampler=TokenScorer(scorer.model, temperature=1.3), mask_overlong=True)
    sample = through_buffer(GroupAdvantage(layout=LAYOUT)(batch))
    loss = grpo(scorer, filters=[LogProbError(threshold)], layout=LAYOUT)
    out = loss(sample)

    chosen, gap = sample["token_mask"], sample["generation_log_prob"] - sample["old_log_prob"]
    error, seen = (gap.abs().exp() * chosen).sum(1) / chosen.sum(1), ~sample["next", "mask_sample"][:, 0]
    dropped = seen & (error > (threshold or torch.inf))
    for suffix, rows in (("", seen), ("_after_mask", seen & ~dropped)):
        for name in ("max", "mean", "min"):
            assert_close(out[f"{name}_seq_mult_prob_error{suffix}"], getattr(error[rows], name)())
    correct = (sample["next", "reward"][dropped] == 1).sum() / dropped.sum().clamp(min=1)
    assert out["num_masked_seqs"] == dropped.sum()
    assert_close(out["masked_correct_pct"], correct)
    assert not seen.all() and (threshold is None or 0 < correct < 1)
    expected = gradients(grpo(scorer, layout=LAYOUT), sample[~dropped])
    assert_close(gradients(loss, sample), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "soft-capped"])
def test_the_laws_hold_with_a_hugging_face_model_as_the_actor(architecture):
    scorer = TokenScorer(tiny_model(architecture))
    batch = GroupAdvantage()(collect(scorer, sampler=TokenScorer(scorer.model, temperature=1.3)))
    # Law 11 is about the loss's own code: the scorer does wait for the device, to find what it can skip.
    report = check_laws(grpo(scorer, kl=KL(0.1)), batch, laws=range(1, 11))
    assert not report.broken, report
