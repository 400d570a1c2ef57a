"""A chat template's habits, learnt by having it render made-up conversations."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from verl_opd.chat.prefixes import shared_length
from verl_opd.chat.thoughts import Tags, open_thinking
from verl_opd.data.messages import Message

Tools = Sequence[dict[str, Any]]
Render = Callable[[list[Message], Tools, bool], str]  # the last argument is `add_generation_prompt`

_QUESTION, _ANSWER, _THOUGHT, _ARGUMENT, _NEXT = "TheQuestion", "TheAnswer", "TheThought", "TheArgument", "TheNext"
_ASKED: Message = {"role": "user", "content": _QUESTION}
_ANSWERED: Message = {"role": "assistant", "content": _ANSWER}
_FUNCTION: dict[str, Any] = {"name": "look_up", "arguments": {"word": _ARGUMENT}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "One."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Finds.", "parameters": _PARAMETERS}}]
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_ID = "call{:05d}"  # Mistral's templates demand nine letters or digits
BEGUN_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")
_TAG = re.compile(r"<[^<>]*>")


@dataclass(frozen=True)
class Spelling:
    """The form in which a template takes messages. Given another, many write nothing and do not complain."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    needs_call_ids: bool = False

    def of(self, messages: list[Message]) -> list[Message]:
        spelt, calls, unanswered = [], 0, []
        for message in map(dict, messages):
            if message.get("tool_calls"):
                numbered = enumerate(message["tool_calls"], start=calls)
                message["tool_calls"] = [self._call(call, number) for number, call in numbered]
                calls, unanswered = calls + len(message["tool_calls"]), list(message["tool_calls"])
                if self.null_beside_calls and not message["content"]:
                    message["content"] = None
            elif message["role"] == "tool" and unanswered:
                named = (call for call in unanswered if call.get("id") == message.get("tool_call_id"))
                unanswered.remove(call := next(named, unanswered[0]))
                origin = {"name": call["function"]["name"]} | ({"tool_call_id": call["id"]} if "id" in call else {})
                message = origin | message
            if self.content_as_parts and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            spelt.append(message)
        return spelt

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function = call["function"]
        if self.arguments_as_text:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return ({"id": _CALL_ID.format(number)} if self.needs_call_ids else {}) | call | {"function": function}


