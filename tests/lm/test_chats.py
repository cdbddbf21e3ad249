from pathlib import Path

import pytest
import torch
import transformers as hf

from objectives import GroupAdvantage, Tokens
from objectives.lm import from_chats
from tests.lm.models import SMOLLM

CHAT = [
    {"role": "user", "content": "What is 12 × 12? Say 144."},
    {"role": "assistant", "content": "calc(12 × 12)"},
    {"role": "tool", "content": "144"},
    {"role": "assistant", "content": "144"},
    {"role": "user", "content": "Thanks"},
]
ANSWERS = ["calc(12 × 12)<|im_end|>", "144<|im_end|>"]
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def template(body="{{ m.content }}<|im_end|>", end=PROMPT):
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "{{ '\\n' }}{% endfor %}" + end


def marked(inside, after=""):
    own = "{% generation %}" + inside + "{% endgeneration %}" + after
    return template("{% if m.role == 'assistant' %}" + own + "{% else %}{{ m.content }}<|im_end|>{% endif %}")


FORGETS_THOUGHTS = template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>")


def published(name):
    return (Path(pytest.importorskip("trl").__file__).parent / f"chat_templates/{name}.jinja").read_text(
        "utf-8"
    )


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(SMOLLM)


def turns(tokenizer, row):
    """The text of each run of chosen tokens."""
    flags, counts = row["token_mask"].unique_consecutive(return_counts=True)
    runs = row["tokens"].split(counts.tolist())
    return [tokenizer.decode(run) for run, chosen in zip(runs, flags, strict=True) if chosen]


@pytest.mark.parametrize(
    "chat_template",
    [
        None,
        marked("{{ m.content }}<|im_end|>"),
        marked("{{ m.content }}", after="<|im_end|>"),
        template(end=""),
        template(
            end="{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}<|endoftext|>{% endif %}"
        ),
    ],
    ids=["own", "markers", "markers without the end", "no generation prompt", "closes the text"],
)
def test_every_assistant_turn_and_its_end_token_is_chosen_and_nothing_else(tokenizer, chat_template):
    chats = [CHAT, CHAT[:2], CHAT[:1]]
    batch = from_chats(chats, tokenizer, chat_template=chat_template)
    assert [turns(tokenizer, row) for row in batch] == [ANSWERS, ANSWERS[:1], []]
    for row, chat in zip(batch, chats, strict=True):
        own = tokenizer.apply_chat_template(chat, chat_template=chat_template)["input_ids"]
        assert row["tokens"][row["attention_mask"]].tolist() == own


def test_the_mask_equals_that_of_generation_markers(tokenizer):
    options = {"chat_template": marked("{{ m.content }}<|im_end|>")}
    own = tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True, **options)["assistant_masks"]
    assert from_chats([CHAT], tokenizer, **options)["token_mask"][0].tolist() == own


def test_tool_calls_empty_turns_and_an_end_token_that_is_not_the_tokenizers_are_chosen(tokenizer):
    calls = template(
        "{{ m.content or '' }}{% for c in m.tool_calls %}[{{ c.name }}]{% endfor %}<|endoftext|>"
    )
    chat = [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "calc"}]}, CHAT[2]]
    batch = from_chats([[*chat, {"role": "assistant", "content": ""}]], tokenizer, chat_template=calls)
    assert turns(tokenizer, batch[0]) == ["[calc]<|endoftext|>", "<|endoftext|>"]


def test_a_token_that_joins_the_prompts_last_space_to_the_answer_is_chosen(tokenizer):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    plain += "{% if add_generation_prompt %}assistant: {% endif %}"
    assert turns(tokenizer, from_chats([CHAT[:2]], tokenizer, chat_template=plain)[0]) == [" " + ANSWERS[0]]


