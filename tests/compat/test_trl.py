"""Our subclass of TRL's trainer against TRL's own, by the gradient of each optimizer step."""

import json
import math
import runpy
import sys

import pytest

pytest.importorskip("trl")

import torch
import transformers as hf
import trl
from datasets import Dataset
from torch.distributions import Categorical

import objectives as o
from objectives.compat.trl import GRPOTrainer
from tests.actors import build_tokens
from tests.lm.models import END, VOCABULARY, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = Dataset.from_dict({"prompt": ["1+2=", "31+4=", "5=", "2+2+2=", "7+1=", "9?", "4 4", "a+b="]})
LENGTH = 6


def reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def model(kind=hf.LlamaConfig, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"vocab_size": VOCABULARY, "eos_token_id": END, "pad_token_id": END}
    found = hf.AutoModelForCausalLM.from_config(kind(**sizes, **ends, num_key_value_heads=1, **more))
    with torch.no_grad():  # the end token comes often, so that lengths differ
        found.model.embed_tokens.weight[:, 0] = 0.05
        found.lm_head.weight.mul_(5)[END, 0] = 0.7
    return found


class Gradients(list, hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model().save_pretrained(path / "llama")
    model(hf.MixtralConfig, num_local_experts=3, router_aux_loss_coef=0.5).save_pretrained(path / "experts")
    return path


def trainer(folder, objective=None, name="llama", rollout_func=None, **settings):
    defaults = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_steps": 1,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.02,
        "max_grad_norm": 0,
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "max_completion_length": LENGTH,
        "temperature": 0.8,
    }
    args = trl.GRPOConfig(str(folder / "run"), **defaults | settings)
    kind, ours = (trl.GRPOTrainer, {}) if objective is None else (GRPOTrainer, {"objective": objective})
    options = {"processing_class": tiny_tokenizer(), "rollout_func": rollout_func, **ours}
    return kind(str(folder / name), reward, args, PROMPTS, **options)


def gradients(made):
    made.add_callback(found := Gradients())
    made.train()
    assert len(found) == 2
    assert all(gradient.norm() > 1e-3 for gradient in found)
    return list(found)


def assert_same_training(folder, objective, prepare=lambda made: made, **settings):
    found = gradients(ours := prepare(trainer(folder, objective, **settings)))
    wanted = gradients(theirs := prepare(trainer(folder, **settings)))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-6)
    return ours, theirs


def with_inputs(change):
    """Edits each generation batch, as a sampler or a tool loop that is not installed here would."""

    def prepare(made):
        generate = made._generate_and_score_completions
        made._generate_and_score_completions = lambda batch: change(generate(batch))
        return made

    return prepare


def loss_of(*terms, **options):
    return o.Objective(None, terms=terms, layout=o.Tokens(), **options)


PRESETS = {
    "grpo": lambda **kl: o.grpo(None, reduction="sequence_mean", **kl),
    "dapo": lambda **kl: o.dapo(None, clip=0.2, **kl),
    "dr_grpo": lambda **kl: o.dr_grpo(None, length=LENGTH, **kl),
}
SCHEDULES = {
    "on policy": {},
    "two passes": {"num_iterations": 2},
    "two updates from a batch": {"steps_per_generation": 4},
    "two batches for an update": {"steps_per_generation": 1},
    "emptied rows": {"mask_truncated_completions": True},
}


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        *(("grpo", each) for each in ("two passes", "emptied rows")),
        *(("dapo", each) for each in ("on policy", "two updates from a batch", "two batches for an update")),
        *(("dr_grpo", each) for each in ("two updates from a batch", "emptied rows")),
    ],
)
def test_a_preset_with_a_kl_has_trls_gradient(folder, name, schedule):
    settings = {"loss_type": name, "beta": 0.3, "use_bias_correction_kl": False, **SCHEDULES[schedule]}
    assert_same_training(folder, PRESETS[name](kl=o.KL(0.3)), **settings)


def test_trls_default_kl_is_the_weighted_one_and_the_logs_agree(folder):
    loss = loss_of(o.PolicyTerm(o.Clip(0.2)), o.KLTerm(o.KL(0.3), weighted=True))
    both = assert_same_training(folder, loss, beta=0.3, num_iterations=2, gradient_accumulation_steps=1)
    found, wanted = (made.state.log_history[1] for made in both)
    assert found["kl"] > 1e-4
    assert set(loss.out_keys) - set(found) == {"total"}
    for name in ("loss", "kl", "entropy"):
        assert found[name] == pytest.approx(wanted[name], rel=1e-3)
    found, wanted = (hf.set_seed(0) or made.evaluate(PROMPTS) for made in both)
    for name in ("eval_loss", "eval_kl", "eval_entropy"):
        assert found[name] == pytest.approx(wanted[name], rel=1e-3)


