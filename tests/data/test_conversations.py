"""`prepare` on conversations with tools, thoughts, masks and parts in other columns."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_messages import RESULT, call, reply
from tests.data.test_rows import ASSISTANT, SYSTEM, USER, lines
from verl_opd.data import spool
from verl_opd.data.messages import read_messages, read_tools
from verl_opd.data.templates import TEMPLATES
from verl_opd.errors import UserError

MASKED = reply("3", loss=False)
CALLING = reply(tool_calls=[call(id="c", a=1)])
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}}
    for name, key in [("add", "a"), ("neg", "b")]
]


def ask(text):
    return {"role": "user", "content": text}


def exchange(row):
    """As training reads it."""
    prompt, response = read_messages(row["prompt"]), row.get("response")
    return prompt, read_messages(response, prompt) if isinstance(response, list) else response


def noted(convert, words):
    return [int(note.split()[0]) for note in convert.summary.notes if words in note]


SAVERS = {
    "a.jsonl": lambda rows, path: path.write_text(lines(*rows)),
    "struct.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    "struct.jsonl": lambda rows, path: path.write_text(lines(*pa.Table.from_pylist(rows).to_pylist())),
    "python.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "numpy.csv": lambda rows, path: pa.Table.from_pylist(rows).to_pandas().to_csv(path, index=False),
    "json_items.csv": lambda rows, path: (
        pd.DataFrame(rows).map(lambda items: np.array(list(map(json.dumps, items)), object)).to_csv(path, index=False)
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_all_that_a_conversation_holds_is_carried_however_it_was_saved(convert, tmp_path, monkeypatch, name):
    monkeypatch.setattr(spool, "_BATCH_ROWS", 1)
    result = RESULT | {"tool_call_id": "c", "name": "add"}
    conversations = [
        [USER, ASSISTANT],
        [SYSTEM, USER, MASKED, ask("it's nan} {array(é)"), CALLING, result, reply("7", reasoning_content="Hm.")],
        [USER, reply(tool_calls=[call("neg", b=["é", "x"]), call(a=2)])],
    ]
    tools = [[], TOOLS, TOOLS[1:]]
    SAVERS[name]([{"messages": m, "tools": t} for m, t in zip(conversations, tools, strict=True)], tmp_path / name)
    rows = convert(name)
    plain, long, calls = conversations
    assert list(map(exchange, rows)) == [([USER], plain[1:]), (long[:-1], long), ([USER], calls[1:])]
    assert [read_tools(row["tools"]) for row in rows] == tools and rows[0]["tools"] is None
    assert rows[2]["response"][0]["tool_calls"][0]["function"]["arguments"] == '{"b": ["é", "x"]}'
    (tmp_path / "out.parquet").rename(tmp_path / "again.parquet")
    assert convert("again.parquet") == rows


def test_a_column_has_only_the_fields_that_some_row_has(convert):
    (row,) = convert("a.jsonl", lines({"messages": [USER, reply("2", thinking="Hm.", weight=1)], "tools": "[]"}))
    assert (row["prompt"], row["response"]) == ([USER], [reply("2", reasoning_content="Hm.")]) and "tools" not in row


def test_sharegpts_calls_and_numbers(convert):
    turns = [("human", 7), ("function_call", '{"name": "add", "arguments": {"a": 1.5}}'), ("observation", {"sum": 7})]
    record = {
        "conversations": [{"value": value, "from": role} for role, value in turns],
        "functions": json.dumps(TOOLS),
    }
    (row,) = convert("a.jsonl", lines(record).replace('"value": 7', '"value": 0.50'))
    whole = [ask("0.50"), reply(tool_calls=[call(a=1.5)]), {"role": "tool", "content": '{"sum": 7}'}]
    assert exchange(row) == (whole, whole) and json.loads(row["tools"]) == TOOLS


@pytest.mark.parametrize("join", [lambda rows: lines(*rows), lambda rows: json.dumps(rows, sort_keys=True)])
def test_a_record_may_be_a_bare_conversation(convert, join):
    rows = convert("a.json", join([[USER, ASSISTANT], [SYSTEM, USER, ASSISTANT]]))
    assert list(map(exchange, rows)) == [([USER], "2"), ([SYSTEM, USER], "2")]


@pytest.mark.parametrize(
    ("turns", "prompt_length", "response", "note"),
    [
        ([USER, ASSISTANT, USER], 3, [USER, ASSISTANT, USER], "only their earlier replies"),
        ([USER, CALLING, RESULT], 3, [USER, CALLING, RESULT], "only their earlier replies"),
        ([USER, ASSISTANT, USER, MASKED], 3, [USER, ASSISTANT, USER, MASKED], "only their earlier replies"),
        ([USER, ASSISTANT, USER, reply()], 3, [USER, ASSISTANT, USER], "only their earlier replies"),
        ([USER, MASKED, USER, ASSISTANT], 3, "2", "moved to the column response"),
        ([USER, MASKED], 1, None, "no trained turn"),
        ([ASSISTANT, USER, reply("4")], 2, "4", "begin with the assistant"),
    ],
)
def test_how_a_conversation_ends(convert, turns, prompt_length, response, note):
    (row,) = convert("a.jsonl", lines({"messages": turns}))
    assert exchange(row) == (turns[:prompt_length], response) and noted(convert, note) == [1]


def test_a_conversation_with_no_trained_turn_is_skipped_where_a_response_is_asked_for(convert):
    content = lines({"messages": [USER, MASKED]}, {"messages": [USER, ASSISTANT]})
    assert len(convert("a.jsonl", content, response="messages")) == 1
    assert noted(convert, "no trained turn") == noted(convert, "skipped for having no response") == [1]


def test_examples_in_a_prompt_are_no_response(convert):
    content = lines({"prompt": [USER, ASSISTANT, USER], "text": "4"}, {"prompt": [USER, ASSISTANT, USER]})
    assert [row["response"] for row in convert("a.jsonl", content, response="text")] == ["4"]


@pytest.mark.parametrize("encode", [list, json.dumps])
@pytest.mark.parametrize("option", [{"response": "messages"}, {"prompt": "problem", "response": "messages"}])
def test_a_bad_conversation_is_refused_or_counted_with_its_line_and_cause(convert, encode, option):
    conversations = [[USER, ASSISTANT], [USER, {"role": "narrator", "content": "x"}], [USER, RESULT], [USER, RESULT]]
    content = lines(*({"problem": "a", "messages": encode(turns)} for turns in conversations))
    option = {"prompt": "messages"} | option
    with pytest.raises(
        UserError, match=r"line 2: the conversation has the unknown role 'narrator' in turn 2.*--skip-bad"
    ):
        convert("a.jsonl", content, **option)
    assert len(convert("a.jsonl", skip_bad=True, **option)) == 1
    assert noted(convert, "unknown role 'narrator'") == [1] and noted(convert, "result without its call") == [2]


def test_a_conversation_that_a_spreadsheet_has_cut_is_not_taken_for_text(convert):
    with pytest.raises(UserError, match=r"line 1: .*not valid JSON \(in the response\)"):
        convert("a.jsonl", lines({"prompt": "a", "text": json.dumps([USER, ASSISTANT])[:-5]}), response="text")


@pytest.mark.parametrize("encode", [list, json.dumps, repr])
def test_alpaca(convert, encode):
    record = {"instruction": "Add.", "input": " 1, 1", "output": "2", "system": "Be brief.", "history": encode([])}
    rows = convert("a.json", json.dumps([record, record | {"input": "", "history": encode([["Hi", "Ho"]])}]))
    longer = [SYSTEM, ask("Hi"), reply("Ho"), ask("Add.")]
    assert list(map(exchange, rows)) == [([SYSTEM, ask("Add.\n\n1, 1")], [ASSISTANT]), (longer, [*longer, ASSISTANT])]
    assert convert.summary.notes == []


@pytest.mark.parametrize("has_context", [False, True])
def test_other_columns_and_the_template_reach_the_prompt_and_a_whole_conversation_alike(convert, has_context):
    before = [SYSTEM, ask("Hi"), reply("Ho")]
    turns = [*before, ask("Add.\n\n1"), ASSISTANT] if has_context else [ask("Add."), ASSISTANT]
    record = {"instruction": "Add.", "input": 1, "system_prompt": "Be brief.", "history": [["Hi", "Ho"]], "chat": turns}
    (row,) = convert("a.jsonl", lines(record), response="chat", template="boxed")
    prompt = [*before, *TEMPLATES["boxed"].apply([ask("Add.\n\n1")])]
    assert exchange(row) == (prompt, [*prompt, ASSISTANT]) and convert.summary.notes == []


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_wraps_the_question_of_a_conversation_with_tools(convert, template):
    record = {"problem": USER["content"], "messages": [USER, CALLING, RESULT, ASSISTANT]}
    prompt = TEMPLATES[template].apply([USER])
    for column in ("problem", "messages"):
        (row,) = convert("a.jsonl", lines(record), prompt=column, response="messages", template=template)
        assert exchange(row)[1] == [*prompt, CALLING, RESULT, ASSISTANT]
        assert exchange(row)[0][: len(prompt)] == prompt


def test_a_conversation_that_differs_from_the_other_columns_is_counted(convert):
    record = {"problem": "Other?", "system": "Be long.", "messages": [SYSTEM, USER, ASSISTANT]}
    convert("a.jsonl", lines(record), prompt="problem", response="messages")
    assert noted(convert, "do not begin with their prompt") == [1]
    assert convert("a.jsonl", prompt="messages")[0]["prompt"] == [SYSTEM, USER]
    assert noted(convert, "system column are left out") == [1]


def test_a_kept_system_column_stays_out_of_the_prompt(convert):
    (row,) = convert("a.csv", "prompt,system\nHi,Secret\n", keep=("system",))
    assert (row["prompt"], row["system"], noted(convert, "'system' by --keep")) == ([ask("Hi")], "Secret", [1])


def test_a_column_of_reasoning_is_the_thought_of_the_last_reply(convert):
    content = "prompt,response,reasoning_content,why\na,2,Hm.,So.\nb,<think>Hm.</think>2,Hm.,\n"
    responses = [exchange(row)[1] for row in convert("a.csv", content)]
    assert responses == [[reply("2", reasoning_content="Hm.")], [reply("<think>Hm.</think>2")]]
    assert exchange(convert("a.csv", reasoning="why")[0])[1] == [reply("2", reasoning_content="So.")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_every_column_that_is_left_out_is_named(convert, tmp_path, name):
    table = pd.DataFrame([{"id": 1, "prompt": "a", "input": "b", "answer": 1, "ground_truth": 2, "hint": "c"}])
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    convert(name, keep=("hint",))
    assert convert.summary.notes == ["3 column(s) are left out (--keep carries one): 'id', 'input', 'ground_truth'"]


def test_a_key_that_messages_lose_is_named_and_counted(convert):
    convert("a.jsonl", lines(*[{"prompt": [SYSTEM | {"lang": "en"}, USER | {"lang": "en"}]}] * 2))
    assert noted(convert, "lose a key of their messages: 'lang'") == [2]


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("response", {}),
        ("response", {"keep": ("response_stopped",)}),
        ("response", {"keep": ("response",)}),
        ("draft", {"response": "draft"}),
    ],
)
def test_which_answers_were_cut_is_carried(convert, column, options):
    rows = convert("a.csv", f"prompt,{column},{column}_stopped\na,b,True\nc,d,False\ne,f,\n", **options)
    assert [row["response_stopped"] for row in rows] == [True, False, None]


def test_the_cuts_of_another_column_are_not_carried(convert):
    (row,) = convert("a.csv", "prompt,response,response_stopped,solution\na,b,false,c\n", response="solution")
    assert "response_stopped" not in row
    with pytest.raises(UserError, match="--keep response_stopped would tell"):
        convert("a.csv", response="solution", keep=("response_stopped",))


@pytest.mark.parametrize(
    ("words", "response", "expected"),
    [
        ("It is", " 2.\n", " 2."),
        ("It is ", "2.", "2."),
        ("It is ", "", None),
        ("It is ", [USER, reply("It is 2.")], [USER, reply("It is 2.")]),
    ],
)
def test_the_assistants_first_words_stay_in_the_prompt_with_the_space_at_the_seam(convert, words, response, expected):
    (row,) = convert("a.jsonl", lines({"prompt": [USER, reply(words)], "response": response}))
    assert exchange(row) == ([USER, reply(words)], expected) and noted(convert, "first words") == [1]


@pytest.mark.parametrize("last", [ASSISTANT, reply("<think>Hm.</think> 2"), CALLING])
def test_a_whole_reply_is_not_taken_for_first_words(convert, last):
    (row,) = convert("a.jsonl", lines({"messages": [USER, last], "response": "2"}))
    assert exchange(row) == ([USER], "2") and noted(convert, "lost their last") == [1] * (last != ASSISTANT)


def test_results_that_a_response_begins_with_move_to_the_prompt(convert):
    (row,) = convert("a.jsonl", lines({"prompt": [USER, CALLING], "response": [RESULT, ASSISTANT]}))
    assert exchange(row) == ([USER, CALLING, RESULT], "2")


def test_prompts_differ_by_their_tools_and_calls_but_not_by_ids_or_masks(convert, tmp_path):
    records = [
        {"messages": [USER, reply(tool_calls=[call(id=call_id, a=a)], loss=loss), RESULT], "tools": tools}
        for call_id, loss in [("c", True), ("d", False)]
        for a in (1, 2)
        for tools in (None, TOOLS)
    ]
    assert len(convert("a.jsonl", lines(*records), val_size=3)) == 2
    assert "8 rows hold 4 distinct prompts" in convert.summary.notes[-1]
    for row in pq.read_table(tmp_path / "out.val.parquet")["extra_info"].to_pylist():
        with pytest.raises(UserError, match="is also in"):
            convert("a.jsonl", lines(records[row["index"]]))
