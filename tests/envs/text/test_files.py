import pytest

from objectives_envs.text import DataError, Example, read_examples

EXPECTED = [Example("Café: 1, 2;\n3?", "6"), Example('Say "hi"', "hi")]
FIRST, SECOND = '"Café: 1, 2;\\n3?"', '"Say \\"hi\\""'
FILES = {
    "lines.jsonl": f'{{"prompt":{FIRST},"answer":6}}\n\n{{"Question": {SECOND}, "ANSWER": "hi", "n":1}}\n',
    "list.json": f'[\n {{"prompt": {FIRST},\n  "answer": 6}},\n {{"prompt": {SECOND}, "answer": "hi"}}\n]\n',
    "commas.csv": 'prompt,answer\n"Café: 1, 2;\n3?",6\n"Say ""hi""",hi',
    "semicolons.CSV": 'sep=;\nid; Answer ;PROMPT;\n\n1;6;"Café: 1, 2;\n3?";\n;;;\n2; hi ; "Say ""hi""";\n',
    "tabs.txt": 'My prompts\n\n"question"\t"answer"\n"Café: 1, 2;\n3?"\t6\nSay "hi"\thi\n',
}


def read(tmp_path, name, text, encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_examples(tmp_path / name, **options)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    assert read(tmp_path, name, FILES[name].replace("\n", newline), encoding) == EXPECTED


def test_a_windows_spreadsheet_is_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="line 2, is not UTF-8"):
        assert read(tmp_path, "a.csv", FILES["commas.csv"], "cp1252") == EXPECTED


@pytest.mark.parametrize("answer", ["0", "-7", "0.10", "1e3", "123456789012345678901234567890", "false"])
def test_a_json_answer_keeps_its_spelling(tmp_path, answer):
    assert read(tmp_path, "a.jsonl", f'{{"prompt": "p", "answer": {answer}}}') == [Example("p", answer)]


def test_a_prompt_may_be_a_chat_and_need_no_answer(tmp_path):
    examples = read(
        tmp_path, "a.jsonl", '{"prompt": [{"role": "user", "content": "Hi"}]}', need_answers=False
    )
    assert examples == [Example([{"role": "user", "content": "Hi"}], None)]


GOOD = '{"prompt": "p", "answer": 1}'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", f'{GOOD}\n\n{{"prompt": "p"}}', 'line 3: "answer" is missing'),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "p", "answer": NaN}}', 'line 2: "answer" is missing'),
        ("a.jsonl", f'{GOOD}\n{{"text": "p"}}', r"line 2: \"prompt\" is missing.*\['text'\]"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "p", "answer": 1\n{GOOD}', "line 2: this is not valid JSON"),
        ("a.jsonl", f"{GOOD}\n[1]", "line 2: a row must be an object"),
        ("a.jsonl", '{"prompt": ["p"], "answer": 1}', 'line 1: "prompt" must be text'),
        ("a.json", f'[\n{GOOD},\n{{\n"prompt": " "}}\n]', 'line 3: "prompt" is missing or empty'),
        ("a.json", f"[\n{GOOD},\n{GOOD}", "line 3: this is not valid JSON"),
        ("a.json", f"// my prompts\n[{GOOD}]", "line 1: this is not valid JSON"),
        ("a.json", '{"prompt": "\\ud83d", "answer": 1}', "line 1: .* half of a character"),
        ("a.json", "[]", "holds no prompts"),
        ("a.csv", " \n", "holds no prompts"),
        ("a.csv", "", "holds no prompts"),
        ("a.csv", "\ufeff", "holds no prompts"),
        ("a.csv", "id,prompt,answer\n1", 'line 2: "prompt" is missing'),
        ("a.csv", "prompt,answer\n", "holds no prompts"),
        ("a.csv", "text,label\np,1", 'line 1: no column is named "prompt"'),
        ("a.csv", "prompt,answer,Answer\np,1,2", 'two fields named "answer"'),
        ("a.csv", 'prompt,answer\n"two\nlines",1\n\np', 'line 5: "answer" is missing'),
        ("a.csv", "prompt,answer\nAdd 1, 2,3", "line 2: there are 3 cells"),
        ("a.csv", 'prompt,answer\np,1\np,"1\np,2\n', "line 3: this is not valid CSV"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, text)


def test_a_missing_or_binary_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"cannot read .*absent\.csv: No such file"):
        read_examples(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="not UTF-8 text"):
        read(tmp_path, "a.xlsx", "PK\3\4\0\0\xff\x81", "latin-1")
