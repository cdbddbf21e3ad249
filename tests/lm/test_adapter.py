import pytest
import torch
import transformers as hf
from tensordict import TensorDict, lazy_stack, set_list_to_stack
from torch.utils.data import DataLoader
from torchrl.collectors.llm import LLMCollector
from torchrl.envs import StepCounter
from torchrl.envs.llm import ChatEnv
from torchrl.modules.llm import TransformersWrapper

from objectives import GroupAdvantage, Rescore, Tokens, grpo
from objectives.lm import TokenScorer, from_torchrl
from tests.lm.models import SMOLLM, tiny_tokenizer

QUERIES = ["Hi", "What is 2 + 2?"]


def collect(model, tokenizer, mode, padded):
    queries = DataLoader([{"query": query} for query in QUERIES], batch_size=2)
    env = ChatEnv.from_dataloader(queries, repeats=3, batch_size=(6,), input_mode=mode, tokenizer=tokenizer)
    options = {"generate_kwargs": {"max_new_tokens": 4, "do_sample": True}, "pad_output": padded}
    policy = TransformersWrapper(model, tokenizer=tokenizer, input_mode=mode, **options)
    env = env.append_transform(StepCounter(max_steps=1))
    return next(iter(LLMCollector(env, policy=policy, dialog_turns_per_batch=6)))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", ["history", "text"])
def test_a_batch_from_chat_env_and_llm_collector_trains(mode, padded):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM, pad_token="<|endoftext|>")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = hf.PhiForCausalLM(
        hf.PhiConfig(vocab_size=len(tokenizer), eos_token_id=2, pad_token_id=0, **sizes)
    )
    model.lm_head.bias.data[tokenizer.eos_token_id] = 3.5
    with set_list_to_stack(True):
        collected = collect(model, tokenizer, mode, padded)
        collected["next", "reward"] = torch.arange(6.0).view(6, 1, 1, 1)
        collected["next", "mask_sample"] = (torch.arange(6) == 5).view(6, 1, 1)
        queries = [row["query"] for row in collected.reshape(-1)]
        batch = from_torchrl(collected, tokenizer)

    for row, query in zip(batch, queries, strict=True):
        prompt, answer = (
            row["tokens"][row["attention_mask"] & ~row["token_mask"]],
            row["tokens"][row["token_mask"]],
        )
        assert tokenizer.decode(prompt).endswith(f"{query}<|im_end|>\n<|im_start|>assistant\n")
        assert answer[-1] == tokenizer.eos_token_id or len(answer) == 4
        assert (batch["group_id"] == row["group_id"]).tolist() == [other == query for other in queries]
    assert len(batch["token_mask"].sum(1).unique()) > 1
    assert batch["next", "reward"].tolist() == [[0], [1], [2], [3], [4], [5]]

    scorer = TokenScorer(model)
    out = grpo(scorer)(GroupAdvantage()(Rescore(scorer, layout=Tokens())(batch)))
    out["total"].backward()
    assert (out["num_mask_sample_filtered"], out["clip_fraction"]) == (1, 0)
    assert model.lm_head.weight.grad.any()


def ragged(*rows):
    return lazy_stack([TensorDict({key: torch.tensor(value) for key, value in row.items()}) for row in rows])


def test_a_scored_history_trains_every_assistant_turn():
    full, assistant = ("tokens", "full"), ("masks", "all_assistant_mask")
    batch = ragged(
        {full: [5, 6, 7, 8, 2], assistant: [0, 1, 0, 1, 1], "task": [4, 1]},
        {full: [5, 9], assistant: [0, 1], "task": [4, 2]},
    )
    batch = from_torchrl(batch, tiny_tokenizer(pad_token="<unk>"), group_by="task")
    assert batch["token_mask"].int().tolist() == [[0, 1, 0, 1, 1], [0, 1, 0, 0, 0]]
    assert batch["attention_mask"].int().tolist() == [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]
    assert len(batch["group_id"].unique()) == 2


def test_the_samplers_log_probs_are_kept_only_on_request():
    row = {("tokens", "prompt"): [0, 5], ("tokens", "response"): [6, 2, 0], "query": 1}
    batch = ragged({**row, ("log_probs", "response"): [-1.0, -2.0, 0.0]})
    tokenizer = tiny_tokenizer(pad_token="<unk>")
    assert from_torchrl(batch, tokenizer, generation_log_probs=True)["generation_log_prob"].tolist() == [
        [0, -1, -2]
    ]
    assert "generation_log_prob" not in from_torchrl(batch, tokenizer)


def test_what_cannot_be_converted_is_refused_with_its_cause():
    batch = ragged({("tokens", "full"): [5, 6], ("masks", "all_assistant_mask"): [0, 1]})
    with pytest.raises(ValueError, match=r"set tokenizer\.pad_token"):
        from_torchrl(batch, tiny_tokenizer())
    with pytest.raises(KeyError, match="group_by="):
        from_torchrl(batch, tiny_tokenizer(pad_token="<unk>"))
    with pytest.raises(KeyError, match="all_assistant_mask"):
        from_torchrl(batch.exclude("masks"), tiny_tokenizer(pad_token="<unk>"))
