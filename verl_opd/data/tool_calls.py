"""Reads tools, and calls of them, in their usual spellings. Raises ValueError with what is wrong with one."""

import json
import re
from contextlib import suppress
from typing import Any

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_CALL_START = re.compile(r"<tool_call>|[\[{]")
_BETWEEN_CALLS = re.compile(r"(?:\s|</?tool_call>)*")
# Real values of a JSON schema. Any other null in a tool shows that a table has padded it.
_MAY_BE_NULL = ("default", "const")


class _Verbatim(dict[str, Any]):
    """An object whose nulls are its own, so that a second reading keeps them too."""


def read_calls(value: Any, from_table: bool) -> list[dict[str, Any]]:
    """A table gives each call's arguments the keys of all the others, as nulls. Those are taken out."""
    if isinstance(value, str):
        return read_calls(_parsed(value), from_table=False) if value.strip() else []
    if isinstance(value, list):
        return [call for each in value for call in read_calls(each, from_table)]
    if not isinstance(value, dict):
        raise ValueError(f"{value!r:.60} is not an object")
    function = value.get("function") or value
    if isinstance(function, str):
        function, from_table = _parsed(function), False
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not name:
        raise ValueError(f"{value!r:.60} names no function")
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) not in (None, "")), {})
    is_padded = from_table and isinstance(arguments, dict) and not isinstance(arguments, _Verbatim)
    for _ in range(2):  # some writers encode the text once more
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {name} are {arguments!r:.60}, not an object")
    arguments = without_nulls(arguments) if is_padded else _verbatim(arguments)
    call_id = next((str(value[key]) for key in ("id", "call_id") if value.get(key) not in (None, "")), None)
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"id": call_id} | call if call_id else call]


def split_at_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """ShareGPT's `function_call` turn: the words before the calls, such as a thought, and the calls."""
    thought, end, _ = text.partition("</think>") if text.lstrip()[:1] not in "[{" else ("", "", "")
    for start in _CALL_START.finditer(text, len(thought + end) if end else 0):
        with suppress(json.JSONDecodeError, RecursionError):
            values = _json_values(text, start.start())
            return text[: start.start()], read_calls(values, from_table=False)
    raise ValueError(f"{text!r:.60} does not end in valid JSON")


def read_definitions(value: Any, is_exact: bool = False) -> list[dict[str, Any]]:
    if value is None or value != value:  # NaN is pandas' empty cell
        return []
    if isinstance(value, str):
        return read_definitions(_parsed(value), is_exact=True) if value.strip() else []
    if isinstance(value, list):
        return [tool for each in value for tool in read_definitions(each, is_exact)]
    if not isinstance(value, dict):
        raise ValueError(f"{value!r:.60} is not an object")
    if not (is_exact or isinstance(value, _Verbatim)) and _is_padded(value):
        value = without_nulls(value)
    if isinstance(value.get("function"), dict):
        function, beside = value["function"], {key: value[key] for key in value if key not in ("type", "function")}
    else:
        function, beside = {key: value[key] for key in value if key != "type"}, {}
    if not function.get("name") or value.get("type") not in (None, "function", "custom"):
        raise ValueError(f"{value!r:.60} is not a function with a name")
    function = {"parameters" if key in ("input_schema", "inputSchema") else key: function[key] for key in function}
    if "parameters" in function:
        function["parameters"] = _schema(function["parameters"])
    return [_verbatim({"type": "function", "function": function} | beside)]


def _schema(value: Any) -> Any:
    """Objects that differ in their keys are often saved as JSON text, by people and by `datasets`."""
    if isinstance(value, str):
        value = _parsed(value) if value.strip() else {}
    if not isinstance(value, dict) or not value.get("properties"):
        return value
    properties = _parsed(value["properties"]) if isinstance(value["properties"], str) else value["properties"]
    if isinstance(properties, dict):
        properties = {
            name: each if isinstance(each, str) and not each.startswith("{") else _schema(each)
            for name, each in properties.items()
        }
    return value | {"properties": properties}


def _json_values(text: str, position: int) -> list[Any]:
    values = []
    while (position := gap.end() if (gap := _BETWEEN_CALLS.match(text, position)) else position) < len(text):
        value, position = json.JSONDecoder(strict=False).raw_decode(text, position)
        values.append(value)
    return values


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise ValueError(f"{text!r:.60} is not valid JSON") from None


def _verbatim(value: dict[str, Any]) -> dict[str, Any]:
    return value if value == without_nulls(value) else _Verbatim(value)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_padded(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key not in _MAY_BE_NULL if item is None else _is_padded(item) for key, item in value.items())
    return isinstance(value, list) and any(map(_is_padded, value))
