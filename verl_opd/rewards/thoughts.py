"""Tells a response's thought from what follows it, under the markers of each family of models."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

# In a reward's `extra_info`: the start of `solution_str` that is thought. All of it, if the thought is unfinished.
THOUGHT = "response_thought"

_OPENING_AND_CLOSING = (
    (r"<(?:\w{1,20}:)?(?:think|thinking|thought)>", r"</(?:\w{1,20}:)?(?:think|thinking|thought)>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThoughts
    ("◁think▷", "◁/think▷"),  # Kimi
    (r"<\|channel> ?thought", r"<channel\|>"),  # Gemma 4
    # In these, the header of the message to the user ends the thought.
    (r"<\|channel\|> ?(?:analysis|commentary)", r"<\|channel\|> ?final(?: ?<\|message\|>)?"),  # gpt-oss
    (r"<\|content_thinking\|>", r"<\|content_text\|>"),  # Inkling
    (r"to=self ?<\|message\|>", r"to=user ?<\|message\|>"),  # Muse
)
_OPENING, _CLOSING = (re.compile("|".join(markers)) for markers in zip(*_OPENING_AND_CLOSING, strict=True))
_MARKER = re.compile(f"{_OPENING.pattern}|{_CLOSING.pattern}")
_ROLE = re.compile(r"\s*(?:assistant|model)?\s*")
_ANSWER_TAGS = re.compile(r"<answer>\s*(?!\s|</answer>)(?:(?!<answer>).)+?</answer>", re.DOTALL)


def after_thought(response: str, known_thought: object = None) -> str:
    """Nothing, if the thought is unfinished. `known_thought` is what a `ThoughtFinder` has found."""
    if isinstance(known_thought, str) and known_thought and response.startswith(known_thought):
        rest = response[len(known_thought) :]
    else:
        rest = response[len(thought_of(response)) :]
    return _OPENING.split(rest, maxsplit=1)[0]


def thought_of(response: str, is_opened: bool = False) -> str:
    """All up to the end of the last thought. A closing marker that comes first shows that the prompt had opened one."""
    markers = list(_MARKER.finditer(response))
    is_open = is_opened or bool(markers and _CLOSING.match(markers[0][0]))
    end = 0
    for marker in markers:
        # A base model goes on after its tagged answer, and thinks about questions that it has invented.
        if not is_open and _ANSWER_TAGS.search(response, end, marker.start()):
            break
        is_open, end = bool(_OPENING.match(marker[0])), marker.end()
    return response if is_open else response[:end]


class ThoughtFinder:
    """Sees what a reward function cannot: the prompt, and the markers that verl deletes as special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def thought(self, prompt_ids: Sequence[int], response_ids: Sequence[int]) -> str:
        """As it stands at the start of the text that verl decodes."""
        marked = self._tokenizer.decode(response_ids, skip_special_tokens=False)
        thought = thought_of(marked, self._leaves_thought_open(prompt_ids))
        if not thought:
            return ""
        rest = marked[len(thought) :]
        for token in self._special_tokens.keys() & response_ids:
            rest = rest.replace(self._special_tokens[token], "")
        # Decoders differ in the spaces that they put around a special token, so only the other characters are counted.
        text: str = self._tokenizer.decode(response_ids, skip_special_tokens=True)
        end = len(text)
        characters = sum(map(len, rest.split()))
        while characters and end:
            end -= 1
            characters -= not text[end].isspace()
        return text[:end]

    def _leaves_thought_open(self, prompt_ids: Sequence[int]) -> bool:
        """The prompt ends with an opening marker, or the assistant's turn starts with one. A mention opens nothing."""
        prompt = self._tokenizer.decode(prompt_ids, skip_special_tokens=False)
        *_, last = None, *_MARKER.finditer(prompt)
        if last is None or not _OPENING.match(last[0]):
            return False
        before, after = prompt[: last.start()], prompt[last.end() :].replace("<|message|>", "")
        special = [self._special_tokens[token] for token in self._special_tokens.keys() & prompt_ids]
        if not after.strip() or any(token in after for token in special):
            return not after.strip()
        headers = [before.rpartition(token)[2] for token in special if token in before]
        return any(map(_ROLE.fullmatch, headers))

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        ids = set(self._tokenizer.all_special_ids)
        if isinstance(added := self._tokenizer.added_tokens_decoder, dict):  # Mistral's own tokenizer has none
            ids |= {index for index, token in added.items() if token.special}
        return {index: self._tokenizer.convert_ids_to_tokens(index) for index in ids}