def test_a_custom_surrogate_trains_and_its_metric_is_that_of_the_whole_step(folder):
    def cispo(step):
        gain = step.ratio.detach().clamp_max(1.05) * step.advantage * step.log_prob
        return o.Surrogate(gain, metrics={"tokens": o.Sum(torch.ones_like(gain))})

    settings = {"loss_type": "cispo", "epsilon_high": 1.05, "num_iterations": 2}
    log = assert_same_training(folder, loss_of(o.PolicyTerm(cispo)), **settings)[0].state.log_history[0]
    assert log["tokens"] == log["num_valid"] == 8 * log["completions/mean_length"] < 8 * LENGTH


def test_the_entropy_bonus_and_the_experts_balance_loss_are_kept(folder):
    loss = loss_of(o.PolicyTerm(o.Clip(0.2)), o.EntropyTerm(0.2))
    assert_same_training(folder, loss, entropy_coef=0.2, gradient_accumulation_steps=1)
    ours, theirs = assert_same_training(folder, o.grpo(None), name="experts")
    assert ours.state.log_history[0]["aux_loss"] == pytest.approx(theirs.state.log_history[0]["aux_loss"])


def test_the_off_policy_mask_is_trls(folder):
    loss = o.grpo(None, correction=o.OffPolicyMask(0.0))
    assert_same_training(folder, loss, off_policy_mask_threshold=0.0, num_iterations=2)


def rollout(prompts, made):
    """A sampler that agrees with the model on the even rows, and on the odd ones is 1 nat too sure."""
    prompt_ids, answers, log_probs = made.processing_class(prompts)["input_ids"], [], []
    for row, prompt in enumerate(prompt_ids):
        answers.append(answer := torch.randint(VOCABULARY, (2 + row % 3,)).tolist())
        logits = made.model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        scores = Categorical(logits=logits / made.args.temperature).log_prob(torch.tensor(answer))
        log_probs.append((scores + row % 2).tolist())
    return {"prompt_ids": prompt_ids, "completion_ids": answers, "logprobs": log_probs}


def test_with_a_rollout_func_the_off_policy_mask_is_against_its_log_probs(folder):
    settings = {"off_policy_mask_threshold": 0.5, "rollout_func": rollout}
    loss = o.grpo(None, correction=o.OffPolicyMask(0.5, against="generation"))
    assert_same_training(folder, loss, **settings)
    with pytest.raises(ValueError, match="against='generation'"):
        trainer(folder, o.grpo(None, correction=o.OffPolicyMask(0.5)), **settings)


def test_log_prob_error_drops_the_rows_on_which_the_sampler_is_wrong(folder):
    seen = []
    made = trainer(folder, o.grpo(None, filters=[o.LogProbError(2.0)]), rollout_func=rollout)
    gradients(with_inputs(lambda inputs: seen.append(inputs) or inputs)(made))
    log, lengths = made.state.log_history[0], seen[0]["completion_mask"].sum(1)
    rewards = reward(
        [ids[:length].tolist() for ids, length in zip(seen[0]["completion_ids"], lengths, strict=True)]
    )
    assert (log["num_masked_seqs"], log["num_valid"]) == (4, lengths[::2].sum())
    assert log["max_seq_mult_prob_error"] == pytest.approx(math.e, rel=1e-4)
    assert seen[0]["rewards"].tolist() == rewards


def test_an_adaptive_kl_moves_once_for_each_generation_batch_and_is_resumed(folder):
    def make():
        loss = o.grpo(None, kl=o.KL(0.4, adapt=o.Band(100.0)))
        return trainer(
            folder, loss, beta=0.4, num_iterations=2, max_steps=4, save_strategy="steps", save_steps=2
        )

    (whole := make()).train()
    assert [log["kl_coef"] for log in whole.state.log_history[:4]] == pytest.approx([0.4, 0.4, 0.2, 0.2])
    assert json.loads((folder / "run/checkpoint-2/kl_coefs.json").read_text()) == {"kl": 0.2}
    (resumed := make()).train(str(folder / "run/checkpoint-2"))
    assert resumed.objective.terms["kl"].coef == whole.objective.terms["kl"].coef == 0.1


