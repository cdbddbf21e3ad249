"""`from_torchrl` on episodes of several turns, made by TorchRL's environment, collector and transforms."""

import itertools

import pytest
import torch
import transformers as hf
from tensordict import lazy_stack, set_list_to_stack
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchrl.collectors.llm import LLMCollector
from torchrl.data import Composite, Unbounded
from torchrl.envs import StepCounter, Transform
from torchrl.envs.llm import ChatEnv, KLRewardTransform, RetrieveKL
from torchrl.modules.llm import TransformersWrapper

from objectives import GroupAdvantage, Rescore, compat, grpo, pad
from objectives.lm import TokenSampler, TokenScorer, from_torchrl
from tests.lm.models import SMOLLM
from tests.versions import drop_ins

drop_ins()  # an older TorchRL cannot collect these episodes itself
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

TOKENS = {"input_mode": "tokens", "input_key": ("tokens", "full")}


@pytest.fixture(autouse=True)
def lists_are_stacked():
    with set_list_to_stack(True):
        yield


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(SMOLLM, pad_token="<|endoftext|>")


def new_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=49152, eos_token_id=2, pad_token_id=0, **sizes)
    ).eval()


class Calculator(Transform):
    """A call goes on. Any other answer ends the episode, and "144" earns 1."""

    def _step(self, turn, following):
        texts = [row["text", "response"] for row in turn.unbind(0)]
        done = torch.tensor([[not text.startswith("call")] for text in texts])
        reward = torch.tensor([[[float(text.startswith("144"))]] for text in texts])
        return following.update({"reward": reward, "done": done, "terminated": done.clone()})

    def transform_reward_spec(self, spec):
        return Composite(reward=Unbounded((*spec.shape, 1, 1)), shape=spec.shape)


def collector(
    tokenizer, *scripts, query="12 * 12?", steps=2, mode="history", count=True, padded=False, **options
):
    """Each environment says its script's lines in turn. A list is token ids, and has no end token."""
    model, lines = new_model(), itertools.cycle([itertools.cycle(script) for script in scripts])

    def generate(input_ids, **_):
        said = [next(next(lines)) for _ in input_ids]
        said = [line if isinstance(line, list) else [*tokenizer.encode(line), 2] for line in said]
        new = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, said)), batch_first=True)
        return {"sequences": torch.cat([input_ids, new], 1), "logits": torch.zeros(*new.T.shape, 49152)}

    model.generate, size = generate, len(scripts)
    queries = DataLoader([{"query": query}] * 40, batch_size=size)
    env = ChatEnv.from_dataloader(queries, batch_size=(size,), tokenizer=tokenizer, input_mode=mode)
    env = env.append_transform(Calculator())
    env = env.append_transform(StepCounter()) if count else env
    policy = TransformersWrapper(model, tokenizer=tokenizer, input_mode=mode, pad_output=padded)
    if mode == "history" and steps > 1:  # the wrapper cannot take histories of different lengths at once
        own = policy.forward
        policy.forward = lambda turn: lazy_stack([own(lazy_stack([row]))[0] for row in turn.unbind(0)])
    return iter(LLMCollector(env, policy=policy, dialog_turns_per_batch=steps * size, **options))


def advantages(batch):
    return GroupAdvantage()(batch)["advantage"].flatten().tolist()


def chosen(tokenizer, batch):
    return [tokenizer.decode(row["tokens"][row["token_mask"]]) for row in batch]


def scoring(model, tokenizer, **options):
    return TransformersWrapper(model, tokenizer=tokenizer, generate=False, **options)


@pytest.mark.parametrize(
    "options", [{}, {"count": False}, {"mode": "text", "padded": True}, {"flatten_data": True}], ids=str
)
def test_a_call_gets_its_episodes_advantage_and_an_episode_that_is_cut_off_is_absent(tokenizer, options):
    batches = collector(tokenizer, ["call", "144"], ["24", "call", "144", "24"], **options)
    first, second = (from_torchrl(next(batches), tokenizer) for _ in range(2))
    assert advantages(first) == pytest.approx([0.707, 0.707, -0.707, 0], abs=1e-3)
    assert advantages(second) == pytest.approx([0.707, 0.707, 0, -0.707], abs=1e-3)
    assert (
        grpo(None)(
            second.update({"log_prob": second["tokens"] * 0.0, "old_log_prob": second["tokens"] * 0.0})
        )["num_valid"]
        == second["token_mask"][[0, 1, 3]].sum()
    )


