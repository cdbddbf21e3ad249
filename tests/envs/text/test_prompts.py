"""What the chat template is given, and which token it ends an answer with."""

import json

import pytest

from objectives_envs.text import DataError, Example
from tests.envs.text.test_env import TEMPLATE, answer, make_env, prompt_texts
from tests.lm.models import tiny_tokenizer

WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.name }}.{% endfor %}{{ mark | default('?') }}" + TEMPLATE
TOOLS = [{"name": "a"}, {"name": "bc"}]


def prompt_of(columns, template=WITH_TOOLS, **options):
    tokenizer = tiny_tokenizer(chat_template=template)
    return prompt_texts(make_env([Example("1", columns=columns)], tokenizer, **options))[0].partition("<s>")[
        0
    ]


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"tools": TOOLS}, {}, "a.bc.?"),
        ({"Tools": json.dumps(TOOLS), "chat_template_kwargs": '{"mark": 5}'}, {}, "a.bc.5"),
        ({"tools": [json.dumps(tool) for tool in TOOLS]}, {}, "a.bc.?"),
        ({"tools": "", "chat_template_kwargs": {"mark": None}}, {"chat_template_kwargs": {"mark": 4}}, "4"),
        (
            {"chat_template_kwargs": {"mark": 5}},
            {"chat_template_kwargs": {"mark": 4, "tools": TOOLS}},
            "a.bc.5",
        ),
        ({"tools": "a hammer"}, {"template_columns": False}, "?"),
    ],
)
def test_tools_and_arguments_reach_the_template(columns, options, expected):
    assert prompt_of(columns, **options) == expected


@pytest.mark.parametrize(
    ("columns", "template", "message"),
    [
        ({"tools": TOOLS}, TEMPLATE, "gives 'tools' to .* does not read it"),
        ({"tools": TOOLS}, "{{ messages[0].tools }}" + TEMPLATE, "gives 'tools'"),
        ({"tools": TOOLS}, None, "gives 'tools'"),
        ({"chat_template_kwargs": {"makr": 1}}, WITH_TOOLS, "gives 'makr'"),
        ({"tools": "a hammer"}, WITH_TOOLS, "must be a list of JSON objects.*--no-template-columns"),
        ({"tools": TOOLS[0]}, WITH_TOOLS, "must be a list of JSON objects"),
    ],
)
def test_what_the_template_would_ignore_is_refused(columns, template, message):
    with pytest.raises(DataError, match=message):
        prompt_of(columns, template)


@pytest.mark.parametrize(
    ("turn", "ends"),
    [
        ("<|{{ m.role }}|>{{ m.content }}<|end|>\n", ["</s>", "<|end|>"]),
        ("{{ m.content }}<|end|>{{ eos_token if loop.last }}", ["</s>", "<|end|>"]),
        ("<|{{ m.role }}|>\n{{ m.content }}", ["</s>", "<|user|>"]),  # as GLM's
        ("{{ m.content }}{{ eos_token if loop.last else '<|end|>' }}", ["</s>"]),  # as gpt-oss's
        ("{{ m.content }}<plain>", ["</s>", "<plain>"]),
        ("{{ m.role }}: {{ m.content }}\n", ["</s>"]),
    ],
)
def test_the_token_that_ends_the_assistants_turn_ends_an_answer(turn, ends):
    tokenizer = tiny_tokenizer(
        chat_template=f"{{% for m in messages %}}{turn}{{% endfor %}}",
        additional_special_tokens=["<|user|>", "<|assistant|>", "<|end|>"],
    )
    tokenizer.add_tokens(["<plain>", "user"])
    env = make_env(tokenizer=tokenizer, group_size=1)
    assert tokenizer.convert_ids_to_tokens(env.end_tokens) == ends

    outcome = answer(env, f"2{ends[-1]}5", f"21{ends[-1]}")["next"]  # the first sampler did not stop there
    assert outcome["reward"][:, 0].tolist() == [1, 1] and not outcome["overlong"].any()
