"""`prepare` on answers to train on, in the forms of public distillation sets."""

import csv
import io
import json

import pytest

from tests.data.test_rows import ASSISTANT, SYSTEM, USER, lines
from verl_opd.data import spool
from verl_opd.errors import UserError

SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": USER["content"]},
    {"from": "gpt", "value": "2"},
]


def responses(rows):
    return [row["response"] for row in rows]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"messages": [SYSTEM, USER, ASSISTANT]}, {}),
        ({"messages": [SYSTEM, USER, ASSISTANT]}, {"response": "messages"}),
        ({"conversations": SHAREGPT}, {}),
        ({"conversations": json.dumps(SHAREGPT)}, {}),
        ({"prompt": [SYSTEM, USER], "Response": " 2\n"}, {}),
        ({"prompt": [SYSTEM, USER], "solution": 2, "response": "no"}, {"response": "solution"}),
        ({"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}, {"response": "completion"}),
        ({"prompt": [SYSTEM, USER], "conversations": [USER], "response": "2"}, {}),
    ],
)
def test_one_reply_becomes_a_column_of_text(convert, record, options):
    (row,) = convert("a.jsonl", lines(record), **options)
    assert (row["prompt"], row["response"], convert.summary.responses) == ([SYSTEM, USER], "2", 1)


@pytest.mark.parametrize(("encoding", "line_end", "separator"), [("utf-8-sig", "\r\n", ","), ("utf-16", "\r\n", "\t")])
def test_a_spreadsheets_export_keeps_the_lines_of_an_answer(convert, encoding, line_end, separator):
    text, answers = io.StringIO(), ['One, "two"\n\n    three', "007", '[{"value": 1}]']
    rows = [["Question", "Solution"], *(["Why?", answer.replace("\n", line_end)] for answer in answers)]
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows(rows)
    assert responses(convert("a.csv", text.getvalue().encode(encoding), response="solution")) == answers


def test_a_prompt_that_is_json_of_another_kind_stays_text(pairs):
    assert pairs("a.txt", '[{"from": "Oslo", "value": 1}]') == [('[{"from": "Oslo", "value": 1}]', None)]


def test_one_longer_conversation_makes_it_a_column_of_messages(convert, monkeypatch):
    monkeypatch.setattr(spool, "_BATCH_ROWS", 1)
    long = [USER, ASSISTANT, USER, ASSISTANT]
    rows = convert(
        "a.jsonl",
        lines({"messages": [USER]}, {"messages": [USER, ASSISTANT]}, {"messages": long}),
        template="qwen_math",
    )
    assert responses(rows) == [None, [ASSISTANT], [rows[2]["prompt"][0], *long]]


def test_a_row_without_the_response_that_was_asked_for_is_skipped_and_counted(convert):
    content = lines({"prompt": "a", "text": "b"}, {"prompt": "c", "text": " "}, {"prompt": "d"})
    assert responses(convert("a.jsonl", content, response="text")) == ["b"]
    assert convert.summary.notes[0].startswith("2 row(s) skipped for having no response")


def test_a_column_that_nobody_asked_for_never_stops_the_conversion(convert):
    rows = convert("a.jsonl", lines({"prompt": "a", "response": ["b", "c"]}, {"prompt": "d", "response": {"e": 1}}))
    assert len(rows) == 2 and "response" not in rows[0] and convert.summary.notes[0].startswith("2 value(s)")
    assert responses(convert("a.jsonl", keep=("response",), content=lines({"prompt": "a", "response": [1]}))) == [[1]]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"prompt": "a", "text": "b"}, {"response": "test"}, "--response test matches no column"),
        ({"prompt": "a", "text": ["b", "c"]}, {"response": "text"}, "line 1: the response has several parts"),
        ({"prompt": "a", "text": ""}, {"response": "text"}, "holds no prompts with a response"),
        ({"prompt": "a", "response": "b"}, {"response": "response", "keep": ("response",)}, "Drop one of them"),
    ],
)
def test_refusals(convert, record, options, message):
    with pytest.raises(UserError, match=message):
        convert("a.jsonl", lines(record), **options)
