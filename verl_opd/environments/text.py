"""Default translations between a model's text and an OpenEnv environment's actions and observations."""

import json
import re
from typing import Any

# What OpenEnv's own text environments call their action's field.
_USUAL_TEXT_FIELD = "message"
_NUMBER = re.compile(r"-?\d{1,18}(?:\.\d+)?")


def text_to_action(text: str, schema: dict[str, Any] | None = None) -> dict[str, Any]:
    """Read an action from a model's turn, given the JSON schema of the environment's actions.

    Reasoning up to `</think>` is dropped. Then the last JSON object that names a field of the action is the action.
    Failing that, an action with only one field to fill gets the text, or its last number if the field is numeric.
    Anything else becomes an action that the server rejects, so that the model is told what was missing.
    """
    answer = text.rpartition("</think>")[2].strip()
    fields = _fields(schema)
    for candidate in reversed(_json_objects(answer)):
        # Code or prose may hold braces that were not meant as an action.
        if schema is None or candidate.keys() & fields.keys():
            return candidate
    if schema is None:
        return {_USUAL_TEXT_FIELD: answer}

    name = _sole_field(schema)
    if name is None:
        # An empty action would be accepted if every field has a default.
        return {} if schema.get("required") else {"unreadable_text": answer}
    numbers = _NUMBER.findall(answer)
    types = _types(fields[name], schema)
    if numbers and types & {"integer", "number"} and "string" not in types:
        return {name: float(numbers[-1]) if "." in numbers[-1] else int(numbers[-1])}
    return {name: answer}


def observation_to_text(observation: dict[str, Any]) -> str:
    """A lone field as it is, several as `name: value` lines. Metadata is left out: it may hold the solution."""
    shown = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in observation.items()
        if name not in ("metadata", "reward", "done") and value not in (None, "", [], {})
    }
    if len(shown) == 1 and isinstance(observation[next(iter(shown))], str):
        return next(iter(shown.values()))
    return "\n".join(f"{name}: {value}" for name, value in shown.items())


def describe_rejection(error: dict[str, Any], schema: dict[str, Any] | None) -> str:
    """Tell the model, briefly, why the server did not take its action."""
    problems = [f"{'.'.join(map(str, item.get('loc', ())))}: {item.get('msg')}" for item in error.get("errors", ())]
    text = f"Invalid action: {'; '.join(problems) or error.get('message')}"
    if problems and schema is not None and _sole_field(schema) is None:
        text += f". Reply with a JSON object with the fields {', '.join(_fields(schema))}."
    return text


def _fields(schema: dict[str, Any] | None) -> dict[str, Any]:
    return {name: field for name, field in (schema or {}).get("properties", {}).items() if name != "metadata"}


def _sole_field(schema: dict[str, Any]) -> str | None:
    """The field that plain text is meant for, if there is no doubt."""
    fields = _fields(schema)
    names = schema.get("required") or list(fields)
    if len(names) != 1 or _types(fields.get(names[0], {}), schema) & {"object", "array"}:
        return None
    return names[0]


def _types(field: dict[str, Any], schema: dict[str, Any]) -> set[str]:
    """The JSON types of a field, looking through optional values and enums."""
    options = field.get("anyOf", [field])
    definitions = schema.get("$defs", {})
    return {str(definitions.get(option.get("$ref", "").rpartition("/")[2], option).get("type")) for option in options}


def _json_objects(text: str) -> list[dict[str, Any]]:
    """The outermost JSON objects in the text, in order."""
    decoder = json.JSONDecoder()
    found, end = [], 0
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() < end:
            continue
        try:
            value, end = decoder.raw_decode(text, opening.start())
        except ValueError:
            continue
        except RecursionError:
            break
        found.append(value)
    return found
