"""The one reader of messages, for `prepare` and for training: each usual spelling in, one form out.

A message has `role` and `content`. Only where they have a value, it also has `reasoning_content`, `tool_calls`
(whose `arguments` are a dict), `tool_call_id`, `name`, and `loss`, which is False on a masked turn of the assistant.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from verl_opd.data.tool_calls import read_calls, read_definitions, split_at_calls

Message = dict[str, Any]

_CALLING_ROLES = ("function_call", "tool_call")  # the assistant, with its calls as JSON in the text
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
ROLES = frozenset(_ROLES.values())
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id")
# The value of each that means "train on this turn".
_MASK_KEYS = {
    **dict.fromkeys(("loss", "loss_mask", "step_loss_mask", "weight", "loss_weight", "loss_scale"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
_UNCLEAR_MASK_KEYS = ("mask", "train_detail")  # either way round, and spans of characters
TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_READ_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *_CALL_ID_KEYS, *_MASK_KEYS, "name"}
_READ_PART_KEYS = _READ_KEYS | {"type", "id", "input", "arguments", "function"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "video", "video_url", "audio", "input_audio", "document", "file")
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


class BadConversation(ValueError):
    """The message continues "the conversation ..."."""


def read_messages(value: list[Any], earlier: Sequence[Message] = ()) -> list[Message]:
    """The text is left as it is. `earlier` are the messages before, as read here, whose calls a result may answer."""
    turns = _as_lists(value)
    # A table gives every message the same keys.
    from_table = all(isinstance(turn, dict) and turn.keys() == turns[0].keys() for turn in turns)
    messages = list(earlier)
    for number, turn in enumerate(turns, start=1):
        where = f"in turn {number}"
        for message in _read_turn(turn, from_table, where):
            if message["role"] == "tool":
                messages += _results(message, messages, where)
            elif len(messages) > len(earlier) and _goes_on_with_calls(messages[-1], message, turn):
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages[len(earlier) :]


def read_tools(value: Any) -> list[dict[str, Any]]:
    """In OpenAI's form, which chat templates take."""
    try:
        return read_definitions(_as_lists(value))
    except ValueError as error:
        raise BadConversation(f"has tools that cannot be read ({error})") from error


def says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message


def unread_keys(turns: list[Any]) -> Iterator[str]:
    """The keys, of messages and of their parts, whose values `read_messages` leaves out."""
    for turn in turns:
        yield from (key for key in turn if key not in _READ_KEYS and _is_given(turn[key]))
        content = _first(turn, _CONTENT_KEYS)
        for part in content if isinstance(content, list) and _is_parts(content) else []:
            yield from (key for key in part if key not in _READ_PART_KEYS and _is_given(part[key]))


def _read_turn(turn: Any, from_table: bool, where: str) -> list[Message]:
    """Several messages, where a turn holds the results of tools among its parts."""
    if not isinstance(turn, dict) or not (speaker := _speaker(turn)):
        raise BadConversation(f'has {turn!r:.60} {where}, which is no message with a "role" and a "content"')
    if speaker not in _ROLES:
        raise BadConversation(f"has the unknown role {speaker!r:.40} {where}")
    if not any(key in turn for key in (*_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS)):
        raise BadConversation(f'has no "content" {where}, only {", ".join(map(repr, turn)):.60}')
    role = _ROLES[speaker]
    contents = [turn[key] for key in _CONTENT_KEYS if _is_given(turn.get(key))]
    thoughts = [turn[key] for key in _REASONING_KEYS if _is_given(turn.get(key))]
    for what, values in (("contents", contents), ("thoughts", thoughts)):
        if any(each != values[0] for each in values):
            raise BadConversation(f"has two different {what} {where}, under two names")
    if thoughts and not isinstance(thoughts[0], str):
        raise BadConversation(f"has reasoning that is not text {where} ({thoughts[0]!r:.60})")
    content = contents[0] if contents else ""
    try:
        calls = read_calls(_first(turn, _CALL_KEYS) or [], from_table)
        if speaker in _CALLING_ROLES and not calls:
            is_text = isinstance(content, str)
            content, calls = split_at_calls(content) if is_text else ("", read_calls(content, from_table))
        parts = _Parts(content, role, from_table, where)
    except BadConversation:
        raise
    except ValueError as error:
        raise BadConversation(f"has a tool call that cannot be read {where} ({error})") from error
    calls += [call for call in parts.calls if call not in calls]
    if calls and role != "assistant":
        raise BadConversation(f"has a tool call {where}, which is a turn of the {role}")
    thought = thoughts[0] if thoughts else ""
    optional = {
        "reasoning_content": thought if thought == parts.thought else thought + parts.thought,
        "tool_calls": calls,
        "tool_call_id": _text(_first(turn, _CALL_ID_KEYS), where),
        "name": _text(turn.get("name"), where),
    }
    message = {"role": role, "content": parts.text} | {key: item for key, item in optional.items() if item}
    if role == "assistant" and not _is_trained(turn, where):
        message["loss"] = False
    return parts.results if parts.results and not (parts.text or calls) else [*parts.results, message]


