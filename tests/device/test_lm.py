"""Language models on a device, in full and in half precision."""

import copy

import pytest
import torch
from torch.testing import assert_close

from objectives import Rescore, accumulate, grpo, pack
from objectives.functional import products, token_scores
from objectives.lm import TokenSampler, TokenScorer, score_tokens
from tests.lm.models import prompts, scored_one_by_one, tiny_model, uneven_rows
from tests.lm.precision import errors, plainly, sliced
from tests.lm.watch import ProductDtypes


@pytest.fixture(autouse=True)
def many_slices(monkeypatch):
    monkeypatch.setattr(token_scores, "_ACCELERATOR_LOGITS", 1)


@pytest.mark.parametrize("name", ["llama", "head with a bias", "soft-capped", "state space", "lora"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_model_gets_the_gradient_that_it_gets_on_the_cpu(device, name, packed):
    scorer = TokenScorer(tiny_model(name), entropy=True)
    batch = Rescore(scorer)(uneven_rows())
    batch["advantage"] = torch.randn(len(batch), 1).expand(batch["tokens"].shape)
    batch = pack(batch, max_tokens=24) if packed else batch
    here, there = grpo(scorer), grpo(TokenScorer(copy.deepcopy(scorer.model).to(device), entropy=True))
    accumulate(here, batch)
    accumulate(there, batch.to(device), micro_batch_size=2)
    found, expected = ([w.grad.cpu() for w in x.parameters() if w.requires_grad] for x in (there, here))
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.9, "temperature": 0.7}])
def test_samples_have_the_log_probs_that_the_scorer_gives(device, settings):
    model = tiny_model()
    scorer = TokenScorer(copy.deepcopy(model).to(device), **settings)
    sampler = TokenSampler(scorer, max_new_tokens=6, generator=torch.Generator(device).manual_seed(0))
    batch = scorer(sampler(prompts("345", ".78", "345", "..9").to(device))).cpu()
    assert_close(batch["generation_log_prob"], batch["log_prob"], rtol=1e-3, atol=1e-4)
    if not settings:
        assert_close(batch["log_prob"], scored_one_by_one(model, batch)["log_prob"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_product_is_upcast(device, dtype):
    hidden, weight = (torch.randn(n, 8, dtype=dtype, device=device, requires_grad=True) for n in (5, 700))
    tokens, bias = torch.arange(5, device=device), torch.randn(700, dtype=dtype, device=device)
    with ProductDtypes() as seen:
        scores = score_tokens(hidden, weight, tokens, temperature=0.7, entropy=True, bias=bias)
        (scores.log_prob + scores.entropy).sum().backward()
    assert seen.dtypes == {dtype}
    assert scores.log_prob.dtype == torch.float32 and weight.grad.dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_half_precision_products_are_summed_in_float32(device, dtype, temperature):
    ours, own = errors([sliced, plainly], dtype=dtype, device=device, temperature=temperature)
    assert ours[0] < 1e-5 and (ours < own).all()


def test_small_gradients_survive_float16(device):
    (ours,) = errors([sliced], dtype=torch.float16, device=device, sharpness=0.1, pull=1e-3)
    assert ours[1] < 2e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_nothing_to_score_or_to_learn(device, dtype):
    hidden, weight = (torch.randn(n, 8, dtype=dtype, device=device, requires_grad=True) for n in (5, 700))
    tokens = torch.arange(5, device=device)
    for mask in (tokens < 0, tokens < 3):
        (0 * score_tokens(hidden, weight, tokens, mask=mask).log_prob).sum().backward()
    assert not weight.grad.any() and not hidden.grad.any()


def test_a_device_that_rounds_its_products_is_nearer_than_the_models_head(device, monkeypatch):
    monkeypatch.setattr(products, "_has_wide_results", lambda *_: False)
    ours, own = errors([sliced, plainly], device=device)
    assert (ours < own).all()


class CoarseProducts(torch.overrides.TorchFunctionMode):
    """What TF32 does: products of matrices see ten bits of each number, and all other arithmetic all."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "mm", "addmm", "linear"):
            args = [x.half().float() if isinstance(x, torch.Tensor) and x.ndim == 2 else x for x in args]
        return func(*args, **kwargs or {})


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_a_log_prob_is_never_above_zero_under_tf32(device, tf32):
    hidden, weight = 3 * torch.randn(200, 64, device=device), torch.randn(700, 64, device=device)
    likeliest = (hidden @ weight.T).argmax(1)
    with CoarseProducts():
        coarse = score_tokens(hidden, weight, likeliest).log_prob
    assert not torch.equal(coarse, score_tokens(hidden, weight, likeliest).log_prob) or device.type == "cuda"
    assert coarse.max() <= 0 and score_tokens(hidden, weight, likeliest).log_prob.max() <= 0