def test_completed_trajectories_and_two_batches_joined(tokenizer):
    options = {"yield_completed_trajectories": True}
    right = from_torchrl(next(collector(tokenizer, ["call", "144"], ["call", "144"], **options)), tokenizer)
    wrong = from_torchrl(next(collector(tokenizer, ["24"], ["24"], query="5 * 5?", **options)), tokenizer)
    assert right["collector", "mask"].all() and len(right["episode_id"].unique()) == 2
    assert advantages(pad(lazy_stack([*right, *wrong]))) == [0] * 8


def test_batches_whose_episodes_cannot_be_known_are_refused(tokenizer):
    scripts = ["call", "144"], ["24"]
    batch = next(collector(tokenizer, *scripts))
    last_steps = next(collector(tokenizer, *scripts, steps=2, yield_only_last_steps=True))
    for order in ((1, 2, 0, 3), (0, 2, 1, 3)):
        with pytest.raises(ValueError, match="not in consecutive rows"):
            from_torchrl(lazy_stack([batch.reshape(-1)[index] for index in order]), tokenizer)
    for bad in (batch[:, :1], last_steps):
        with pytest.raises(ValueError, match="only a part of the episode"):
            from_torchrl(bad, tokenizer)
    with pytest.raises(ValueError, match="Append a StepCounter"):
        from_torchrl(next(collector(tokenizer, *scripts, mode="text", count=False)), tokenizer)


def test_a_sample_that_has_its_advantages_is_trained_whole_and_cannot_be_judged_again(tokenizer):
    rows = next(collector(tokenizer, ["call", "144"], ["24"])).reshape(-1)
    rows["advantage"] = torch.tensor([1.0, 1, -1, -1]).view(4, 1, 1)
    batch = from_torchrl(lazy_stack([rows[2], rows[1]]), tokenizer)
    assert batch["collector", "mask"].all() and batch["advantage"].tolist() == [[-1], [1]]
    with pytest.raises(ValueError, match="is cut off"):
        GroupAdvantage()(batch)


@pytest.mark.parametrize("padded", [False, True])
def test_a_scored_history_has_its_end_tokens_and_its_log_probs_as_the_old_ones(tokenizer, padded):
    model = new_model()
    rows = next(collector(tokenizer, ["call", "144"], ["", tokenizer.encode("24")])).reshape(-1)
    scored = scoring(model, tokenizer, pad_output=padded)(rows)
    batch = from_torchrl(scored, tokenizer)
    assert chosen(tokenizer, batch) == ["call<|im_end|>", "144<|im_end|>", "<|im_end|>", "24"]
    assert_close(batch["old_log_prob"], TokenScorer(model)(batch)["log_prob"].detach())
    assert advantages(batch) == pytest.approx([1.155, 1.155, -0.577, -0.577], abs=1e-3)
    assert chosen(tokenizer, from_torchrl(scored[1:3], tokenizer, whole_episodes=True)) == [
        "call<|im_end|>144<|im_end|>",
        "<|im_end|>",
    ]
    for rows, whole in ((scored[1:2], False), (scored, True)):
        with pytest.raises(ValueError, match="whole_episodes=True"):
            from_torchrl(rows, tokenizer, whole_episodes=whole)


@pytest.mark.parametrize("count", [False, True])
def test_an_episode_that_lacks_a_middle_turn_is_refused(tokenizer, count):
    rows = next(collector(tokenizer, ["call", "call", "144"], steps=3, count=count)).reshape(-1)
    with pytest.raises(ValueError, match="only a part of the episode"):
        from_torchrl(lazy_stack([rows[0], rows[2]]), tokenizer)


@pytest.mark.parametrize("padded", [False, True])
def test_a_scored_turn_trains_the_same_tokens_in_any_sample_and_in_the_drop_in(tokenizer, padded):
    wrapper = scoring(new_model(), tokenizer, pad_output=padded)
    with torch.no_grad():
        rows = wrapper(next(collector(tokenizer, ["call", "144"], ["", tokenizer.encode("24")])).reshape(-1))
    rows["advantage"] = torch.tensor([1.0, 1, -1, -1]).view(4, 1, 1)
    said = ["call<|im_end|>", "144<|im_end|>", "<|im_end|>", "24"]
    for sample in ([1], [1, 3], [1, 0, 2]):
        batch = lazy_stack([rows[index] for index in sample])
        assert chosen(tokenizer, from_torchrl(batch, tokenizer)) == [said[index] for index in sample]
    batch = compat.GRPOLoss(wrapper).as_tokens(rows)
    assert chosen(tokenizer, batch) == said
    assert_close(*(batch[key][batch["token_mask"]] for key in ("log_prob", "old_log_prob")))

    all_turns = compat.GRPOLoss(wrapper, masking_strategy="rlhf")
    with pytest.raises(ValueError, match="a row for each turn"):
        all_turns(rows)
    assert chosen(tokenizer, all_turns.as_tokens(rows[1:3])) == [said[0] + said[1], said[2]]
    for row in rows.unbind(0):
        row["log_probs", "full"].mul_(row["masks", "all_assistant_mask"])  # as RetrieveKL does
    with pytest.raises(ValueError, match="assistant_only=False"):
        compat.GRPOLoss(wrapper)(rows)


