"""Files as data sets are published, and as pandas and `datasets` save them."""

import csv
import json
import warnings

import datasets
import pandas as pd
import pyarrow
import pytest

from objectives_envs.text import DataError, Example, read_examples
from tests.envs.text.test_files import read

ROWS = [
    {"prompt": 'A 12" café?', "answer": 1, "id": 5},
    {"prompt": "    return x,\n  y\n", "answer": 2, "id": 3},
]
EXPECTED = [Example(row["prompt"], str(row["answer"])) for row in ROWS]
CHAT = [{"role": "system", "content": "It's brief."}, {"role": "user", "content": "1, 2?"}]


def in_shards(path):
    path.mkdir()
    for name, rows in {"train-00000-of-2": ROWS[:1], "train-00001-of-2": ROWS[1:], "test-0": ROWS}.items():
        pd.DataFrame(rows).to_parquet(path / f"{name}.parquet")


def in_splits(path):
    splits = {"test": datasets.Dataset.from_list(ROWS[:1]), "train": datasets.Dataset.from_list(ROWS)}
    datasets.DatasetDict(splits).save_to_disk(path)


WRITERS = {
    "a.parquet": pd.DataFrame(ROWS).to_parquet,
    "a.csv": pd.DataFrame(ROWS).to_csv,
    "a.tsv": lambda path: pd.DataFrame(ROWS).to_csv(path, sep="\t", quoting=csv.QUOTE_ALL),
    "saved": datasets.Dataset.from_list(ROWS).save_to_disk,
    "splits": in_splits,
    "shards": in_shards,
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "lists.json": lambda path: path.write_text(json.dumps(pd.DataFrame(ROWS).to_dict("list"))),
    **{
        f"{orient}.json": lambda path, orient=orient: pd.DataFrame(ROWS).to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_reads_the_same_whatever_wrote_it(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read_examples(tmp_path / name) == EXPECTED


def test_the_split_to_evaluate_on_is_never_the_one_to_train_on(tmp_path):
    in_splits(tmp_path)
    assert read_examples(tmp_path, splits=("validation", "test")) == EXPECTED[:1]
    with pytest.raises(DataError, match="has no split validation"):
        read_examples(tmp_path, splits=("validation",))


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"problem": "p", "level": "Level 1", "solution": "s"}, {}, Example("p", "s")),
        ({"problem": "p", "solution": "s", "answer": "a"}, {}, Example("p", "a")),
        ({"messages": CHAT, "answer": 3}, {}, Example(CHAT, "3")),
        ({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "3"}}, {}, Example(CHAT, "3")),
        (
            {"Task": {"text": "p"}, "y": [4], "prompt": "no"},
            {"prompt_column": "task.text", "answer_column": "y.0"},
            Example("p", "4"),
        ),
        (
            {
                "prompt": [{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}],
                "answer": 1,
            },
            {},
            Example([{"role": "user", "content": "ab"}], "1"),
        ),
    ],
)
@pytest.mark.parametrize("write", ["to_parquet", "to_csv", "to_json"])
def test_prompts_and_answers_are_found_in_any_format(tmp_path, row, options, expected, write):
    getattr(pd.DataFrame([row]), write)(tmp_path / "data")
    assert read_examples(tmp_path / "data", **options) == [expected]


def test_a_structured_answer_is_text_with_its_numbers_and_is_also_kept_as_stored(tmp_path):
    text = '{"nums": [3, 5.5], "target": 15}'
    (example,) = read(tmp_path, "a.jsonl", f'{{"prompt": "p", "answer": {text}, "n": 2}}')
    assert example.answer == text and example.stored_answer == json.loads(text) and example.columns["n"] == 2