class _Parts:
    """A turn's content, sorted by kind."""

    def __init__(self, content: Any, role: str, from_table: bool, where: str) -> None:
        self.text = self.thought = ""
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []
        parts = content if isinstance(content, list) else [content]
        if role == "tool" and isinstance(content, list | dict) and not _is_parts(parts):
            parts = [json.dumps(content, ensure_ascii=False, default=str)]
        for part in parts:
            if isinstance(part, dict):
                self._add(part, role, from_table, where)
            else:
                self.text += _text(part, where)

    def _add(self, part: dict[str, Any], role: str, from_table: bool, where: str) -> None:
        kind, value = part.get("type"), _first(part, _CONTENT_KEYS)
        if role == "assistant" and not _is_trained(part, where):
            raise BadConversation(f"masks a part of the content {where}, and only a whole turn can be masked")
        if kind in _TEXT_PARTS and any(isinstance(part.get(key), str) for key in _CONTENT_KEYS):
            self.text += _text(value, where)
        elif kind in ("thinking", "reasoning"):
            self.thought += _text(_first(part, _REASONING_KEYS) or value, where)
        elif kind in ("tool_use", "tool_call"):
            self.calls += read_calls(value or part, from_table)
        elif kind == "tool_result":
            self.results += _read_turn(part | {"role": "tool", "content": value}, from_table, where)
        else:
            raise BadConversation(f"has a part that is not text {where} ({kind or part!r:.60})")


def _is_parts(items: list[Any]) -> bool:
    """A tool's result may be any JSON, so only the types that parts have make it a list of parts."""
    return all(
        isinstance(item, dict)
        and (
            item.get("type") in (*_MEDIA_PARTS, "thinking", "reasoning", "tool_use", "tool_call", "tool_result")
            or (item.get("type") in _TEXT_PARTS[1:] and any(isinstance(item.get(key), str) for key in _CONTENT_KEYS))
        )
        for item in items
    ) and bool(items)


def _is_trained(turn: dict[str, Any], where: str) -> bool:
    for key in _UNCLEAR_MASK_KEYS:
        if _is_given(turn.get(key)):
            raise BadConversation(f'has the key {key!r} {where}; a whole turn is masked with "loss": false')
    is_trained = True
    for key in _MASK_KEYS.keys() & turn.keys():
        if _is_given(turn[key]):
            truth = TRUTHS.get(str(turn[key]).strip().lower())
            if truth is None:
                raise BadConversation(
                    f"has {key}={turn[key]!r:.40} {where}, and a turn is either trained (1) or masked (0)"
                )
            is_trained &= truth == _MASK_KEYS[key]
    return is_trained


def _goes_on_with_calls(last: Message, message: Message, turn: dict[str, Any]) -> bool:
    """Some formats give each call of one reply a turn of its own."""
    return (
        _speaker(turn) in _CALLING_ROLES
        and last["role"] == "assistant"
        and last.get("loss") == message.get("loss")
        and message.keys() - {"loss"} == {"role", "content", "tool_calls"}
        and not message["content"].strip()
    )


def _results(result: Message, before: list[Message], where: str) -> list[Message]:
    """The result, once its call is found."""
    answered = next((count for count, each in enumerate(reversed(before)) if each["role"] != "tool"), len(before))
    caller = before[-answered - 1] if answered < len(before) else {}
    calls, call_id = caller.get("tool_calls", []), result.get("tool_call_id")
    if call_id and any(call.get("id") == call_id for each in before for call in each.get("tool_calls", [])):
        return [result]
    if answered < len(calls) and not (call_id and all("id" in call for call in calls)):
        return [result]
    if not calls and caller.get("role") == "assistant" and "<tool_call>" in caller["content"]:
        # Hermes' format spells out the tags, and a template would put a second pair around a result.
        is_tagged = result["content"].lstrip().startswith("<tool_response>")
        if is_tagged and not _TAGGED_RESULT.sub("", result["content"]):
            return [result | {"content": text} for text in _TAGGED_RESULT.findall(result["content"])]
        return [result]
    named = f" (no call has the id {call_id!r:.40})" if call_id else ""
    raise BadConversation(f"has a tool result without its call {where}{named}")


def _speaker(turn: dict[str, Any]) -> str:
    speaker = _first(turn, _ROLE_KEYS)
    return speaker.strip().lower() if isinstance(speaker, str) else ""


def _first(turn: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((turn[key] for key in keys if _is_given(turn.get(key))), None)


def _is_given(value: Any) -> bool:
    return value is not None and value != "" and value == value  # NaN is pandas' empty cell


def _text(value: Any, where: str) -> str:
    if isinstance(value, list | dict):
        raise BadConversation(f"has {value!r:.60} {where}, where text should be")
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadConversation(f"has a value that is binary, not UTF-8 text, {where}") from None
    if not _is_given(value):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _as_lists(value: Any) -> Any:
    """pandas gives each list of a Parquet file as an array."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return type(value)({key: _as_lists(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    return _as_lists(value.tolist()) if hasattr(value, "tolist") else value
