"""Each usual spelling of a message, and the one form that it is read to."""

import json

import pyarrow as pa
import pytest

from verl_opd.data.messages import BadConversation, read_messages, read_tools, unread_keys

ASK = {"role": "user", "content": " Why?\n"}
RESULT = {"role": "tool", "content": "7"}


def call(name="add", id=None, **arguments):
    return ({"id": id} if id else {}) | {"type": "function", "function": {"name": name, "arguments": arguments}}


def reply(content="", **rest):
    return {"role": "assistant", "content": content} | rest


ADD = '{"name": "add", "arguments": {"a": 3}}'
NEG = '{"name": "neg", "arguments": "{\\"b\\": 4}"}'
BOTH = [call(a=3), call("neg", b=4)]
SPELLINGS = {
    "ShareGPT": (
        [{"from": "function_call", "value": ADD}, {"from": "observation", "value": "7"}, {"from": "GPT", "value": "7"}],
        [reply(tool_calls=[call(a=3)]), RESULT, reply("7")],
    ),
    "a list of calls": ([{"from": "function_call", "value": f"[{ADD}, {NEG}]"}], [reply(tool_calls=BOTH)]),
    "a thought before tagged calls": (
        [{"from": "function_call", "value": f"<think>[1]</think>\n<tool_call>{ADD}</tool_call><tool_call>{NEG}"}],
        [reply("<think>[1]</think>\n", tool_calls=BOTH)],
    ),
    "a turn for each call": (
        [reply("So:"), {"role": "tool_call", "content": ADD}, {"role": "tool_call", "content": NEG}, RESULT, RESULT],
        [reply("So:", tool_calls=BOTH), RESULT, RESULT],
    ),
    "OpenAI": (
        [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "add", "arguments": '{"a": null}'}}]},
            {"role": "tool", "tool_call_id": "c", "content": {"sum": "é"}},
        ],
        [reply(tool_calls=[call(id="c", a=None)]), {"role": "tool", "content": '{"sum": "é"}', "tool_call_id": "c"}],
    ),
    "OpenAI's functions": (
        [reply(None, function_call={"name": "add", "arguments": ""}), RESULT | {"role": "function", "name": "add"}],
        [reply(tool_calls=[call()]), RESULT | {"name": "add"}],
    ),
    "Anthropic": (
        [
            reply(
                [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "text", "text": "So:"},
                    {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 3}},
                ]
            ),
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "7"}]},
        ],
        [reply("So:", reasoning_content="Hm.", tool_calls=[call(id="c", a=3)]), RESULT | {"tool_call_id": "c"}],
    ),
    "parts with values": (
        [reply([{"type": "text", "value": "A"}, {"type": "text", "value": "B"}, {"type": "tool_call", "value": ADD}])],
        [reply("AB", tool_calls=[call(a=3)])],
    ),
    "Hermes": (
        [
            {"from": "gpt", "value": f"<tool_call>{ADD}</tool_call>"},
            {"from": "tool", "value": "<tool_response>\n7\n</tool_response>\n" * 2},
        ],
        [reply(f"<tool_call>{ADD}</tool_call>"), RESULT, RESULT],
    ),
    "tags in the text": ([reply("<think>a</think>b")], [reply("<think>a</think>b")]),
    **{
        key: ([reply("A", **{key: " Hm"})], [reply("A", reasoning_content=" Hm")])
        for key in ("reasoning_content", "reasoning", "thinking")
    },
    **{
        f"masked by {key}": ([reply("A", **{key: off}), reply("B", **{key: on})], [reply("A", loss=False), reply("B")])
        for key, off, on in [
            ("loss", False, True),
            ("loss_mask", 0, 1),
            ("weight", 0.0, 1.0),
            ("train", "false", None),
            ("masked", True, False),
        ]
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_read_to_one_form_which_reads_as_itself(name):
    turns, expected = SPELLINGS[name]
    messages = read_messages([ASK, *turns])
    assert messages == [ASK, *expected]
    assert read_messages(messages) == messages
    assert read_messages(messages[1:2]) == messages[1:2]


def test_the_nulls_that_a_table_adds_are_taken_out():
    rows = [[ASK, reply(tool_calls=[each]), RESULT, reply("A", loss=False)] for each in BOTH]
    table = pa.table({"messages": rows})
    for read in (table["messages"].to_pylist(), table.to_pandas()["messages"]):
        assert [read_messages(row) for row in read] == rows


def test_a_null_among_arguments_that_no_table_held_is_kept():
    messages = [ASK, reply(tool_calls=[call(a=None)])]
    assert read_messages(messages) == messages


def test_a_result_may_answer_a_call_in_the_earlier_messages():
    assert read_messages([RESULT], earlier=[ASK, reply(tool_calls=[call()])]) == [RESULT]


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([{"role": "narrator", "content": "x"}], "unknown role 'narrator' in turn 2"),
        (["x"], "'x' in turn 2, which is no message"),
        ([{"role": "user", "body": "x"}], 'no "content" in turn 2'),
        ([RESULT], "result without its call in turn 2"),
        ([reply("A"), RESULT], "result without its call in turn 3"),
        ([reply(tool_calls=[call()]), RESULT, RESULT], "result without its call in turn 4"),
        ([reply(tool_calls=[call(id="c")]), RESULT | {"tool_call_id": "d"}], "no call has the id 'd'"),
        ([{"from": "function_call", "value": ADD[:-1]}], "call that cannot be read in turn 2"),
        ([reply(function_call={"name": "add", "arguments": "[1]"})], "arguments of add"),
        ([reply([{"type": "image", "image": "a.png"}])], "part that is not text in turn 2"),
        ([reply("A", weight=0.5)], "weight=0.5 in turn 2"),
        ([reply("A", mask=True)], "key 'mask' in turn 2"),
        ([reply([{"type": "text", "text": "A", "loss": False}])], "only a whole turn"),
        ([reply("A", reasoning="a", thinking="b")], "two different thoughts"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_turn(turns, cause):
    with pytest.raises(BadConversation, match=cause):
        read_messages([ASK, *turns])


def test_keys_that_are_left_out_are_named():
    turns = [ASK | {"lang": "en", "score": None}, reply([{"type": "thinking", "thinking": "a", "signature": "s"}])]
    assert list(unread_keys(turns)) == ["lang", "signature"]


def test_tools_are_read_to_openais_form():
    schema = {"type": "object", "properties": {"a": {"type": "integer", "default": None}}}
    function = {"name": "add", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    flat = [{"type": "function"} | function]
    for value in (tools, json.dumps([function]), [json.dumps(function)], flat, {"name": "add", "input_schema": schema}):
        assert read_tools(value) == tools
    for properties in (json.dumps(schema["properties"]), {"a": json.dumps(schema["properties"]["a"])}):
        assert read_tools([function | {"parameters": schema | {"properties": properties}}]) == tools
    assert [read_tools(value) for value in (None, "", "[]", [], float("nan"))] == [[]] * 5
    bare = [{"name": "f", "parameters": {"properties": {key: {"type": "string"}}}} for key in "ab"]
    assert [tool["function"] for tool in read_tools(pa.array(bare).to_pylist())] == bare
    for value in ("add, neg", [{"type": "web_search"}]):
        with pytest.raises(BadConversation, match="tools that cannot be read"):
            read_tools(value)
