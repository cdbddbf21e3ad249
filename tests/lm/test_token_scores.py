import pytest
import torch
from torch.testing import assert_close

from objectives.functional import products, token_scores
from objectives.lm import score_tokens
from tests.lm.precision import errors, plainly, sliced
from tests.lm.watch import LargestTensor, ProductDtypes


@pytest.fixture(autouse=True)
def many_slices(monkeypatch):
    monkeypatch.setattr(token_scores, "_CPU_LOGITS", 1)


def inputs(dtype=torch.float64, vocabulary=700):
    hidden, weight, bias = torch.randn(3, 5, 8), torch.randn(vocabulary, 8), torch.randn(vocabulary)
    tokens, mask = torch.randint(vocabulary, (3, 5)), torch.rand(3, 5) < 0.6
    tokens[0, :4], mask[0, :4] = torch.tensor([0, 255, 256, vocabulary - 1]), True
    return [x.to(dtype).requires_grad_() for x in (hidden, weight, bias)], tokens, mask


@pytest.mark.parametrize("used", [["log_prob"], ["entropy"], ["log_prob", "entropy"]])
@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_values_and_gradients_equal_those_of_the_whole_softmax(used, temperature):
    (hidden, weight, bias), tokens, mask = inputs()
    scores = score_tokens(hidden, weight, tokens, mask=mask, temperature=temperature, entropy=True, bias=bias)
    policy = torch.distributions.Categorical(logits=(hidden @ weight.T + bias) / temperature)
    whole = {"log_prob": policy.log_prob(tokens) * mask, "entropy": policy.entropy() * mask}
    found, expected = [getattr(scores, name) for name in used], [whole[name] for name in used]
    pull = [torch.randn_like(value) for value in found]

    assert_close(found, expected)
    leaves = (hidden, weight, bias)
    assert_close(torch.autograd.grad(found, leaves, pull), torch.autograd.grad(expected, leaves, pull))


def test_a_frozen_head_still_passes_the_gradient_to_the_hidden_states():
    (hidden, weight, _), tokens, _ = inputs()
    assert score_tokens(hidden, weight, tokens).entropy is None
    assert torch.autograd.gradcheck(lambda h: score_tokens(h, weight.detach(), tokens).log_prob, hidden)