def test_a_template_that_rewrites_earlier_turns_is_refused_and_each_turn_can_have_a_row(tokenizer):
    chat = [
        {**m, "content": "<think>Hm</think>" + m["content"]} if m["role"] == "assistant" else m for m in CHAT
    ]
    with pytest.raises(ValueError, match=r"chats\[1\]: .* rewrites message 1 .* last_turn_only=True"):
        from_chats([CHAT, chat], tokenizer, chat_template=FORGETS_THOUGHTS)

    batch = from_chats([chat[:2], chat], tokenizer, last_turn_only=True, chat_template=FORGETS_THOUGHTS)
    assert [turns(tokenizer, row) for row in batch] == [["<think>Hm</think>" + answer] for answer in ANSWERS]
    assert tokenizer.decode(batch["tokens"][1]).count("Hm") == 1


def test_a_generation_prompt_that_the_template_does_not_keep_is_refused(tokenizer):
    thinks = template(end="{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}")
    with pytest.raises(ValueError, match=r"rewrites its generation prompt, which ends in .*<think>"):
        from_chats([CHAT], tokenizer, chat_template=thinks)


def test_keys_follow_the_layout(tokenizer):
    batch = from_chats([CHAT], tokenizer, layout=Tokens(tokens=("text", "ids"), token_mask="mine"))
    assert set(batch.keys(True, True)) == {("text", "ids"), "attention_mask", "mine"}
    assert batch["mine"].dtype == batch["attention_mask"].dtype == torch.bool


@pytest.mark.parametrize(
    ("chats", "message"),
    [
        ([], "chats is empty"),
        (CHAT, r"chats\[0\] must be a list of messages.* a single chat"),
        ([CHAT, []], r"chats\[1\] must be a list of messages"),
        ([[{"from": "human"}]], "must be a list of messages"),
        ([CHAT[1:]], "begins with an assistant turn"),
    ],
)
def test_bad_chats_are_refused_with_their_place(tokenizer, chats, message):
    with pytest.raises(ValueError, match=message):
        from_chats(chats, tokenizer)


GLM = (
    "{% for m in messages %}{{ {'user': '<filename>', 'tool': '<reponame>'}.get(m.role, '<|im_start|>') }}"
    "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
CALL = {"type": "function", "function": {"name": "calc", "arguments": {"sum": "12 * 12"}}}
CALLS = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [CALL]}, *CHAT[2:4]]


def test_a_turn_that_ends_in_the_next_roles_marker_is_chosen_with_it(tokenizer):
    batch = from_chats([CHAT, CHAT[:4]], tokenizer, chat_template=GLM)
    assert [turns(tokenizer, row) for row in batch] == [["calc(12 × 12)<reponame>", "144<filename>"]] * 2


def test_a_template_that_never_ends_a_turn_is_refused(tokenizer):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}"
    with pytest.raises(ValueError, match="stopping would never be trained"):
        from_chats([CHAT], tokenizer, chat_template=plain)


def test_tool_calls_that_the_template_leaves_out_are_refused(tokenizer):
    with pytest.raises(ValueError, match="leaves out the tool_calls of message 1"):
        from_chats([CALLS], tokenizer)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_training", "llama3_1", "glm4moe_training"])
def test_tool_calls_without_content_under_published_templates(name):
    markers = ["<|eot_id|>", "<|start_header_id|>", "<|user|>", "<|observation|>", "<|assistant|>"]
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM, extra_special_tokens=markers)
    call, answer = turns(tokenizer, from_chats([CALLS], tokenizer, chat_template=published(name))[0])
    assert "12 * 12" in call and "None" not in call and call.endswith("|>")
    assert answer.rpartition("<|")[0].endswith("144")


def test_no_content_is_an_empty_turn(tokenizer):
    chat = [CHAT[0], {"role": "assistant", "content": None}]
    for chat_template in (None, template()):
        assert turns(tokenizer, from_chats([chat], tokenizer, chat_template=chat_template)[0]) == [
            "<|im_end|>"
        ]


