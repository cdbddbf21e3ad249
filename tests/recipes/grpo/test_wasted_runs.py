"""Data and rewards from which a run would learn nothing, or report a wrong figure."""

import contextlib
import json
import math
import shutil

import pytest
import transformers as hf

from objectives.cli import main
from objectives.recipes.grpo import GRPOConfig, load_task
from objectives_envs.text import DataError
from tests.lm.models import tiny_tokenizer
from tests.recipes.grpo.conftest import REWARDS


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(question, ending=None):
    last = [] if ending is None else [{"role": "assistant", "content": ending}]
    return [{"role": "user", "content": question}, *last]


@pytest.mark.parametrize(
    ("names", "blamed"), [(["never"], "--reward"), (["sevens", "never"], "the reward never")]
)
def test_a_reward_that_judges_nothing_is_refused_before_the_first_step(train, capsys, names, blamed):
    run = train("--reward", *(f"{REWARDS}:{name}" for name in names), status=1)
    assert f"{blamed} returned None or NaN for all 256 answers" in capsys.readouterr().err
    assert not (run.path / "checkpoint.pt").exists()


def test_a_reward_for_few_prompts_is_kept_and_looking_for_them_uses_none_up(train):
    rewards = [f"{REWARDS}:sevens", f"{REWARDS}:only_one_prompt"]
    both, alone = train("--reward", *rewards, "--reward-weights", 1, 0).metrics, train().metrics
    assert math.isnan(both["reward_only_one_prompt"][0])
    assert both["grad_norm"] == alone["grad_norm"]


def test_what_a_reward_logs_is_averaged_over_each_step(train):
    metrics = train("--reward", f"{REWARDS}:logs").metrics
    assert metrics["tests/passed"] == [0.5, 1.5, 2.5]
    assert metrics["logged_reward"] == [9] * 3 != metrics["reward"]


def test_an_answer_that_lists_alternatives_is_refused_under_a_built_in_reward(tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n}", "answer": ["a", "b"]} for n in range(5)])
    with pytest.raises(DataError, match="the answer lists several texts"):
        load_task(GRPOConfig(data=data))
    assert load_task(GRPOConfig(data=data, reward=f"{REWARDS}:sevens")).train


@pytest.mark.parametrize(("saved_as", "options"), [("cp1251", []), ("utf-8", ["--eval-encoding", "utf-8"])])
def test_a_code_page_is_read_once_it_is_named(train, tmp_path, capsys, saved_as, options):
    (data := tmp_path / "a.csv").write_text("prompt\nТверь\nОмск\n", encoding="cp1251")
    (test := tmp_path / "b.csv").write_text("prompt\nМосква\n", encoding=saved_as)
    train("--data", data, status=1)
    assert "--encoding" in capsys.readouterr().err
    run = train("--data", data, "--eval-data", test, "--encoding", "windows-1251", "--steps", 1, *options)
    assert main(["resume", str(run.path), "--steps", "2"]) == 0
    assert json.loads((run.path / "answers.jsonl").read_bytes())["prompt"] == "Москва"


@pytest.mark.parametrize("options", [{"teacher": "any"}, {"reward": f"{REWARDS}:sevens"}], ids=str)
@pytest.mark.parametrize(
    ("endings", "answer"),
    [
        (["It is 12.", "It is 13."], None),
        (["Lima", "Quito"], None),
        (["It is twelve."] * 2, 12),
        (["12"] * 2, None),
        (["Lima"] * 2, "lima"),
        ([None, None, "Lima"], None),
    ],
)
def test_chats_that_may_end_in_a_finished_answer_need_prefill(tmp_path, endings, answer, options):
    rows = [{"messages": chat(f"q{n}", end), "answer": answer} for n, end in enumerate(endings * 5)]
    data = jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(DataError, match=r"a\.jsonl, line \d+: the chat ends in an assistant's .* --prefill"):
        load_task(GRPOConfig(data=data, **options))
    assert load_task(GRPOConfig(data=data, prefill=True, **options)).train


