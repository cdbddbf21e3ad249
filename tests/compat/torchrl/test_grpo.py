"""The drop-ins for language models, against TorchRL's and against the formulas on one row at a time."""

import copy

import pytest
import torch
from tensordict import TensorDict, lazy_stack, set_list_to_stack
from torch.utils.data import DataLoader
from torchrl.collectors.llm import LLMCollector
from torchrl.data import LazyStackStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import StepCounter
from torchrl.envs.llm import ChatEnv
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives import llm as theirs

import objectives as o
from objectives import compat as ours
from objectives.testing import check_laws
from tests.tools import same

pytest.importorskip("transformers")
from tests.lm.models import END, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
LENGTHS = [(3, 5), (6, 1), (2, 3), (4, 4)]  # of each prompt and response
REFERENCE = ("next", "ref_log_probs", "full")
KLS = {"kl_to_ref_coeff": 0.3, "kl_to_inference_coeff": 0.2}


@pytest.fixture(autouse=True)
def lists_are_stacks():
    with set_list_to_stack(True):
        yield


@pytest.fixture
def model():
    return tiny_model(attention_dropout=0.0).double().eval()


def wrapped(model, **options):
    options = {"tokenizer": tiny_tokenizer(pad_token="<unk>"), "input_mode": "tokens", **options}
    return TransformersWrapper(model, generate=False, return_log_probs=True, **options)


def scores(model, tokens):
    """The log-prob and entropy at each token of one row. Nothing predicts the first."""
    table = model(tokens[None]).logits[0, :-1].log_softmax(-1)
    found = table.gather(-1, tokens[1:, None])[:, 0], -(table.exp() * table).sum(-1)
    return [torch.nn.functional.pad(x, (1, 0)) for x in found]


@torch.no_grad()
def ragged(model, drift=0.3, per_token=False):
    rows = []
    for prompt, response in LENGTHS:
        tokens = torch.randint(3, 23, (prompt + response,))
        old, reference = (scores(model, tokens)[0] + drift * torch.randn(len(tokens)) for _ in range(2))
        entries = {
            "tokens": {"prompt": tokens[:prompt], "response": tokens[prompt:], "full": tokens},
            ("masks", "all_attention_mask"): tokens > 0,
            ("masks", "all_assistant_mask"): torch.arange(len(tokens)) >= prompt,
            ("log_probs", "full"): old,
            REFERENCE: reference,
            "advantage": torch.randn(len(tokens) if per_token else 1, 1).double(),
        }
        rows.append(TensorDict(entries))
    return lazy_stack(rows)


def padded(batch):
    """As a wrapper with `pad_output=True` generates: the prompt on the left, the response on the right."""
    rows = []
    for row, (prompt, response) in zip(batch.unbind(0), LENGTHS, strict=True):
        sides = (6 - prompt, 5 - response)
        full = row.exclude("advantage").apply(lambda x, sides=sides: torch.nn.functional.pad(x, sides))
        tokens = full["tokens", "full"]
        full["tokens"].update({"prompt": tokens[:6], "response": tokens[6:]})
        rows.append(full.set("advantage", row["advantage"]))
    return torch.stack(rows)


def by_formula(model, batch, *, cispo=False, by_prompt=False, threshold=torch.inf, start=None):
    columns = []
    for row, (prompt, _) in zip(batch.unbind(0), LENGTHS, strict=True):
        live, entropy = scores(model, row["tokens", "full"])
        old, advantage = row["log_probs", "full"], row["advantage"][:, 0]
        ratio = (live - old).exp()
        held = ratio.clamp(0.8, 1.2)
        gain = held.detach() * advantage * live if cispo else (ratio * advantage).minimum(held * advantage)
        to_ref, to_old = ((x - live).exp() - 1 - (x - live) for x in (row[REFERENCE], old))
        each = {"loss_objective": -gain, "loss_entropy": -0.01 * entropy, "entropy": entropy}
        each |= {"loss_kl_to_ref": 0.3 * to_ref, "loss_kl_to_inference": 0.2 * to_old, "kl_to_ref": to_ref}
        each |= {
            "kl_to_inference": to_old,
            "kl_approx": old - live,
            "clip_fraction": (held != ratio).double(),
        }
        chosen = (torch.arange(len(live)) >= (start or prompt)) & (0.5 * (live - old) ** 2 <= threshold)
        columns.append({key: x[chosen].mean(0, True) if by_prompt else x[chosen] for key, x in each.items()})
    kept = [key for key in columns[0] if key.startswith("loss") or not by_prompt]
    return {key: torch.cat([each[key] for each in columns]).mean() for key in kept}


def gradients(model, out, keys):
    return torch.autograd.grad(sum(out.get(key).sum() for key in keys), list(model.parameters()))