@pytest.mark.parametrize("mode", ["sequence_mask", "token_truncate"])
def test_tool_output_and_the_samplers_correction_are_trls(folder, mode):
    def sample(inputs):
        noise = torch.randn(inputs["completion_ids"].shape)
        sampled = (inputs["old_per_token_logps"] + 0.6 * noise).masked_fill(noise > 1, math.nan)
        tool_mask = (noise.abs() > 0.2).long()
        count = (tool_mask * inputs["completion_mask"]).sum()
        return inputs | {
            "sampling_per_token_logps": sampled,
            "tool_mask": tool_mask,
            "num_items_in_batch": count,
        }

    def prepare(made):
        def compute_loss(*args, **options):
            made.use_vllm = True
            loss = type(made).compute_loss(made, *args, **options)
            made.use_vllm = False
            return loss

        made.compute_loss = compute_loss
        return with_inputs(sample)(made)

    level, how = mode.replace("token", "action").split("_")
    loss = o.grpo(None, correction=o.Correction(level=level, mode=how, max_weight=1.5))
    settings = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.5}
    assert_same_training(folder, loss, prepare, num_iterations=2, **settings)


def test_what_else_trl_scores_with_reaches_the_model(folder):
    def truncated(inputs):
        ids = inputs["completion_ids"]
        return inputs | {"sampling_mask": torch.stack([ids, (ids + 1) % VOCABULARY], -1)}

    assert_same_training(folder, o.grpo(None), with_inputs(truncated))


@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_filtered_rows_leave_the_denominators_of_the_whole_step(folder, reduction):
    loss = o.grpo(None, reduction=reduction)
    loss.filters = [lambda view, valid: o.FilterOutput(view.number("advantage") > 0)]
    seen = []
    made = with_inputs(lambda inputs: seen.append(inputs) or inputs)(trainer(folder, loss))
    start = hf.AutoModelForCausalLM.from_pretrained(folder / "llama")
    found, inputs = gradients(made)[0], seen[0]

    tokens, real = (torch.cat([inputs[f"prompt_{k}"], inputs[f"completion_{k}"]], 1) for k in ("ids", "mask"))
    answers = inputs["completion_ids"]
    logits = start(tokens, attention_mask=real).logits[:, -answers.shape[1] - 1 : -1] / made.args.temperature
    batch = made.to_batch(inputs).set("log_prob", Categorical(logits=logits).log_prob(answers))
    batch = batch.set("old_log_prob", batch["log_prob"].detach())[batch["advantage"] > 0]
    assert 0 < len(batch) < 8
    wanted = torch.autograd.grad(o.grpo(None, reduction=reduction)(batch)["total"], list(start.parameters()))
    torch.testing.assert_close(found, torch.cat([each.flatten() for each in wanted]))


REFUSED = {
    "no objective": (o.Clip, {}, "must be an Objective"),
    "steps": (lambda: o.ppo(None, None), {}, "layout must be Tokens"),
    "an actor": (lambda: o.grpo(build_tokens().actor), {}, "has an actor"),
    "a critic": (lambda: loss_of(o.ValueTerm(build_tokens().critic)), {}, "trains only its model"),
    "no reference": (lambda: o.grpo(None, kl=o.KL(0.1)), {}, "Set beta"),
    "no KL": (lambda: o.grpo(None), {"beta": 0.1}, r"kl=KL\(0.1\)"),
    "another KL": (lambda: o.grpo(None, kl=o.KL(0.2)), {"beta": 0.1}, "beta=0.1 would be lost"),
    "bonus": (lambda: o.grpo(None), {"entropy_coef": 0.1}, r"EntropyTerm\(0.1\)"),
    "adaptive": (lambda: o.grpo(None), {"use_adaptive_entropy": True}, "use_adaptive_entropy"),
    "quantile": (lambda: o.grpo(None), {"top_entropy_quantile": 0.2}, "top_entropy_quantile"),
    "mask": (lambda: o.grpo(None), {"off_policy_mask_threshold": 0.5}, r"OffPolicyMask\(threshold=0.5"),
    "sampler": (
        lambda: o.grpo(None, correction=o.Correction()),
        {"use_vllm": True},
        r"Correction\(level='sequence', mode='mask', min_weight=None, max_weight=3.0\)",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_lost_is_refused_before_the_model_loads(tmp_path, name):
    objective, settings, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path, objective(), **settings)


def test_an_objective_that_is_replaced_is_checked_too(folder):
    made = trainer(folder, o.grpo(None, kl=o.KL(0.1)), beta=0.1)
    made.objective = o.grpo(None)
    with pytest.raises(ValueError, match="would be lost"):
        made.train()


def test_the_settings_that_the_objective_replaces_are_named(folder):
    with pytest.warns(UserWarning, match="takes the place of loss_type, epsilon_high in args"):
        trainer(folder, o.grpo(None), loss_type="bnpo", epsilon_high=0.3)


def test_without_trl_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ModuleNotFoundError, match='the "trl" extra'):
        runpy.run_path(sys.modules[GRPOTrainer.__module__].__file__)
