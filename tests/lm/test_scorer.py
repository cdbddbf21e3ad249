import copy
import math
import pickle

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from objectives import Tokens, grpo
from objectives.lm import TokenScorer, _calls
from tests.lm.models import ARCHITECTURES, rows, scored_one_by_one, tiny_model, tokens_run, uneven_rows

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def gradients(model, scores):
    pull = torch.linspace(-1, 2, scores["log_prob"].numel()).view_as(scores["log_prob"])
    total = (pull * scores["log_prob"] + 0.3 * scores["entropy"]).sum()
    return torch.autograd.grad(
        total, [p for p in model.parameters() if p.requires_grad], materialize_grads=True
    )


def model_with_logits(logits):
    """It gives these logits at every position."""
    model = tiny_model("head with a bias")
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.fill_(-1e4)[10 : 10 + len(logits)] = torch.tensor(logits)
    return model


@pytest.mark.parametrize("share_prompts", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scores_and_gradients_equal_those_of_each_row_alone(architecture, share_prompts):
    model = tiny_model(architecture)
    found = TokenScorer(model, temperature=0.7, entropy=True, share_prompts=share_prompts)(uneven_rows())
    found_gradients = gradients(model, found)
    expected = scored_one_by_one(model, uneven_rows(), temperature=0.7)

    assert_close(found["log_prob"], expected["log_prob"], **CLOSE)
    assert_close(found["entropy"], expected["entropy"], **CLOSE)
    assert_close(found_gradients, gradients(model, expected), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("architecture", ["llama", "absolute positions", "soft-capped", "alibi", "lora"])
def test_each_prompt_runs_once_whatever_the_order_and_padding(architecture):
    scorer = TokenScorer(tiny_model(architecture))
    shapes = tokens_run(scorer.model)
    scorer(rows("..3456ab", "78934c..", "3456de..", ".78934fg", ".3456h.."))
    assert shapes == [(2, 4), (5, 2)]


@pytest.mark.parametrize(("share", "calls"), [(True, [(2, 2), (3, 2), (1, 40)]), (False, [(3, 4), (1, 42)])])
def test_a_long_answer_pads_no_short_one(share, calls):
    scorer = TokenScorer(tiny_model(), share_prompts=share)
    shapes = tokens_run(scorer.model)
    scorer(rows(*(picture.ljust(43, ".") for picture in ("345a", "345" + "b" * 40, "78cd", "345ef"))))
    assert shapes == calls


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_answers_that_run_apart_give_the_gradient_of_each_alone(architecture, monkeypatch):
    monkeypatch.setattr(_calls, "_CPU_CALL", 1)
    model, batch = tiny_model(architecture), uneven_rows()
    found = gradients(model, TokenScorer(model, entropy=True)(batch.clone()))
    assert_close(found, gradients(model, scored_one_by_one(model, batch)), atol=2e-3, rtol=2e-3)


def test_a_model_under_zero_3_is_called_once_on_every_rank():
    scorer = TokenScorer(tiny_model())
    next(scorer.model.parameters()).ds_id = 0
    shapes = tokens_run(scorer.model)
    scorer(rows("345" + "b" * 80, "34a".ljust(83, ".")))
    assert shapes == [(2, 82)]


@pytest.mark.parametrize(
    ("architecture", "logits"), [("llama", 0), ("head with a bias", 0), ("scaled", 0), ("soft-capped", 3)]
)
def test_a_plain_head_builds_no_logits_and_another_only_the_chosen_ones(architecture, logits, monkeypatch):
    scorer, built = TokenScorer(tiny_model(architecture)), []
    linear = torch.nn.functional.linear

    def counting_linear(hidden, weight, bias=None):
        built.append(hidden.shape[:-1].numel() if weight is scorer.model.lm_head.weight else 0)
        return linear(hidden, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", counting_linear)
    scorer(rows("3456ab", "3456c."))
    assert sum(built) == logits


def test_a_head_that_the_user_hooked_is_respected():
    model = tiny_model()
    scorer = TokenScorer(model)
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 1.01)
    found = scorer(uneven_rows())
    assert_close(found["log_prob"], scored_one_by_one(model, uneven_rows())["log_prob"], **CLOSE)


def test_the_models_modes_and_the_random_state_are_left_as_found():
    model = tiny_model()
    model.model.layers[0].eval()
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    TokenScorer(model)(uneven_rows())
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("architecture", ["llama", "dropout in the layer"])
def test_gradient_checkpointing_stays_on_and_replays_without_dropout(architecture):
    model = tiny_model(architecture)
    scorer = TokenScorer(model, entropy=True)
    expected = gradients(model, scorer(uneven_rows()))
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    calls = []
    model.get_decoder().layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(gradients(model, scorer(uneven_rows())), expected, **CLOSE)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("settings", "log_prob"),
    [
        ({"temperature": 0.5}, -2.1429),
        ({"top_p": 0.9}, -1.3133),
        ({"top_k": 2}, -1.3133),
        ({"top_p": 0.95}, -1.4076),
        ({"top_p": 1.0, "top_k": 1000}, -1.4076),
        ({"top_p": 0.9, "temperature": 0.5}, -math.log(1 + math.e**2)),
    ],
)
def test_sampling_settings_are_applied_when_scoring(settings, log_prob):
    batch = TokenScorer(model_with_logits([2.0, 1.0, 0.0]), **settings)(rows("3b"))
    assert batch["log_prob"][0].tolist() == pytest.approx([0, log_prob], abs=1e-4)


def test_a_token_that_has_left_the_top_k_keeps_a_finite_score_and_gradient():
    model = model_with_logits([2.0, 1.0, 0.0])
    batch = TokenScorer(model, top_k=1, entropy=True)(rows("3c"))
    assert batch["log_prob"][0, 1].item() == pytest.approx(-math.log(1 + math.e**2))
    assert all(gradient.isfinite().all() for gradient in gradients(model, batch))


def test_the_temperature_can_be_changed():
    scorer = TokenScorer(model_with_logits([2.0, 1.0, 0.0]))
    scorer.temperature = 0.5
    assert scorer(rows("3b"))["log_prob"][0, 1].item() == pytest.approx(-2.1429, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}], ids=["from hidden states", "from logits"])
