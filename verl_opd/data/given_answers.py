"""A given answer as the data holds it, and as the student's tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]
_OPEN_THINKING = re.compile(r"(<[\w:]*think\w*>)\s*$")
# Stands for an answer while a template is rendered, since templates trim answers and drop their thinking.
_PLACE = "GivenAnswerGoesHere"


class BadAnswer(ValueError):
    """The message continues "the answer ..."."""


def stopped_column(column: str) -> str:
    return f"{column}_stopped"


def open_thinking(prompt: str) -> str:
    """The `<think>` at which a template has left a prompt, with the white space after it; or nothing."""
    found = _OPEN_THINKING.search(prompt[-100:])
    return found[0] if found else ""


@dataclass(frozen=True)
class Conversation:
    prompt: Messages
    turns: Messages  # the first and the last are the assistant's
    has_stopped: bool  # False if the last was cut off where it was written

    @property
    def most_tokens(self) -> int | None:
        """A bound that takes no tokenizer, for a single turn: its bytes, a space before them, and the stop."""
        return len(self.turns[0]["content"].encode(errors="replace")) + 2 if len(self.turns) == 1 else None


def conversation_of(prompt: Sequence[dict[str, Any]], row: Mapping[str, Any], column: str) -> Conversation:
    """The column holds a text, the turns that follow the prompt, or a whole conversation in the prompt's place."""
    value = row.get(column)
    if value is None or isinstance(value, str):
        value = [{"role": "assistant", "content": value or ""}]
    if not isinstance(value, list) or not all(isinstance(each, dict) and each.get("role") for each in value):
        raise BadAnswer(f"is {value!r:.40}, which is neither text nor a list of {{role, content}} messages")
    if not value:
        raise BadAnswer("is empty")
    if any(not isinstance(each.get("content"), str) or _has_more_than_text(each) for each in value):
        raise BadAnswer("has a message whose content is not text, or that holds tool calls or reasoning beside it")
    if value[-1]["role"] != "assistant":
        raise BadAnswer(f"ends with a turn of the {value[-1]['role']}, and not of the assistant")
    if any(each["role"] == "assistant" and not each["content"].strip() for each in value):
        raise BadAnswer("is empty" if len(value) == 1 else "has an empty turn of the assistant")
    messages = [{"role": each["role"], "content": each["content"]} for each in value]
    first = next(number for number, each in enumerate(messages) if each["role"] == "assistant")
    stopped = row.get(stopped_column(column))
    return Conversation(messages[:first] or list(prompt), messages[first:], stopped is None or bool(stopped))


def _has_more_than_text(message: dict[str, Any]) -> bool:
    return bool(message.get("tool_calls") or message.get("reasoning_content"))


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    mask: list[int]  # 1 in the assistant's turns
    is_cut: bool


class AnswerTokenizer:
    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any], stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._options, self._stop_ids = tokenizer, template_options, stop_ids
        question = {"role": "user", "content": "Why?"}
        self._opened = open_thinking(self._rendered([question], add_generation_prompt=True)).strip()
        ending = self._encoded(self._after_last_answer([question, {"role": "assistant"}], add_generation_prompt=False))
        fallback = tokenizer.eos_token_id if tokenizer.eos_token_id in stop_ids else stop_ids[0]
        self.stop_id = next((token for token in ending[:2] if token in stop_ids), fallback)

    def tokens(self, conversation: Conversation, limit: int) -> Tokens:
        ids: list[int] = []
        mask: list[int] = []
        turns = conversation.turns
        for number, turn in enumerate(turns):
            if turn["role"] != "assistant":
                continue
            between = self._between([*conversation.prompt, *turns[:number]]) if number else []
            answer = self._answer(turn["content"])
            if conversation.has_stopped or number < len(turns) - 1:
                answer.append(self.stop_id)
            ids += between + answer
            mask += [0] * len(between) + [1] * len(answer)
            if len(ids) > limit:
                break
        end = max((place + 1 for place, counts in enumerate(mask[:limit]) if counts), default=0)
        return Tokens(ids[:end], mask[:end], is_cut=len(ids) > limit)

    def _answer(self, text: str) -> list[int]:
        """Data sets may spell out what the template already writes: the opening of a thought, and the stop."""
        if self._opened and text.lstrip().startswith(self._opened):
            text = text.lstrip().removeprefix(self._opened).lstrip()
        ids = self._encoded(text)
        return ids[:-1] if ids and ids[-1] in self._stop_ids else ids

    def _between(self, earlier: Messages) -> list[int]:
        """From after the stop token of the last answer among them to where the next one begins."""
        ids = self._encoded(self._after_last_answer(earlier, add_generation_prompt=True))
        return ids[ids.index(self.stop_id) + 1 :] if self.stop_id in ids[:2] else ids

    def _after_last_answer(self, messages: Messages, add_generation_prompt: bool) -> str:
        places = [each | {"content": _PLACE} if each["role"] == "assistant" else each for each in messages]
        _, found, rest = self._rendered(places, add_generation_prompt).rpartition(_PLACE)
        if add_generation_prompt and not found:
            raise BadAnswer("has several turns, and the chat template leaves out those of the assistant")
        return rest if found else ""

    def _rendered(self, messages: Messages, add_generation_prompt: bool) -> str:
        options = {**self._options, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def _encoded(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