@pytest.mark.parametrize(
    ("name", "text", "pairs"),
    [
        ("a.tsv", 'prompt\tanswer\n"Hi," she said\t1\n"open\t2', [('"Hi," she said', "1"), ('"open', "2")]),
        ("a.tsv", 'prompt\tanswer\n"if x:\n\treturn"\t2', [("if x:\n\treturn", "2")]),
        ("a.csv", "Question,,\nprompt,answer,notes\np,1,", [("p", "1")]),
        ("a.csv", "Question,Set 1\n\nanswer;prompt\n1;p", [("p", "1")]),
        ("a.csv", "prompt,answer\np,1\nPrompt,Answer\nq,2", [("p", "1"), ("q", "2")]),
        ("a.csv", "prompt,answer,kind\np,1,question,\nq, 2 ,problem,", [("p", "1"), ("q", "2")]),
        ("a.csv", 'prompt,answer,kind\np, "1, 2", a\nq, 2, b', [("p", "1, 2"), ("q", "2")]),
        ("a.csv", "```csv\nprompt,answer\np,1\n```\n", [("p", "1")]),
        ("a.jsonl", '{"prompt": "p,}", "answer": 1,}', [("p,}", "1")]),
        ("a.json", '// mine\n[{"prompt": "p", "answer": 1},]', [("p", "1")]),
        ("a.csv", 'prompt,answer\n    x = 1,  2\n"  y",3', [("    x = 1", "2"), ("  y", "3")]),
        ("a.csv", "answer,   prompt\n1,        p", [("p", "1")]),
        ("a.csv", "answer,prompt\n1, p", [("p", "1")]),
        ("a.csv", "\ufeffprompt,answer\np,1\ufeffprompt,answer\nq,2", [("p", "1"), ("q", "2")]),
        ("a.csv", "prompt,answer\np,1\n\ufeffq,2", [("p", "1"), ("q", "2")]),
        ("a.csv", 'prompt,answer,\np,"1,200",\nq,2,', [("p", "1,200"), ("q", "2")]),
        ("a.csv", "prompt,answer,id\np,1,200\nq,two,201", [("p", "1"), ("q", "two")]),
        ("a.csv", "prompt,answer,level\np,1,5\nq,2,3", [("p", "1"), ("q", "2")]),
        ("a.csv", "| prompt | answer |\n|---|:-:|\n| p | 1 |", [("p", "1")]),
        ("a.csv", 'prompt,answer\n"f(a,b)\nf?",1\n"a\nb",2', [("f(a,b)\nf?", "1"), ("a\nb", "2")]),
        ("a.csv", "prompt,answer\nAdd 1,200\nq,2", [("Add 1", "200"), ("q", "2")]),
        ("a.csv", "prompt,answer\n[1] or [2]?,1", [("[1] or [2]?", "1")]),
        ("a.csv", f'prompt,answer\n"{json.dumps(CHAT).replace(chr(34), 2 * chr(34))}",1', [(CHAT, "1")]),
        (
            "a.jsonl",
            '{"prompt": 12, "answer": 1}\n\ufeff{"prompt": "q", "answer": 2}',
            [("12", "1"), ("q", "2")],
        ),
    ],
)
def test_a_typed_file_is_read_as_it_was_meant(tmp_path, name, text, pairs):
    assert read(tmp_path, name, text) == [Example(*pair) for pair in pairs]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_mark_and_gets_no_warning(tmp_path, encoding):
    with warnings.catch_warnings(action="error"):
        assert read(tmp_path, "a.csv", "prompt,answer\né,1", encoding) == [Example("é", "1")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer,\np,1,200", "line 2: a separator"),
        ("a.csv", "prompt,answer,note\nq,5,\np,1,200", "line 3: a separator"),
        ("a.csv", "prompt,answer,note\nq,5,easy\np,1,200,", "line 3: a separator"),
        ("a.csv", "prompt,answer,note\nq,5,\nIs 1,200 odd?,no,", "line 3: a separator"),
        ("a.csv", "prompt,answer,notes\nIf x=2, what is 2x?,4,", "line 2: a separator"),
        ("a.csv", "prompt,answer,notes\nq,5,easy\nIf x=2, what is 2x?,4", "line 3: a separator"),
        ("a.csv", "prompt,answer,notes\nHalf of 3?,1,5\nq,1,", "line 2: a separator"),
        ("a.csv", 'prompt,answer\n"Start here,1\nq,2\nIt is 5",3', "line 2: a quote seems to join"),
        ("a.csv", "prompt;answer;notes\nq;5;\nx=2;2x?;4;", "line 3: a separator"),
        ("a.csv", "prompt,answer\np,1\nanswer,prompt\n2,q", "line 3: this is a second, different header"),
        ("a.csv", "prompt,answer\np,1\nQuestion,Solution\nq,2", "line 3: this is a second"),
        ("a.tsv", 'prompt\tanswer\n"open\t1\n12"\t2', "line 2: this is not valid CSV"),
        ("a.tsv", 'prompt\tanswer\n"Say ""hi"""\thi\n"open\t1\nq\t2', "line 3: this is not valid CSV"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows"),
        ("a.json", json.dumps({"data": [ROWS[0], {"prompt": "p"}]}), 'row 2: "answer" is missing'),
        ("a.json", '{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}', "not text"),
        ("a.json", json.dumps({"prompt": "p" * 1_000_001, "answer": 1}), "line 1: .* limit of 1,000,000"),
        ("a.parquet", "PAR1 and no more", "cannot read .*Parquet"),
    ],
    ids=lambda value: value[:30],
)
def test_an_ambiguous_or_unusable_file_is_refused(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, text)


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_a_float32_answer_is_the_number_that_was_typed(tmp_path, save):
    rows = datasets.Dataset.from_dict({"prompt": ["a"], "answer": [1.2], "more": [{"all": [1.2]}]})
    kinds = {
        **rows.features,
        "answer": datasets.Value("float32"),
        "more": {"all": [datasets.Value("float32")]},
    }
    getattr(rows.cast(datasets.Features(kinds)), save)(tmp_path / "data")
    for column in ("answer", "more.all.0"):
        assert read_examples(tmp_path / "data", answer_column=column) == [Example("a", "1.2")]


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_tools_and_their_calls_gain_no_keys_from_other_rows(tmp_path, save):
    def row(name, options):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {name: "1"}}}]}
        tool = {"function": {"parameters": {"properties": {name: {"type": "string"}}}}}
        return {"prompt": [*CHAT, call], "tools": [tool], "chat_template_kwargs": options}

    rows = [row("city", {"enable_thinking": False}), row("day", {"effort": "low"})]
    getattr(datasets.Dataset(pyarrow.Table.from_pylist(rows)), save)(tmp_path / "data")
    for example, written in zip(read_examples(tmp_path / "data", need_answers=False), rows, strict=True):
        assert {**example.columns, "prompt": example.prompt} == written