def expect(model, out, expected):
    same({key: out.get(key) for key in expected}, expected, 1e-6)
    losses = [key for key in expected if key.startswith("loss")]
    same(gradients(model, out, losses), gradients(model, expected, losses), 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        ("GRPOLoss", {}, {}),
        ("DAPO", {"masking_strategy": "rlhf", "aggregation": "prompt_mean"}, {"by_prompt": True}),
        ("CISPOLoss", {}, {"cispo": True}),
        ("GRPOLoss", {"kl_mask_threshold": 0.04}, {"threshold": 0.04}),
        ("GRPOLoss", {"masking_strategy": "generic"}, {"start": 1}),
    ],
)
def test_every_output_is_a_mean_over_the_chosen_tokens(model, name, options, formula):
    batch = ragged(model)
    out = getattr(ours, name)(wrapped(model), **KLS, **options)(batch)
    assert type(out) is getattr(theirs, name).output_type
    expect(model, out, by_formula(model, batch, **formula))


@pytest.mark.parametrize(
    "form", ["padded", "ragged", "a ragged reference", "a bare reference", "NaN", "turns"]
)
def test_it_does_not_matter_how_rows_are_stored(model, form):
    rows = ragged(model, per_token=form == "ragged").exclude(("masks", "all_assistant_mask"))
    batch = padded(rows) if form in ("padded", "a ragged reference") else rows.clone()
    if form == "a ragged reference":
        batch = lazy_stack([x.copy().set(REFERENCE, y[REFERENCE]) for x, y in zip(batch, rows, strict=True)])
    for row, (prompt, _) in zip(batch.unbind(0), LENGTHS, strict=True):
        if form == "a bare reference":  # as KLRewardTransform writes it
            row[REFERENCE[:2]] = row[REFERENCE][:, None]
        if form == "NaN":  # as vLLM writes
            row["log_probs", "full"][:prompt] = torch.nan
    if form == "turns":  # as a collector yields
        batch = lazy_stack([batch[:2], batch[2:]])
    expect(model, ours.GRPOLoss(wrapped(model, pad_output=True), **KLS)(batch), by_formula(model, rows))


@pytest.mark.parametrize("aggregation", ["token_mean", "prompt_mean", "none"])
def test_the_policy_and_entropy_losses_are_torchrls(model, aggregation):
    batch, keys = ragged(model), ["loss_objective", "loss_entropy"]
    options = {"aggregation": aggregation, "clip_epsilon": (0.1, 0.3), "entropy_coeff": 0.5, **KLS}
    found, expected = (library.GRPOLoss(wrapped(model), **options)(batch) for library in (ours, theirs))
    assert set(found.keys()) == set(expected.keys())
    expect(model, found, {key: expected.get(key).squeeze(0) for key in keys} | {"ESS": expected.ESS})


def test_a_sum_is_a_sum_and_a_masked_row_is_absent(model):
    batch, loss = ragged(model), ours.GRPOLoss(wrapped(model), reduction="sum", **KLS)
    same(loss(batch).loss_kl_to_ref, 13 * by_formula(model, batch)["loss_kl_to_ref"], 1e-6)
    expected = loss(batch[:3]).to_tensordict(retain_none=False)
    batch["collector", "mask"] = torch.arange(4) < 3
    same(loss(batch).to_tensordict(retain_none=False), expected, 1e-6)


def shortened(key):
    def change(batch):
        batch[0].set(key, batch[0].get(key)[1:])
        return batch

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: batch.exclude("advantage"), '"advantage" is not in the batch'),
        (lambda batch: batch.exclude("log_probs"), "generate=False"),
        (lambda batch: batch.exclude("next"), "ref_log_probs"),
        (shortened(("log_probs", "full")), "have the lengths"),
        (shortened(("tokens", "full")), "pad_token"),
        (padded, "pad_output=True"),
    ],
)
def test_a_wrong_batch_is_refused_by_name_and_found_by_audit(model, change, message):
    loss, batch = ours.GRPOLoss(wrapped(model), **KLS), change(ragged(model))
    with pytest.raises((KeyError, ValueError), match=message):
        loss(batch)
    assert message in str(o.audit(loss, batch).findings[0].message)


def test_an_end_token_that_was_taken_for_padding_is_refused(model):
    batch = padded(ragged(model))
    loss = ours.GRPOLoss(wrapped(model, tokenizer=tiny_tokenizer(), pad_output=True))
    tokens = batch["tokens", "full"]
    tokens[tokens == 0] = END
    with pytest.raises(ValueError, match="pad_token"):
        loss(batch)
    tokens[range(4), [5 + response for _, response in LENGTHS]] = END  # now each answer shows its end
    assert loss(batch).loss_objective.isfinite()