def test_a_bfloat16_model_is_scored_in_float32(settings):
    scorer = TokenScorer(model_with_logits([8.0, 7.5, -4.25]).bfloat16(), **settings)
    assert scorer(rows("3c"))["log_prob"][0, 1].item() == pytest.approx(-12.7241, abs=1e-4)


@pytest.mark.parametrize("padding", [0, -100, 10**6])
def test_what_stands_in_the_padding_changes_nothing(padding):
    scorer, pictures = TokenScorer(tiny_model()), ("..34ab.", "34.5c..")
    assert_close(scorer(rows(*pictures, padding=padding))["log_prob"], scorer(rows(*pictures))["log_prob"])


@pytest.mark.parametrize("pictures", [("345", "..."), (".",), ("",)])
@pytest.mark.parametrize("architecture", ["llama", "soft-capped", "state space"])
def test_with_nothing_chosen_every_parameter_gets_a_zero_gradient(architecture, pictures):
    model, batch = tiny_model(architecture), rows(*pictures).apply(torch.Tensor.long)
    TokenScorer(model)(batch)["log_prob"].sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_keys_follow_the_layout_and_entropy_is_written_only_on_request():
    scorer = TokenScorer(tiny_model(), layout=Tokens(tokens=("text", "ids"), log_prob="live"))
    batch = scorer(rows("34ab").rename_key_("tokens", ("text", "ids")))
    assert scorer.out_keys == ["live"]
    assert set(batch.keys()) == {"text", "attention_mask", "token_mask", "live"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda scorer: pickle.loads(pickle.dumps(scorer))])
def test_a_copy_scores_with_its_own_weights(duplicate):
    scorer = TokenScorer(tiny_model())
    expected, frozen = scorer(uneven_rows())["log_prob"], duplicate(scorer)
    torch.nn.init.zeros_(scorer.model.lm_head.weight)
    assert_close(frozen(uneven_rows())["log_prob"], expected)


def test_an_entry_that_may_be_absent_is_not_blamed_for_an_error():
    with pytest.raises(ValueError, match="outside the vocabulary"):
        grpo(TokenScorer(tiny_model()))(rows("34z").set("advantage", torch.ones(1)))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda b: b.exclude("token_mask"), KeyError, '"token_mask" is not in the batch'),
        (lambda b: b.set("token_mask", b["token_mask"][:, 1:]), ValueError, r"shape \[1, 4\].* \[1, 5\]"),
        (lambda b: b.set("token_mask", b["attention_mask"]), ValueError, "row 0, position 0"),
        (lambda b: b.set("token_mask", ~b["attention_mask"]), ValueError, "row 0, position 4"),
        (lambda b: b.set("tokens", b["tokens"].float()), ValueError, "integer token ids"),
        (lambda b: b.set("tokens", b["tokens"] + 100), ValueError, "outside the vocabulary"),
        (lambda b: b.set_non_tensor("tokens", "text"), ValueError, "must be a tensor"),
        (lambda b: b.unsqueeze(1), ValueError, r"reshape\(-1\)"),
        (lambda b: b.to("meta"), ValueError, "is on meta, but the model is on cpu"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(spoil, error, message):
    with pytest.raises(error, match=message):
        TokenScorer(tiny_model())(spoil(rows("34ab.")))


@pytest.mark.parametrize(("name", "value"), [("temperature", 0), ("top_k", 0), ("top_p", 0), ("top_p", 1.5)])
def test_a_bad_sampling_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        TokenScorer(tiny_model(), **{name: value})


def test_a_model_without_a_language_head_is_refused():
    for model in (hf.AutoModel.from_config(tiny_model().config), torch.nn.Linear(1, 1), "a name"):
        with pytest.raises(ValueError, match="AutoModelForCausalLM"):
            TokenScorer(model)


def test_a_model_that_sees_later_tokens_is_refused():
    model = tiny_model("offset positions")
    model.config.is_decoder = False
    encoder = type(model)(model.config)
    encoder.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="not causal"):
        TokenScorer(encoder)