@pytest.mark.parametrize("anything_valid", [True, False])
def test_garbage_at_masked_positions_changes_nothing(anything_valid):
    (hidden, weight, _), tokens, mask = inputs()
    mask &= anything_valid

    def result(hidden, tokens):
        scores = score_tokens(hidden, weight, tokens, mask=mask, entropy=True)
        assert not scores.log_prob[~mask].any() and not scores.entropy[~mask].any()
        return scores.log_prob, torch.autograd.grad(
            (scores.log_prob + scores.entropy).sum(), (hidden, weight)
        )

    dirty = hidden.detach().masked_fill(~mask[..., None], torch.nan).requires_grad_()
    assert_close(result(dirty, tokens.masked_fill(~mask, -100)), result(hidden, tokens))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_half_precision_is_computed_in_float32_without_units_for_it(dtype, autocast, monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16_units", lambda: False)
    (hidden, weight, _), tokens, _ = inputs(dtype)
    with torch.autocast("cpu", enabled=autocast):
        found = score_tokens(hidden, weight, tokens).log_prob
        gradient = torch.autograd.grad(found.sum(), weight)
    expected = torch.distributions.Categorical(logits=hidden.double() @ weight.double().T).log_prob(tokens)
    assert_close(found, expected.float())
    assert_close(gradient, torch.autograd.grad(expected.sum(), weight))


@pytest.mark.parametrize(
    ("hidden", "weight", "autocast", "expected"),
    [
        (torch.bfloat16, torch.bfloat16, False, torch.bfloat16),
        (torch.float32, torch.bfloat16, True, torch.bfloat16),
        (torch.float32, torch.bfloat16, False, torch.float32),
        (torch.bfloat16, torch.float32, False, torch.float32),
        (torch.float32, torch.float32, True, torch.bfloat16),
        (torch.float16, torch.float16, False, torch.float32),
        (torch.float64, torch.bfloat16, True, torch.float64),
    ],
)
def test_bfloat16_units_multiply_bfloat16_weights(hidden, weight, autocast, expected, monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16_units", lambda: True)
    leaves, tokens, _ = inputs()
    with ProductDtypes() as seen:
        with torch.autocast("cpu", enabled=autocast):
            scores = score_tokens(leaves[0].to(hidden), leaves[1].to(weight), tokens, temperature=0.7)
        scores.log_prob.sum().backward()
    assert seen.dtypes == {expected} and scores.log_prob.itemsize >= 4


def test_float32_weights_under_autocast_are_no_further_from_float64_than_the_models_own_head(monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16_units", lambda: True)
    hidden, weight = torch.randn(64, 32), torch.randn(600, 32, requires_grad=True)
    tokens = (hidden @ weight.T).softmax(1).multinomial(1)

    def own(hidden, weight):
        logits = hidden @ weight.T
        return logits.log_softmax(1, dtype=hidden.dtype).gather(1, tokens)[:, 0]

    with torch.autocast("cpu"):
        found = [score_tokens(hidden, weight, tokens[:, 0]).log_prob, own(hidden, weight)]
    exact, ours, theirs = (
        (each, *torch.autograd.grad(each.sum(), weight))
        for each in (own(hidden.double(), weight.double()), *found)
    )
    for right, mine, peer in zip(exact, ours, theirs, strict=True):
        assert (mine - right).norm() < (peer - right).norm()


@pytest.mark.parametrize("units", [False, True])
@pytest.mark.parametrize("sharpness", [0.3, 3.0])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_bfloat16_is_no_further_from_float64_than_trl(units, sharpness, temperature, monkeypatch):
    trl = pytest.importorskip("trl.trainer.utils")
    monkeypatch.setattr(products, "has_bfloat16_units", lambda: units)

    def peer(hidden, weight, tokens, temperature):
        return trl.selective_log_softmax(hidden @ weight.T / temperature, tokens)

    ours, theirs = errors([sliced, peer], sharpness=sharpness, temperature=temperature)
    assert (ours <= theirs).all() and (ours < 0.03).all()


def test_without_units_bfloat16_is_nearer_than_the_models_own_head(monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16_units", lambda: False)
    ours, own = errors([sliced, plainly])
    assert ours[0] < own[0] / 100


def test_bfloat16_logits_give_the_float32_log_prob():
    weight = torch.tensor([[8.0], [7.5], [-4.25]], dtype=torch.bfloat16)
    scores = score_tokens(torch.ones(1, 1, dtype=torch.bfloat16), weight, torch.tensor([2]))
    assert scores.log_prob.item() == pytest.approx(-12.7241, abs=1e-4)


def test_huge_logits_stay_finite():
    (hidden, weight, _), tokens, _ = inputs(torch.float32)
    scores = score_tokens(hidden * 1e4, weight, tokens, entropy=True)
    gradients = torch.autograd.grad((scores.log_prob + scores.entropy).sum(), (hidden, weight))
    assert all(value.isfinite().all() for value in (scores.log_prob, scores.entropy, *gradients))


def test_a_token_that_the_bias_forbids_adds_no_entropy():
    hidden, bias = torch.ones(1, 2, requires_grad=True), torch.tensor([0, 0, -torch.inf])
    scores = score_tokens(hidden, torch.ones(3, 2), torch.tensor([0]), bias=bias, entropy=True)
    assert (scores.entropy.item(), scores.log_prob.item()) == pytest.approx((0.6931, -0.6931), abs=1e-4)
    assert torch.autograd.grad(scores.entropy + scores.log_prob, hidden)[0].isfinite().all()


@pytest.mark.parametrize(
    ("where", "shift"),
    [
        (slice(None), -1000.0),
        (slice(None), 1000.0),
        (slice(0, 600), -torch.inf),
        (slice(100, 690), -torch.inf),
        (slice(0, 600), torch.finfo(torch.float32).min),
    ],
)
def test_far_and_forbidden_logits_score_as_in_float64(where, shift):
    (hidden, weight, bias), _, _ = inputs(torch.float32)
    bias.data[where] += shift
    tokens, leaves = torch.randint(690, 700, (3, 5)), (hidden, weight, bias)
    scores = score_tokens(hidden, weight, tokens, bias=bias, entropy=True)
    allowed = bias > -1e30
    log_probs = (hidden.double() @ weight[allowed].double().T + bias[allowed]).log_softmax(2)
    log_prob = log_probs[..., -10:].gather(2, tokens[..., None] - 690)[..., 0]
    entropy = -(log_probs.exp() * log_probs).sum(2)

    assert_close((scores.log_prob, scores.entropy), (log_prob.float(), entropy.float()), atol=1e-3, rtol=0)
    found = torch.autograd.grad((scores.log_prob + 3 * scores.entropy).sum(), leaves)
    assert_close(found, torch.autograd.grad((log_prob + 3 * entropy).sum(), leaves), atol=3e-3, rtol=0)


def test_a_certain_token_has_a_log_prob_of_exactly_zero():
    hidden, weight = 100 * torch.randn(50, 64), torch.randn(700, 64)
    log_prob = score_tokens(hidden, weight, (hidden @ weight.T).argmax(1)).log_prob
    assert log_prob.max() == 0


def test_the_logits_are_never_held_whole():
    hidden, weight = torch.randn(100, 2, requires_grad=True), torch.randn(10_000, 2, requires_grad=True)
    with LargestTensor() as largest:
        scores = score_tokens(hidden, weight, torch.zeros(100, dtype=torch.long), entropy=True)
        (scores.log_prob + scores.entropy).sum().backward()
    assert 0 < largest.size < 100 * 10_000 / 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"temperature": 0.0}, "temperature must be above 0"),
        ({"temperature": -1.0}, "temperature must be above 0"),
        ({"temperature": float("nan")}, "temperature must be above 0"),
        ({"hidden": torch.zeros(2, 3, 8)}, r"tokens has shape \[2, 4\], but hidden has shape \[2, 3, 8\]"),
        ({"mask": torch.ones(2, 5)}, r"mask has shape \[2, 5\], but hidden has shape \[2, 4, 8\]"),
        ({"weight": torch.zeros(8, 10)}, r"as \[vocabulary, 8\]"),
        ({"bias": torch.zeros(3)}, r"bias has shape \[3\]"),
        ({"tokens": torch.zeros(2, 4)}, "integer ids"),
        ({"tokens": torch.full((2, 4), -100)}, "-100 is outside the vocabulary of 10"),
        ({"tokens": torch.full((2, 4), 10)}, "10 is outside the vocabulary of 10"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    good = {"hidden": torch.zeros(2, 4, 8), "weight": torch.zeros(10, 8), "tokens": torch.ones(2, 4).long()}
    with pytest.raises(ValueError, match=message):
        score_tokens(**{**good, **change})