@pytest.mark.parametrize("ending", ["The answer is", "Of 120,", "<think>\n", "Step 1:", ""])
def test_an_unfinished_sentence_that_all_chats_share_is_a_prefill(tmp_path, ending):
    data = jsonl(tmp_path / "a.jsonl", [{"messages": chat(f"q{n}", ending), "answer": n} for n in range(5)])
    assert load_task(GRPOConfig(data=data)).train[0].prompt[-1]["content"] == ending


@pytest.mark.parametrize("repeat", ["What is 3?", " what  is 3?", chat("What is 3?")], ids=str)
def test_eval_data_that_overlaps_the_data_is_refused_by_its_lines(tmp_path, repeat):
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": f"What is {n}?", "answer": n} for n in range(5)])
    test = jsonl(tmp_path / "b.jsonl", [{"prompt": text, "answer": 3} for text in ("What is -3?", repeat)])
    with pytest.raises(DataError, match=r"in 1 of the 2 .*b\.jsonl, line 2 is also at .*a\.jsonl, line 4"):
        load_task(GRPOConfig(data=data, eval_data=test))
    assert len(load_task(GRPOConfig(data=data, eval_data=test, eval_prompts=1)).held_out) == 1


@pytest.mark.parametrize(
    ("fields", "refused"),
    [
        ({"agent_name": "tool_agent"}, "agent_name"),
        ({"agent_name": "my_loop", "data_source": "gsm8k"}, "agent_name"),
        ({"extra_info": {"need_tools_kwargs": True}}, "need_tools_kwargs"),
        ({"extra_info": '{"tools_kwargs": {"calc": {"create_kwargs": {"x": 1}}}}'}, "tools_kwargs"),
        ({"extra_info": "{'need_tools_kwargs': True}"}, "need_tools_kwargs"),
        ({"extra_info": {"interaction_kwargs": {"name": "gsm8k"}}}, "interaction_kwargs"),
        ({"agent_name": "single_turn_agent", "data_source": "gsm8k"}, None),
        ({"extra_info": {"need_tools_kwargs": False, "tools_kwargs": None}}, None),
        ({"agent_name": "Maria"}, None),
    ],
    ids=str,
)
def test_verls_rows_for_an_agent_are_refused(tmp_path, fields, refused):
    rows = [{"prompt": f"q{n}", "answer": n, **(fields if n == 3 else {})} for n in range(5)]
    with pytest.raises(DataError, match=f"line 4: .*{refused}") if refused else contextlib.nullcontext():
        assert len(load_task(GRPOConfig(data=jsonl(tmp_path / "a.jsonl", rows))).train) == 4


def model_with_template(tiny, folder, template, **options):
    shutil.copytree(tiny[1], folder)
    tiny_tokenizer(chat_template=template, **options).save_pretrained(folder)
    return folder


def test_the_templates_arguments_come_from_the_option_and_the_rows(train, tiny, tmp_path, capsys):
    template = "{{ messages[0].content }}{{ 'a' * (times | default(0)) }}{{ 'b' * (tools or []) | length }}"
    model = model_with_template(tiny, tmp_path / "model", template)
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": str(n), "tools": [{"name": "f"}] * 20} for n in range(5)])
    options = ["--model", model, "--data", data, "--chat-template-kwargs", '{"times": 300}']
    for more, length in ([], 321), (["--no-template-columns"], 301):
        train(*options, *more, "--max-prompt-tokens", 1, status=1)
        assert f"the prompt has {length} tokens" in capsys.readouterr().err


def test_an_answer_ends_at_the_templates_end_of_turn_token(train, tiny, tmp_path):
    template = "{% for m in messages %}{{ m.content }}7{% endfor %}"
    model = model_with_template(tiny, tmp_path / "model", template, additional_special_tokens=["7"])
    metrics = (run := train("--model", model, "--steps", 1, "--group-size", 64)).metrics
    assert metrics["reward"] == [0]  # no 7 is ever inside an answer
    assert metrics["overlong_fraction"][0] == pytest.approx((21 / 23) ** 4, abs=0.08)
    ends = hf.GenerationConfig.from_pretrained(run.path / "model").eos_token_id
    assert tiny_tokenizer().convert_ids_to_tokens(ends) == ["</s>", "7"]
