import gzip
import json

import pytest

from verl_opd.data import json_file
from verl_opd.data.records import MAX_RECORD_SIZE
from verl_opd.errors import UserError

EXPECTED = [("Bond's number?", "007"), ('Half, "as"; a\ndécimal?', "0.50")]
CSV = 'question,answer\nBond\'s number?,007\n"Half, ""as""; a\ndécimal?",0.50\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in EXPECTED]
JSON = json.dumps(RECORDS, indent=1, ensure_ascii=False) + "\n"
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def separated_by(separator):
    return CSV.replace(",a", f"{separator}a").replace(",0", f"{separator}0")


ANY_FORMAT = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le-unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be-unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no-final-newline": str.rstrip,
    "blank-lines": lambda text: f"\n{text}\n  \n",
    "fenced": lambda text: f"```text\n{text}```\n",
    "name-case": lambda text: text.replace("question", "Question ").replace("answer", "ANSWER"),
    "decomposed-accent": lambda text: text.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("change", ANY_FORMAT)
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.json", JSON), ("a.jsonl", JSONL)], ids=range(3))
def test_the_way_a_file_was_saved_changes_nothing(pairs, name, text, change):
    assert pairs(name, ANY_FORMAT[change](text)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", separated_by(";")),
        ("tabs.tsv", separated_by("\t")),
        ("spaces.CSV", separated_by(", ")),
        ("title.csv", "Set 3, spring\n\n" + CSV),
        ("title-like-a-column.csv", "Problem\n" + CSV),
        ("sep-line.csv", "sep=;\n" + separated_by(";")),
        ("empty-rows.csv", CSV.replace("007\n", "007\n,\n\n") + ",,\n"),
        ("trailing-separator.csv", CSV.replace("answer", "answer,").replace("007", "007,")),
        ("joined.csv", CSV.replace("007\n", "007\n\ufeffquestion,answer\n")),
        ("zipped.jsonl.gz", gzip.compress(JSONL.encode())),
        ("array.jsonl", JSON),
        ("lines.json", JSONL),
        ("comment.json", "// made by hand\n" + JSON.replace("\n]", ",\n]")),
        ("wrapped.json", json.dumps({"tags": ["maths"], "data": RECORDS})),
        ("number.jsonl", JSONL.replace('"0.50"', "0.50")),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_ordinary_layouts_change_nothing(pairs, name, content):
    assert pairs(name, content) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One, two\r\n\r\n three \r\n"),
        ("a.csv", "prompt\nOne, two\nthree"),
        ("a.json", '["One, two","three"]'),
    ],
)
def test_prompts_alone(pairs, name, content):
    assert pairs(name, content) == [("One, two", None), ("three", None)]


@pytest.mark.parametrize("chunk_size", [1, 2, 7])
def test_json_records_may_straddle_any_read(pairs, monkeypatch, chunk_size):
    monkeypatch.setattr(json_file, "_CHUNK_SIZE", chunk_size)
    records = [record | {"other": [True, None, -float("inf"), 1.5e-9, "😀"]} for record in RECORDS]
    assert pairs("a.json", json.dumps(records * 5)) == EXPECTED * 5
    with pytest.raises(UserError, match="line 7: not valid JSON"):
        pairs("a.jsonl", JSONL * 3 + "{oops}\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "One, two,3\n", "line 5 has 3 field.*double quotes"),
        ("a.csv", CSV + "Total\n", "line 5 has 1 field"),
        ("a.csv", "Title\n" + CSV + '"Open,3\nNext,4\n', "line 6: a value opens with a double quote"),
        ("a.csv", CSV.encode("cp1252"), "line 4: .*Save the file as UTF-8"),
        ("a.jsonl", JSONL.encode("cp1252"), "line 2: .*Save the file as UTF-8"),
        ("a.csv", "Title\ntext;label\nHi;1\n", "line 2: .*'text', 'label'.*--prompt"),
        ("a.csv", "prompt,Question\na,b\n", "'prompt', 'Question' could each hold the prompt"),
        ("a.csv", "prompt,answer,answer\na,b,c\n", "2 columns are named 'answer'"),
        ("a.csv", "prompt,answer\n", "holds no prompts"),
        ("a.csv", "", "holds no prompts"),
        ("a.json", JSON.rstrip("]\n"), "line 9: the file ends before its closing"),
        ("a.jsonl", JSONL + '{"question": "cut', "line 3: not valid JSON"),
        ("a.jsonl", '{"question": "\\sqrt 2"}', "line 1: .*backslash twice"),
        ("a.jsonl", '{"question": "\\ud83d"}', "line 1: .*half of a character"),
        ("a.jsonl", JSONL + '{"answer": 1}', "line 3: no column is named"),
        ("a.jsonl", JSONL + "7", "line 3: expected a record"),
        ("a.json", '{"question": {"0": "Hi"}}', 'orient="records"'),
        ("a.txt", "question\tanswer\nHi\t1\n", "line 1 looks like the header of a table"),
        ("a.txt", JSONL, "line 1 looks like JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "Cannot read .*whole"),
        ("a.xlsx", "PK", "Cannot tell the format"),
        ("missing.csv", None, "There is no file"),
    ],
    ids=lambda _: "",
)
def test_what_is_ambiguous_or_broken_names_its_line_and_writes_nothing(convert, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        convert(name, content)
    assert {path.name for path in tmp_path.iterdir()} <= {name}


@pytest.mark.parametrize(("name", "form"), [("a.csv", 'prompt\n"{}"\n'), ("a.jsonl", '\n{{"prompt": "{}"}}\n')])
def test_a_record_may_be_long_but_not_over_the_limit(pairs, name, form):
    assert pairs(name, form.format("x" * 1_000_000)) == [("x" * 1_000_000, None)]
    with pytest.raises(UserError, match=r"line 2: .*limit of 16,000,000 characters"):
        pairs(name, form.format("x" * MAX_RECORD_SIZE))


def test_a_stray_quote_that_would_join_rows_is_named_with_its_line(pairs, convert):
    text = 'prompt\tanswer\nzero\t0\n"One\t1\ntwo\t2\nthree is 3"\t3\n'
    with pytest.raises(UserError, match=r"in.tsv, line 3: a double quote opens a value that runs on"):
        pairs("in.tsv", text)
    assert len(pairs("in.csv", text.replace("\t", ","))) == 2
    assert "stray double quote (first: " in convert.summary.notes[0] and "line 3" in convert.summary.notes[0]
    assert pairs("in.tsv", 'prompt\tanswer\n"def f():\n\treturn 1"\t1\n') == [("def f():\n\treturn 1", "1")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "line", ["a", "计算 1+1 等于几? x = 2", "Сколько будет 2 + 2?", "😀 Été à Noël", "abc\0\0\0\0\0\0"]
)
@pytest.mark.parametrize("count", [1, 3, 2000])
def test_any_script_reads_the_same_in_each_of_unicodes_encodings(pairs, encoding, line, count):
    assert pairs("in.txt", (f"{line}\n" * count).encode(encoding)) == [(line.rstrip("\0"), None)] * count