class Dialect:
    def __init__(self, render: Render, tags: Tags) -> None:
        self._render, self.tags = render, tags

    def _tried(self, *messages: Message, spelling: Spelling | None = None, as_prompt: bool = False) -> str:
        """What follows the question; nothing where the template raises."""
        tools = _TOOLS if any("tool_calls" in message for message in messages) else []
        try:
            text = self._render((spelling or self.spelling).of([_ASKED, *messages]), tools, as_prompt)
        except Exception:
            return ""
        _, found, rest = text.rpartition(_QUESTION)
        return found and found + rest

    @cached_property
    def spelling(self) -> Spelling:
        plain, parts = Spelling(), Spelling(content_as_parts=True)
        chosen = parts if not self._tried(spelling=plain) and self._tried(spelling=parts) else plain
        for ids, null, text in product((False, True), repeat=3):
            each = replace(chosen, needs_call_ids=ids, null_beside_calls=null, arguments_as_text=text)
            written = self._tried(_CALLING, spelling=each)
            if _ARGUMENT in written and str(_FUNCTION["arguments"]) not in written:
                return replace(each, needs_call_ids=ids or self._matches_results_by_id(each))
        return chosen

    def _matches_results_by_id(self, spelling: Spelling) -> bool:
        """Without ids, such a template gives every result to the last call."""
        calls = [{"type": "function", "function": _FUNCTION | {"name": name}} for name in ("look_up", "other")]
        result: Message = {"role": "tool", "content": _NEXT}
        turns = [_CALLING | {"tool_calls": calls}, result, result]
        with_ids = self._tried(*turns, spelling=replace(spelling, needs_call_ids=True))
        return _CALL_ID.format(0) not in with_ids and with_ids != self._tried(*turns, spelling=spelling)

    @cached_property
    def _prompt(self) -> str:
        return self._tried(as_prompt=True)

    @cached_property
    def _answer(self) -> str:
        return self._tried(_ANSWERED)

    @cached_property
    def writes_prompts_only(self) -> bool:
        """As one for a base model may, such as `Q: … A:`, which would take an answer for another question."""
        goes_on = _ANSWER in self._answer and self._answer.startswith(self._prompt.rstrip())
        return bool(self._prompt) and self._prompt == self._tried() and not goes_on

    @cached_property
    def joins_turns(self) -> bool:
        """It writes nothing between a question and its answer, so the question's own text can open a thought."""
        return self._prompt.rstrip() == _QUESTION

    @cached_property
    def shows_tools(self) -> bool:
        asked = self.spelling.of([_ASKED])
        return self._render(asked, _TOOLS, True) != self._render(asked, [], True)

    @cached_property
    def thought_keys(self) -> dict[bool, str | None]:
        """The key of a message under which it takes a thought, by whether the message has calls."""
        return {
            has_calls: next((key for key in _THOUGHT_KEYS if _THOUGHT in self._tried(turn | {key: _THOUGHT})), None)
            for has_calls, turn in ((False, _ANSWERED), (True, _CALLING))
        }

    @cached_property
    def _with_tagged_thought(self) -> str:
        return self._tried(_ANSWERED | {"content": _THOUGHT.join(self.tags) + _ANSWER})

    @cached_property
    def strips_thoughts(self) -> bool:
        """Even that of the last turn, as DeepSeek-R1's does."""
        return _THOUGHT not in self._with_tagged_thought

    @cached_property
    def forbids_thoughts(self) -> bool:
        """Its prompts close the thought, and it has no way to write another in that one's place."""
        is_closed = self._prompt.rstrip().endswith(self.tags[1])
        return is_closed and (self.strips_thoughts or self._with_tagged_thought.count(self.tags[1]) > 1)

    @cached_property
    def thought_opening(self) -> str:
        """The `<think>` at which its prompts end, if any."""
        return open_thinking(self._prompt)

    @cached_property
    def opens_every_answer(self) -> bool:
        return bool(open_thinking(self._answer.partition(_ANSWER)[0]))

    @cached_property
    def answer_header(self) -> str:
        """What a model writes before the first word of an answer, other than an empty thought."""
        header = self._sampled(self._answer).partition(_ANSWER)[0]
        is_more = header.replace(self.tags[0].strip(), "").replace(self.tags[1], "").strip()
        return header if is_more and self._answer.startswith(self._prompt) and _ANSWER in self._answer else ""

    @cached_property
    def thought_headers(self) -> Tags | None:
        """Where answers have a header: what a model writes before a thought, and between that and the answer."""
        if not (self.answer_header and (key := self.thought_keys[False])):
            return None
        before, _, rest = self._sampled(self._tried(_ANSWERED | {key: _THOUGHT})).partition(_THOUGHT)
        return before, rest.partition(_ANSWER)[0]

    @cached_property
    def ending(self) -> str:
        """What follows the last answer of a conversation."""
        return self._answer.partition(_ANSWER)[2]

    @cached_property
    def ending_tags(self) -> list[str]:
        return _TAG.findall(self.ending)

    @cached_property
    def before_next_turn(self) -> dict[bool, str]:
        """What stands between an assistant's turn and the next message, by whether the turn has calls."""
        answered = self._tried(_ANSWERED, {"role": "user", "content": _NEXT}, as_prompt=True)
        called = self._tried(_CALLING, {"role": "tool", "content": _NEXT}, as_prompt=True)
        return {
            False: answered.partition(_ANSWER)[2].partition(_NEXT)[0],
            True: called.partition(_ARGUMENT)[2].partition(_NEXT)[0],
        }

    @cached_property
    def sample_call(self) -> str:
        """As its model writes one, after any thought. Empty if it has no format for calls."""
        text = self._tried(_CALLING)
        prompt = BEGUN_TAG.sub("", text[: shared_length(text, self._prompt)])  # two tags may begin alike
        call = text[len(prompt) :].rstrip().removesuffix(self.ending.strip())
        return call.rpartition(self.tags[1])[2].strip() if _ARGUMENT in call else ""

    def writes_calls_unlike(self, other: "Dialect") -> bool:
        """White space aside, if it has a format for them."""
        return bool(self.sample_call) and "".join(self.sample_call.split()) != "".join(other.sample_call.split())

    def takes_calls_of(self, writer: "Dialect") -> bool:
        """Whether a call that the other template's model has written is, as plain text, a call in this one."""
        call = writer.sample_call
        as_text, as_call = self._tried(_ANSWERED | {"content": call}), self._tried(_CALLING)
        # Where the next speaker's token ends a turn, a call that is text would end as an answer does.
        return _ARGUMENT in call and bool(self.ending.strip()) and "".join(as_text.split()) == "".join(as_call.split())

    def _sampled(self, text: str) -> str:
        return text[shared_length(text, self._prompt) :]
