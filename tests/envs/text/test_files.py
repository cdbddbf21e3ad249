import datetime
import gzip

import openpyxl
import pytest

from objectives_envs.text import DataError, Example, files, read_examples

EXPECTED = [Example("Café: 1, 2;\n3?", "6"), Example('Say "hi"', "hi")]
FIRST, SECOND = '"Café: 1, 2;\\n3?"', '"Say \\"hi\\""'
FILES = {
    "lines.jsonl": f'{{"prompt":{FIRST},"answer":6}}\n\n{{"Question": {SECOND}, "ANSWER": "hi", "n":1}}\n',
    "list.json": f'[\n {{"prompt": {FIRST},\n  "answer": 6}},\n {{"prompt": {SECOND}, "answer": "hi"}}\n]\n',
    "commas.csv": 'prompt,answer\n"Café: 1, 2;\n3?",6\n"Say ""hi""",hi',
    "semicolons.CSV": 'sep=;\nid; Answer ;PROMPT;\n\n1;6;"Café: 1, 2;\n3?";\n;;;\n2; hi ; "Say ""hi""";\n',
    "tabs.txt": 'My prompts\n\n"question"\t"answer"\n"Café: 1, 2;\n3?"\t6\nSay "hi"\thi\n',
}


def read(tmp_path, name, text, saved_as="utf-8", **options):
    raw = text.encode(saved_as)
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
    return read_examples(tmp_path / name, **options)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    assert read(tmp_path, name, FILES[name].replace("\n", newline), encoding) == EXPECTED


@pytest.mark.parametrize("name", FILES)
def test_a_packed_file_reads_like_the_plain_one(tmp_path, name):
    assert read(tmp_path, f"{name}.gz", FILES[name]) == EXPECTED


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("word", "code_page"), [("Москва", "cp1251"), ("Café", "cp1252"), ("東京", "cp932")])
def test_a_code_page_is_read_only_when_it_is_named(tmp_path, word, code_page, newline):
    text = newline.join(["prompt,answer", "p,1", f"q,{word}"])
    assert read(tmp_path, "a.csv", text, code_page, encoding=code_page)[1] == Example("q", word)
    with pytest.raises(DataError, match=r"line 3: .*--encoding"):
        read(tmp_path, "a.csv", text, code_page)