def test_a_null_that_was_written_in_json_stays(tmp_path):
    chat = [{"role": "assistant", "content": "", "tool_calls": [{"arguments": {"city": None}}]}]
    assert read(tmp_path, "a.json", json.dumps({"prompt": chat, "answer": 1})) == [Example(chat, "1")]


def test_lists_that_numpy_wrote_without_commas_are_read(tmp_path):
    chat = [*CHAT, {"role": "user", "content": "Is {1} {2} \"a\" 'b'?"}]
    datasets.Dataset.from_list([{"prompt": chat, "answer": ["x", "y"]}]).to_csv(tmp_path / "a.csv")
    assert read_examples(tmp_path / "a.csv", answer_column="answer.0") == [Example(chat, "x")]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        *((row, "a spreadsheet's error") for row in ("a,#N/A", "a,#DIV/0!", "a,#####", "#REF!,1")),
        *((f"a,{error}", "a spreadsheet's error") for error in ("#WERT!", "#¿NOMBRE?", "#Н/Д", "#NV")),
        ("\"[{'role': 'user', 'content': array(['a'], dtype=object)}]\",1", "must be text, or a chat"),
    ],
)
def test_a_cell_that_was_spoilt_in_saving_is_refused(tmp_path, row, problem):
    (tmp_path / "a.csv").write_text(f"prompt,answer\n{row}\n")
    with pytest.raises(DataError, match=f"line 2: .*{problem}"):
        read_examples(tmp_path / "a.csv")
