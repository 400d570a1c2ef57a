"""Turns a data cell into a chat, and a chat into tokens."""

from collections.abc import Mapping, Sequence
from typing import Any


def as_messages(prompt: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def token_ids(
    tokenizer: Any, messages: list[dict[str, Any]], options: Mapping[str, Any], tools: Sequence[Any] = ()
) -> list[int]:
    text = tokenizer.apply_chat_template(
        messages, tools=list(tools) or None, add_generation_prompt=True, tokenize=False, **options
    )
    return list(tokenizer.encode(text, add_special_tokens=False))