@pytest.mark.parametrize("chat_template", [None, GLM])
def test_an_answer_that_was_cut_off_gains_no_end_token(tokenizer, chat_template):
    batch = from_chats(
        [CHAT[:4], CHAT, CHAT], tokenizer, ended=[False, False, True], chat_template=chat_template
    )
    cut, cut_and_followed, whole = (turns(tokenizer, row) for row in batch)
    assert cut == cut_and_followed == [whole[0], "144"] != whole


def test_each_reward_lies_on_its_turns_last_token_and_chats_of_one_prompt_form_a_group(tokenizer):
    other = [{"role": "user", "content": "Hi"}, CHAT[3]]
    batch = from_chats([CHAT, CHAT[:2], other], tokenizer, rewards=[[0.25, 1], 0.5, torch.tensor([3.0])])
    reward, chosen = batch["next", "reward"], batch["token_mask"]
    assert reward[chosen & (batch["tokens"] == 2)].tolist() == [0.25, 1, 0.5, 3] and reward.sum() == 4.75
    assert GroupAdvantage(scale=None)(batch)["advantage"].flatten().tolist() == [0.375, -0.375, 0]
    assert from_chats([CHAT], tokenizer, rewards=[[0, 1]], last_turn_only=True)["next", "reward"].sum() == 1
    with pytest.raises(ValueError, match=r"would lose the rewards \[0.25\]"):
        from_chats([CHAT], tokenizer, rewards=[[0.25, 1]], last_turn_only=True)


@pytest.mark.parametrize(
    "options",
    [{"rewards": [[1.0]]}, {"rewards": [1, 1]}, {"rewards": [None]}, {"ended": []}, {"ended": ["stop"]}],
)
def test_rewards_and_flags_that_do_not_fit_the_chats_are_refused(tokenizer, options):
    with pytest.raises(ValueError, match=r"2 assistant turns|for 1 chats|True or False"):
        from_chats([CHAT], tokenizer, **options)


def test_the_template_writes_each_message_a_few_times_however_long_the_chat(tokenizer, monkeypatch):
    written, own = [], tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda c, **k: written.extend(c) or own(c, **k))
    assert turns(tokenizer, from_chats([CHAT[:4] * 50], tokenizer)[0]) == ANSWERS * 50
    assert len(written) < 8 * 200


def test_a_template_that_counts_its_messages(tokenizer):
    counts = template("{{ m.content }} {{ loop.index }}<|im_end|>")
    found = turns(tokenizer, from_chats([CHAT[:2] * 4], tokenizer, chat_template=counts)[0])
    assert found == [f"calc(12 × 12) {number}<|im_end|>" for number in (2, 4, 6, 8)]


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        (None, "function_call", {"function_call": CALL["function"]}),
        (None, "reasoning_content", {"content": "144", "reasoning_content": "Hm"}),
        (None, "refusal", {"refusal": "No"}),
        ("llama3_1", "content", {"content": "Let me see", "tool_calls": [CALL]}),
        ("llama3_1", "content", {"content": "calc", "tool_calls": [CALL]}),
    ],
)
def test_whatever_the_model_wrote_and_the_template_leaves_out_is_refused(tokenizer, name, field, message):
    chat = [CHAT[0], {"role": "assistant", **message}]
    with pytest.raises(ValueError, match=f"leaves out the {field} of message 1"):
        from_chats([chat], tokenizer, chat_template=name and published(name))


def test_a_thought_is_trained_only_as_the_model_wrote_it(tokenizer):
    def cut_off(**message):
        chat = [CHAT[0], {"role": "assistant", **message}]
        return turns(
            tokenizer, from_chats([chat], tokenizer, ended=False, chat_template=published("qwen3"))[0]
        )

    whole = "<think>\nHm\n</think>\n\nIt is"
    assert (
        cut_off(content=whole) == cut_off(reasoning_content="Hm", reasoning="Hm", content="It is") == [whole]
    )
    for message in ({"content": "<think>\nHm"}, {"reasoning_content": "Hm"}):
        with pytest.raises(ValueError, match="adds text that the model did not write"):
            cut_off(**message)
