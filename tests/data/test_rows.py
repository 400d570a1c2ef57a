import json

import pyarrow.parquet as pq
import pytest

from verl_opd.data import spool
from verl_opd.errors import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "What is {1}+1?"}
ASSISTANT = {"role": "assistant", "content": "2"}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_row_is_in_verl_s_format_and_the_file_has_our_version(convert, tmp_path):
    rows = convert("a.csv", "id,prompt,answer\n5,Hi,\n6,Ho,1\n")
    assert rows[0] == {
        "prompt": [{"role": "user", "content": "Hi"}],
        "data_source": "default",
        "reward_model": {"style": "rule", "ground_truth": None},
        "extra_info": {"index": 0},
    }
    assert rows[1]["extra_info"] == {"index": 1}
    assert pq.read_schema(tmp_path / "out.parquet").metadata == {b"verl_opd.format_version": b"1"}


def test_a_file_in_verl_s_format_comes_through_unchanged(convert, tmp_path):
    rows = convert("a.csv", "prompt,answer\nHi,007\n", data_source="maths")
    (tmp_path / "out.parquet").rename(tmp_path / "verl.parquet")
    assert convert("verl.parquet", keep=("data_source",)) == rows


def test_named_columns_win_over_the_usual_ones(pairs):
    assert pairs("a.csv", "prompt,answer,Text,Gold\na,b,c,d\n", prompt="text", answer="gold") == [("c", "d")]


@pytest.mark.parametrize(("name", "content"), [("a.csv", "prompt,gold\na,b\n"), ("a.jsonl", '{"prompt":"a","gold":1}')])
@pytest.mark.parametrize("option", [{"answer": "gald"}, {"keep": ("gald",)}])
def test_a_mistyped_column_lists_the_real_ones(convert, name, content, option):
    with pytest.raises(UserError, match=r"gald matches no column.*'prompt', 'gold'"):
        convert(name, content, **option)


@pytest.mark.parametrize(
    ("written", "text"),
    [("1e3", "1e3"), ("9" * 30, "9" * 30), ("0", "0"), ("true", "true"), ('["7"]', "7"), ("NaN", None), ('" "', None)],
)
def test_an_answer_becomes_text(pairs, written, text):
    assert pairs("a.jsonl", f'{{"prompt": "Hi", "answer": {written}}}') == [("Hi", text)]


@pytest.mark.parametrize("encode", [list, json.dumps, repr])
def test_a_conversation_has_its_history_for_a_prompt_and_is_whole_in_the_response(convert, encode):
    rows = convert("a.jsonl", lines({"messages": encode([SYSTEM, USER, ASSISTANT, USER, ASSISTANT])}))
    assert rows[0]["prompt"] == [SYSTEM, USER, ASSISTANT, USER]
    assert rows[0]["response"] == [SYSTEM, USER, ASSISTANT, USER, ASSISTANT]
    assert "last assistant reply moved to the column response" in convert.summary.notes[0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "answer": [["1", "2"], "3"]}, "several parts"),
        ({"messages": [{"from": "human", "body": "Hi"}]}, 'no "content" in turn 1'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text in turn 1 .*--keep images"),
    ],
)
def test_a_value_that_would_lose_meaning_is_refused(convert, record, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        convert("a.jsonl", lines(record))


def test_an_answer_whose_latex_json_has_swallowed_is_refused(convert):
    with pytest.raises(UserError, match=r"line 1: .*write two backslashes"):
        convert("a.jsonl", '{"prompt": "Half?", "answer": "\\frac12"}')


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ('{"prompt": null, "answer": 1}', "skipped for having no prompt"),
        ('{"prompt": "Is it \\frac12?"}', "control character where LaTeX was meant"),
        ('{"prompt": "Half?", "answer": "0,5"}', "for a decimal, write 7.25"),
        ('{"prompt": "From\\u00a0the web"}', "no-break spaces"),
    ],
)
def test_a_doubtful_row_is_counted_in_a_note(convert, record, note):
    convert("a.jsonl", f'{{"prompt": "Fine", "answer": "1,000"}}\n{record}\n{record}\n')
    (line,) = convert.summary.notes
    assert line.startswith("2 ") and note in line and line.endswith("a.jsonl, line 2)")


def test_kept_columns_take_a_type_that_fits_every_batch(convert, monkeypatch):
    monkeypatch.setattr(spool, "_BATCH_ROWS", 1)
    content = lines(
        {"prompt": "a", "Weight": 1, "tags": {"x": 1}, "data_source": 7},
        {"prompt": "b", "Weight": 0.5, "tags": {"y": "z"}, "hint": [USER]},
    )
    keep = ("weight", "tags", "hint", "data_source")
    assert [[row[name] for name in keep] for row in convert("a.jsonl", content, keep=keep)] == [
        [1.0, {"x": 1, "y": None}, None, "7"],
        [0.5, {"x": None, "y": "z"}, [USER], "default"],
    ]


def test_a_kept_column_of_mixed_types_is_refused(convert):
    with pytest.raises(UserError, match=r"--keep id: .*do not share one type"):
        convert("a.jsonl", lines({"prompt": "a", "id": 1}, {"prompt": "b", "id": "x"}), keep=("id",))


def test_templates(convert):
    def prompt(template):
        return convert("a.txt", USER["content"], template=template)[0]["prompt"]

    instruction = "Please reason step by step, and put your final answer within \\boxed{}."
    assert prompt("qwen_math") == [{"role": "system", "content": instruction}, USER]
    (boxed,) = prompt("boxed")
    assert boxed["content"].endswith("\\\\boxed{} tags.:\nWhat is {1}+1?\n\nLet's think step-by-step")
    (r1,) = prompt("r1")
    assert r1["role"] == "user"
    assert r1["content"].endswith("</answer>.\nUser: What is {1}+1?\nAssistant: <think>")


@pytest.mark.parametrize("template", ["qwen_math", "r1"])
def test_a_template_does_not_overwrite_a_system_message(convert, template):
    with pytest.raises(UserError, match=f"line 1: --template {template} does not fit"):
        convert("a.jsonl", lines({"messages": [SYSTEM, USER]}), template=template)


def test_any_item_of_a_list_of_answers_scores(convert):
    from verl_opd.rewards.math import compute_score

    text = '{"prompt": "a", "answer": ["\\\\frac12", 0.70, null]}\n{"prompt": "b", "answer": ["7", " 7"]}'
    several, one = (row["reward_model"]["ground_truth"] for row in convert("in.jsonl", text))
    assert (several, one) == (r'["\\frac12", "0.70"]', "7")
    assert [compute_score("", rf"\boxed{{{answer}}}", several) for answer in (0.5, 0.7, 0.6)] == [1, 1, 0]
    assert convert.summary.notes[0].startswith("1 answer(s) are lists, any item of which scores")