def test_one_stray_byte_is_named_by_its_line(tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt,answer\nCafé,1\n".encode() + b"q\xa0,2\n")
    with pytest.raises(DataError, match="line 3: this is not Unicode"):
        read_examples(tmp_path / "a.csv")


def workbook(path, *sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_read_from_the_sheet_that_has_the_header(tmp_path):
    rows = [[e.prompt, e.answer] for e in EXPECTED]
    rows += [[], [12, 1200], ["a, b", 0.1 + 0.2, 7], ["when", datetime.date(2024, 1, 5)]]
    table = [["Question"], [], *([None, *row] for row in [["Prompt", "Answer"], *rows])]
    examples = read_examples(workbook(tmp_path / "a.xlsx", [["Notes"]], table, []))
    assert examples[:2] == EXPECTED and examples[-1].source.endswith("row 9")
    assert examples[2:] == [Example("12", "1200"), Example("a, b", "0.3"), Example("when", "2024-01-05")]
    with pytest.raises(DataError, match="prompts on 2 sheets"):
        read_examples(workbook(tmp_path / "b.xlsx", table, table))
    with pytest.raises(DataError, match='row 2: "answer" is missing'):
        read_examples(workbook(tmp_path / "c.xlsx", [["prompt", "answer"], ["p", "#N/A"]]))


def test_a_time_in_a_workbook_is_read_as_it_is_typed(tmp_path):
    times = {
        "3:30": datetime.time(3, 30),
        "0:00:05": datetime.time(0, 0, 5),
        "25:00": datetime.timedelta(hours=25),
    }
    examples = read_examples(workbook(tmp_path / "a.xlsx", [["prompt", "answer"], *times.items()]))
    assert [example.answer for example in examples] == list(times)


def test_a_file_over_the_limits_is_refused(tmp_path, monkeypatch):
    with open(tmp_path / "huge.csv", "wb") as sparse:
        sparse.truncate(2**31 + 1)
    with pytest.raises(DataError, match="over the limit of 2 GiB"):
        read_examples(tmp_path / "huge.csv")
    monkeypatch.setattr(files, "MAX_BYTES", 20_000)
    with pytest.raises(DataError, match="over the limit"):
        read(tmp_path, "a.csv.gz", "prompt,answer\n" + "p,1\n" * 10_000)
    with pytest.raises(DataError, match="over the limit"):
        read_examples(workbook(tmp_path / "a.xlsx", [["prompt", "answer"], ["p" * 30_000, 1]]))
    monkeypatch.setattr(files, "MAX_ROWS", 10)
    with pytest.raises(DataError, match="10 lines"):
        read(tmp_path, "a.csv", "prompt,answer\n" + "p,1\n" * 10)


@pytest.mark.parametrize("depth", [101, 500, 990, 100_000])
@pytest.mark.parametrize("field", ["answer", "other"])
def test_deep_nesting_is_refused(tmp_path, field, depth):
    with pytest.raises(DataError, match=r"line 1: .*limit of 100 deep"):
        read(tmp_path, "a.jsonl", f'{{"prompt": "p", "{field}": {"[" * depth}1{"]" * depth}}}')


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
        ("a.jsonl", f'{GOOD}\n{{"text": "p"}}', r"line 2: \"prompt\" is missing.*'text'"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "p", "answer": 1\n{GOOD}', "line 2: this is not valid JSON"),
        ("a.jsonl", f"{GOOD}\n[1]", 'line 2: "prompt" is missing'),
        ("a.jsonl", '{"prompt": ["p"], "answer": 1}', 'line 1: "prompt" must be text'),
        ("a.json", f'[\n{GOOD},\n{{\n"prompt": " "}}\n]', 'line 3: "prompt" is missing or empty'),
        ("a.json", f"[\n{GOOD},\n{GOOD}", "line 3: this is not valid JSON"),
        ("a.json", f"My prompts\n[{GOOD}]", "line 1: this is not valid JSON"),
        ("a.json", f'{{\n"data": [\n{GOOD}\n{GOOD}]}}', "line 4: this is not valid JSON"),
        ("a.jsonl", '{"prompt": "p", "answer": 1, "answer": 2}', 'line 1: .*"answer" is given two values'),
        ("a.jsonl", '{"prompt": "p", "answer": 1, "Answer": 2}', 'two fields named "answer"'),
        ("a.json", '{"prompt": "\\ud83d", "answer": 1}', "line 1: .* half of a character"),
        ("a.json", "[]", "holds no prompts"),
        ("a.csv", " \n", "holds no prompts"),
        ("a.csv", "", "holds no prompts"),
        ("a.csv", "\ufeff", "holds no prompts"),
        ("a.csv", "id,prompt,answer\n1", 'line 2: "prompt" is missing'),
        ("a.csv", "prompt,answer\n", "holds no prompts"),
        ("a.csv", "text,label\np,1", "line 1: no header names"),
        ("a.csv", "prompt,answer,Answer\np,1,2", "line 1: two of the columns"),
        ("a.csv", 'prompt,answer\n"two\nlines",1\n\np', 'line 5: "answer" is missing'),
        ("a.csv", "prompt,answer\nAdd 1, 2,3", "line 2: a separator"),
        ("a.csv", 'prompt,answer\np,1\np,"1\np,2\n', "line 3: this is not valid CSV"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, text)


def test_a_missing_or_binary_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"cannot read .*absent\.csv: No such file"):
        read_examples(tmp_path / "absent.csv")
    with pytest.raises(DataError, match=r"cannot read .*a\.xlsx"):
        read(tmp_path, "a.xlsx", "PK\3\4\0\0\xff\x81", "latin-1")