def test_a_mask_without_any_token_is_refused(model):
    batch = ragged(model)
    for row in batch.unbind(0):
        row["tokens", "prompt"] = row["tokens", "full"]
    with pytest.raises(ValueError, match="marks no token"):
        ours.GRPOLoss(wrapped(model))(batch.exclude(("tokens", "response")))


class Bigram(torch.nn.Embedding):
    """An actor that is no wrapper of TorchRL's."""

    def get_dist(self, batch, logits_key):
        return LLMMaskedCategorical(
            self(batch["tokens", "full"].roll(1, -1)), batch["masks", "all_assistant_mask"]
        )


def test_any_module_with_get_dist_will_do_and_the_loss_compiles(model):
    batch, actor = padded(ragged(model)), Bigram(23, 23).double()
    found = torch.compile(ours.GRPOLoss(actor), backend="eager")(batch)
    expected = theirs.GRPOLoss(actor)(batch)
    expect(actor, found, {key: expected.get(key) for key in ("loss_objective", "loss_entropy")})


@pytest.mark.parametrize(
    "options", [{"clip_eps": 0.1}, {"aggregation": "mean"}, {"masking_strategy": "all"}, {"clip_value": 0.2}]
)
def test_an_option_that_torchrl_would_ignore_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ours.GRPOLoss(None, **options)


def test_settings_and_overrides_take_effect_or_are_refused(model):
    batch, loss = ragged(model), ours.GRPOLoss(wrapped(model), clip_epsilon=0.01)
    loss.clip_epsilon_low = loss.clip_epsilon_high = 0.2
    loss.kl_to_ref_coeff, loss.kl_to_inference_coeff = 0.3, 0.2
    expect(model, loss(batch), by_formula(model, batch))
    with pytest.raises(AttributeError, match="clip_epsilon"):
        loss.clip_epsilon = 0.1
    mine = type("Mine", (ours.GRPOLoss,), {"_compute_policy_objective": lambda self, *inputs: None})
    with pytest.raises(TypeError, match="_compute_policy_objective"):
        mine(wrapped(model))(batch)
    with pytest.raises(ValueError, match="Dropout"):
        ours.GRPOLoss(wrapped(tiny_model("absolute positions")).train())(batch)


@pytest.mark.parametrize("name", ["GRPOLoss", "CISPOLoss"])
def test_audit_and_check_laws_take_it(model, name):
    loss = getattr(ours, name)(wrapped(model), **KLS)
    assert o.audit(loss, ragged(model, drift=0)).ok
    assert not o.audit(loss, ragged(model)).ok
    report = check_laws(loss, ragged(model), laws=[2, 3, 5, 6, 7, 12])
    assert {result.status for result in report.results} == {"holds"}


def script(library, model, tokenizer):
    """TorchRL's GRPO loop. Returns the policy's loss and its gradient at each step."""
    torch.manual_seed(0)
    queries = DataLoader([{"query": "ab?"}, {"query": "12 + 30 ="}] * 2, batch_size=2)
    env = ChatEnv.from_dataloader(queries, repeats=3, batch_size=(6,), input_mode="text", tokenizer=tokenizer)
    generation = {"max_new_tokens": 4, "do_sample": True}
    sampler = TransformersWrapper(model, tokenizer=tokenizer, input_mode="text", generate_kwargs=generation)
    scorer = wrapped(model, tokenizer=tokenizer)
    loss, optimizer = library.GRPOLoss(scorer), torch.optim.SGD(model.parameters(), 0.1)
    env, steps = env.append_transform(StepCounter(max_steps=1)), []
    for rollout in LLMCollector(env, policy=sampler, dialog_turns_per_batch=6, total_dialog_turns=12):
        rollout = rollout.reshape(-1)
        with torch.no_grad():
            rollout["log_probs"] = scorer(rollout.select("tokens", "masks"))["log_probs"]
        rollout["next", "reward"] = torch.rand(6, 1, 1)
        buffer = ReplayBuffer(storage=LazyStackStorage(6), sampler=SamplerWithoutReplacement(), batch_size=4)
        buffer.append_transform(theirs.MCAdvantage(grpo_size=3)).extend(rollout)
        for batch in buffer:
            out = loss(batch)
            optimizer.zero_grad()
            out.mean(reduce=True).backward()
            steps.append((out.loss_objective, [weight.grad.clone() for weight in model.parameters()]))
            optimizer.step()
    return steps


def test_torchrls_grpo_loop_takes_the_same_steps_with_one_changed_import(model):
    tokenizer = tiny_tokenizer(
        pad_token="<unk>", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    model.generation_config.update(pad_token_id=0, suppress_tokens=[0])
    found, expected = (script(side, copy.deepcopy(model), tokenizer) for side in (ours, theirs))
    assert len(found) == 4 and all(gradient.any() for _, (*_, gradient) in found)
    same(found, expected, 1e-5)
