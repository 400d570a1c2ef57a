"""Sorts the messages of one record into the prompt that the student answers, and the response that it trains on.

A response is the turns after the prompt if it begins with the assistant's, and otherwise a whole conversation.
"""

from typing import NamedTuple

from verl_opd.data.cells import Cells, trimmed
from verl_opd.data.messages import BadConversation, Message, says_something
from verl_opd.data.notes import Notes
from verl_opd.data.records import Record
from verl_opd.data.templates import Template
from verl_opd.data.values import is_empty
from verl_opd.errors import UserError

_INSTRUCTING_ROLES = ("system", "developer")


class Exchange(NamedTuple):
    prompt: list[Message]
    response: list[Message]

    @property
    def is_whole(self) -> bool:
        return bool(self.response) and self.response[0]["role"] != "assistant"

    def wrapped(self, template: Template) -> "Exchange":
        """In a whole conversation, the template goes around the question of the last trained reply."""
        if not self.is_whole:
            return Exchange(template.apply(self.prompt), self.response)
        end = max(place for place, message in enumerate(self.response) if _is_trained(message))
        return Exchange(template.apply(self.prompt), template.apply(self.response[:end]) + self.response[end:])


class ExchangeReader:
    def __init__(self, record: Record, notes: Notes, takes_response: bool, needs_response: bool) -> None:
        self._record, self._notes, self._cells = record, notes, Cells(record.where, notes)
        self._takes_response, self._needs_response = takes_response, needs_response

    def read(self) -> Exchange:
        """The prompt is empty if the record has none. Raises BadConversation."""
        messages = self._cells.prompt(self._record.prompt)
        parts = self._record.parts
        if len(messages) == 1 and messages[0]["role"] == "user" and self._record.response is None and not parts:
            alone = trimmed(messages)  # the common case, in less time
            return Exchange(alone if alone[0]["content"] else [], [])
        if "input" in parts:
            question, extra = self._question(messages), self._cells.text(parts["input"])
            messages = _with_input(messages, question, extra) or self._cells.prompt(extra)
        if not any(message["content"].strip() for message in messages[: _start_of_replies(messages)]):
            return Exchange([], [])
        response = self._response(messages)
        if "input" in parts and question:
            response = _with_input(response, question, extra)
        history = self._cells.history(parts["history"]) if "history" in parts else []
        system = self._cells.system(parts["system"]) if "system" in parts else []
        if system and messages[0]["role"] in _INSTRUCTING_ROLES and trimmed(messages[:1]) != system:
            self._note("value(s) of the system column are left out, since the conversation has another system message")
        messages = _with_context(messages, system, history)
        if response and response[0]["role"] not in ("assistant", "tool"):
            exchange = self._beside_whole(messages, trimmed(_with_context(response, system, history)))
        elif response:
            exchange = self._before_turns(messages, response, is_history_trained=bool(history))
        elif self._record.is_response_apart and is_empty(self._record.response) and _may_go_on(messages[-1]):
            exchange = Exchange(self._with_first_words(messages), [])
        else:
            exchange = self._split(trimmed(messages))
        return self._with_reasoning(self._if_trained(exchange))

    def _question(self, messages: list[Message]) -> str:
        return next((message["content"].strip() for message in reversed(messages) if message["role"] == "user"), "")

    def _response(self, prompt: list[Message]) -> list[Message]:
        """A column that nobody has asked for must not stop the conversion."""
        try:
            return self._cells.response(self._record.response, prompt)
        except (UserError, BadConversation, UnicodeError) as error:
            if self._needs_response:
                raise
            if self._takes_response:
                note = "value(s) of the column response are neither text nor a reply, and are left out"
                cause = f", which {error}" if isinstance(error, BadConversation) else ""
                self._notes.add(note, self._record.where + cause)
            return []

    def _split(self, messages: list[Message]) -> Exchange:
        """One column holds the conversation."""
        end = _start_of_replies(messages)
        prompt, replies = messages[:end], [reply for reply in messages[end:] if says_something(reply)]
        if len(replies) < len(messages) - end or (replies and not self._takes_response):
            self._note("conversation(s) lost their last assistant reply, which the student will write")
        if not self._takes_response or (self._record.is_response_apart and not replies):
            return Exchange(prompt, [])
        if any(map(_is_trained, replies)):
            self._note("conversation(s) have their last assistant reply moved to the column response")
        if not any(map(_is_trained, prompt)):
            return Exchange(prompt, replies)
        if prompt[0]["role"] == "assistant":  # as a response, it would be taken for turns after the prompt
            self._note("conversation(s) begin with the assistant, so no reply before the last question is trained on")
            return Exchange(prompt, replies)
        return Exchange(prompt, prompt + replies)

    def _before_turns(self, messages: list[Message], turns: list[Message], is_history_trained: bool) -> Exchange:
        while turns and turns[0]["role"] == "tool":  # the student reads these before it answers
            messages, turns = [*messages, turns[0]], turns[1:]
        if turns and turns[0]["role"] != "assistant":
            raise BadConversation("has a response whose tool results are not followed by the assistant")
        prompt, response = trimmed(messages), trimmed(turns)
        if turns and _may_go_on(prompt[-1]) and not _repeats(response[0], prompt[-1]):
            response[0]["content"] = turns[0]["content"].rstrip()
            return Exchange(self._with_first_words(messages), response)
        prompt = self._without_replies(prompt, response)
        return Exchange(
            prompt, prompt + response if is_history_trained and prompt[0]["role"] != "assistant" else response
        )

    def _beside_whole(self, messages: list[Message], whole: list[Message]) -> Exchange:
        prompt, last = trimmed(messages), messages[-1]
        same_turn = whole[len(prompt) - 1]["content"] if len(whole) >= len(prompt) else ""
        if _may_go_on(last) and same_turn.startswith(last["content"].lstrip()) and same_turn != prompt[-1]["content"]:
            return Exchange(self._with_first_words(messages), whole)
        prompt = self._without_replies(prompt, whole)
        if whole[: len(prompt)] != prompt:
            self._note(
                "response(s) are conversations that do not begin with their prompt, and replace it when trained on"
            )
        return Exchange(prompt, whole)

    def _with_first_words(self, messages: list[Message]) -> list[Message]:
        """The white space after them stays, since it is part of what is continued."""
        self._note(
            "prompt(s) end with the assistant's first words, which a response continues; "
            "if those are whole replies, name their column with --response"
        )
        return [*trimmed(messages[:-1]), messages[-1] | {"content": messages[-1]["content"].lstrip()}]

    def _without_replies(self, prompt: list[Message], response: list[Message]) -> list[Message]:
        end = _start_of_replies(prompt)
        if any(reply not in response for reply in prompt[end:]):
            self._note("conversation(s) lost their last assistant reply, since the response is another")
        return prompt[:end]

    def _if_trained(self, exchange: Exchange) -> Exchange:
        response = exchange.response
        if not response or not self._takes_response:
            return Exchange(exchange.prompt, [])
        if not any(map(_is_trained, response)):
            self._note("conversation(s) have no trained turn of the assistant, and so no response")
            return Exchange(exchange.prompt, [])
        while response[-1]["role"] == "assistant" and not says_something(response[-1]):
            response = response[:-1]
        if not _is_trained(response[-1]):
            self._note("response(s) end with turns that are not trained on, so only their earlier replies are")
        return Exchange(exchange.prompt, response)

    def _with_reasoning(self, exchange: Exchange) -> Exchange:
        if not (thought := self._cells.text(self._record.parts.get("reasoning"))):
            return exchange
        last = exchange.response[-1] if exchange.response else {}
        if thought in last.get("content", "") and "</think>" in last["content"]:
            return exchange
        has_place = last.get("role") == "assistant" and exchange.prompt[-1]["role"] != "assistant"
        if not has_place or last.get("reasoning_content", thought) != thought or "</think>" in last["content"]:
            self._note(
                "value(s) of the reasoning column are left out, since the row has no last reply without a thought"
            )
            return exchange
        return Exchange(exchange.prompt, [*exchange.response[:-1], last | {"reasoning_content": thought}])

    def _note(self, note: str) -> None:
        self._notes.add(note, self._record.where)


def _with_input(messages: list[Message], question: str, extra: str) -> list[Message]:
    """Alpaca's input goes after its instruction."""
    return [
        message | {"content": f"{question}\n\n{extra}"}
        if message["role"] == "user" and message["content"].strip() == question
        else message
        for message in messages
    ]


def _with_context(messages: list[Message], system: list[Message], history: list[Message]) -> list[Message]:
    """Each is added where the messages lack it."""
    if not (system or history):
        return messages
    start = next(
        (place for place, each in enumerate(messages) if each["role"] not in _INSTRUCTING_ROLES), len(messages)
    )
    has_history = trimmed(messages[start : start + len(history)]) == history
    return (messages[:start] or system) + ([] if has_history else history) + messages[start:]


def _start_of_replies(messages: list[Message]) -> int:
    """Where the assistant's messages at the end begin."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return end


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "loss" not in message and says_something(message)


def _repeats(response: Message, reply: Message) -> bool:
    """Data sets often hold the last reply a second time, with or without its thought."""
    return response["content"] in (reply["content"], reply["content"].rpartition("</think>")[2].strip())


def _may_go_on(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message and says_something(message)
