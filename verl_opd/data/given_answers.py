"""A row's prompt, tools and given answer as one conversation, however its file spells them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from verl_opd.data.messages import BadConversation, Message, read_messages, read_tools, says_something
from verl_opd.data.records import TOOLS_COLUMN, stopped_column

_MOST_MARKUP_TOKENS = 64  # that a template writes within one turn
_TURN_KEYS = {"tool_calls", "function_call", "reasoning_content", "reasoning", "thinking"}


def read_prompt(messages: Sequence[Message]) -> list[Message]:
    """Only calls and thoughts change, since a prompt may hold images, and keys for the user's own template."""
    prompt = []
    for number, message in enumerate(messages, start=1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise BadConversation(f'has {message!r:.60} in its prompt, which is no message with a "role"')
        fields = {"content": ""} | {key: value for key, value in message.items() if value is not None}
        is_begun_in_parts = number == len(messages) and not isinstance(fields["content"], str)
        if fields["role"] == "assistant" and (_TURN_KEYS & fields.keys() or is_begun_in_parts):
            (turn,) = read_messages([message])
            fields = {key: value for key, value in fields.items() if key not in _TURN_KEYS} | turn
        prompt.append(fields)
    return prompt


def tools_of(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    return read_tools(row.get(TOOLS_COLUMN))


def is_begun(prompt: Sequence[Message]) -> bool:
    """Whether it ends with the first words of the assistant's answer."""
    return bool(len(prompt)) and isinstance(prompt[-1], dict) and prompt[-1].get("role") == "assistant"


@dataclass(frozen=True)
class Conversation:
    prompt: list[Message]
    turns: list[Message]  # the first and the last are the assistant's, and are trained
    has_stopped: bool = True  # False if the last was cut off where it was written
    tools: list[dict[str, Any]] = field(default_factory=list)
    continues_prompt: bool = False  # the prompt ends with the first turn's first words

    @property
    def most_tokens(self) -> int | None:
        """A bound that takes no tokenizer, for a single turn of text."""
        if len(self.turns) > 1 or self.turns[0].keys() - {"role", "content"}:
            return None
        return len(self.turns[0]["content"].encode(errors="replace")) + _MOST_MARKUP_TOKENS

    def without_endings(self, names: tuple[str, ...]) -> "Conversation":
        """Data sets may spell out the stop token, which the template writes too."""
        turns = []
        for turn in self.turns:
            text = turn["content"].rstrip()
            name = next((name for name in names if turn["role"] == "assistant" and text.endswith(name)), None)
            turns.append(turn | {"content": text.removesuffix(name)} if name else turn)
        return replace(self, turns=turns)


def conversation_of(prompt: Sequence[Message], row: Mapping[str, Any], column: str) -> Conversation:
    """The column holds a text, the turns that follow the prompt, or a whole conversation in the prompt's place."""
    value, prompt = row.get(column), read_prompt(prompt)
    if value is None or isinstance(value, str):
        value = [{"role": "assistant", "content": value or ""}]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadConversation(f"is {value!r:.40}, which is neither text nor a list of {{role, content}} messages")
    messages = read_messages(value, earlier=prompt)
    trained = [number for number, each in enumerate(messages) if each["role"] == "assistant" and each.get("loss", True)]
    if not trained:
        raise BadConversation("has no turn of the assistant that is trained" if messages else "is empty")
    if not all(says_something(messages[number]) for number in trained):
        raise BadConversation("is empty" if len(messages) == 1 else "has an empty turn of the assistant")
    follows = messages[0]["role"] in ("assistant", "tool")
    if (stopped := row.get(stopped_column(column))) not in (None, True, False):
        raise BadConversation(f"has {stopped_column(column)}={stopped!r:.20}, which must be true, false or null")
    return Conversation(
        prompt=(prompt if follows else []) + messages[: trained[0]],
        turns=messages[trained[0] : trained[-1] + 1],
        has_stopped=stopped is None or bool(stopped) or trained[-1] < len(messages) - 1,
        tools=tools_of(row),
        continues_prompt=trained[0] == 0 and is_begun(prompt),
    )
