"""The token with which a family opens a tool call. Where two write calls otherwise, it is all that they share."""

import re
from dataclasses import dataclass

from verl_opd.chat.template import ChatTemplate

_TAG = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class Opener:
    token: int
    is_tag: bool  # or else it is plain text, such as Llama's `{"`, and opens a call only at the start of a turn


def opener_of(template: ChatTemplate) -> Opener:
    """For a template that has a format for calls."""
    call = template.dialect.sample_call
    token = next(token for token in template.encode(call) if template.tokenizer.decode([token]).strip())
    return Opener(token, bool(_TAG.match(call)))