def test_a_scored_history_under_a_template_without_end_tokens_is_refused(tokenizer):
    template = (
        "{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    rows = next(collector(tokenizer, ["24"], ["144"], steps=1)).reshape(-1)
    with pytest.raises(ValueError, match="stopping would never be trained"):
        from_torchrl(scoring(new_model(), tokenizer, chat_template=template)(rows), tokenizer)


def check_reference_and_reward(batch, model, reference, scores):
    old, ref = (TokenScorer(each)(batch.copy())["log_prob"].detach() for each in (model, reference))
    assert_close((batch["old_log_prob"], batch["ref_log_prob"]), (old, ref), atol=1e-4, rtol=0)
    last = batch["token_mask"] & (batch["token_mask"].cumsum(1) == batch["token_mask"].sum(1, keepdim=True))
    expected = last * torch.tensor(scores)[:, None] - 0.5 * (old - ref)
    assert_close(batch["next", "reward"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("options", [TOKENS, {}], ids=["tokens", "history"])
def test_retrieve_kl(tokenizer, options, padded):
    model, reference = new_model(), new_model()
    wrappers = [
        scoring(each, tokenizer, pad_output=padded, log_probs_key=key, **options)
        for each, key in ((model, "log_probs"), (reference, "ref_log_probs"))
    ]
    letters = [*tokenizer.convert_tokens_to_ids(list("no")), 2]  # which the tokenizer would join
    rows = next(collector(tokenizer, ["144"], ["24"], [letters], steps=1, padded=padded)).reshape(-1)
    if not options:
        with pytest.raises(ValueError, match="assistant_only=False"):
            from_torchrl(RetrieveKL(*wrappers, coeff=0.5, tokenizer=tokenizer)(rows.clone()), tokenizer)
    batch = from_torchrl(RetrieveKL(*wrappers, coeff=0.5, assistant_only=False)(rows), tokenizer)
    assert chosen(tokenizer, batch) == ["144<|im_end|>", "24<|im_end|>", "no<|im_end|>"]
    check_reference_and_reward(batch, model, reference, [1, 0, 0])


def test_kl_reward_transform_and_log_probs_that_are_nan_on_the_prompt(tokenizer):
    model, reference = new_model(), new_model()
    rows = next(collector(tokenizer, ["144"], ["2"], steps=1)).reshape(-1)
    for row, scored in zip(
        rows.unbind(0), scoring(model, tokenizer, **TOKENS)(rows.copy()).unbind(0), strict=True
    ):
        full = scored["log_probs", "full"].detach()
        row["log_probs", "full"] = full.index_fill(0, torch.arange(len(row["tokens", "prompt"])), torch.nan)
    transform = KLRewardTransform(scoring(reference, tokenizer, **TOKENS), coef=0.5)
    env = ChatEnv(tokenizer=tokenizer).append_transform(transform)
    check_reference_and_reward(from_torchrl(env.transform(rows), tokenizer), model, reference, [1, 0])


def test_errors_for_a_raw_batch_or_a_wrapper_say_what_to_use(tokenizer):
    raw, scorer = next(collector(tokenizer, ["144"], ["24"], steps=1)), TokenScorer(new_model())
    for part in (
        scorer,
        GroupAdvantage(),
        Rescore(scorer),
        grpo(scorer),
        TokenSampler(scorer, max_new_tokens=1),
    ):
        for batch in (raw, raw.reshape(-1)):
            with pytest.raises(ValueError, match="from_torchrl"):
                part(batch)
    wrapper = scoring(scorer.model, tokenizer)
    for build in (TokenScorer, Rescore, lambda actor: grpo(actor)(from_torchrl(raw, tokenizer))):
        with pytest.raises(ValueError, match=r"TokenScorer\(wrapper.model\)"):
            build(wrapper)
