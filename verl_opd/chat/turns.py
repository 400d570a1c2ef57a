"""Finds the assistant's turns in a template's rendering of a whole conversation.

The rendering of the first few messages is no guide, since templates rewrite earlier turns and move system prompts. So
the conversation is rendered once more with a mark in each message. Without its marks, that must be the same text.
transformers' own mask needs `{% generation %}` tags, which few templates have, and which often take in the header.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from verl_opd.chat.dialect import BEGUN_TAG, Tools
from verl_opd.chat.prefixes import shared_length
from verl_opd.chat.template import ChatTemplate
from verl_opd.data.given_answers import is_begun
from verl_opd.data.messages import Message
from verl_opd.errors import first_line

_MARK = re.compile(r"OPDMARK\d+X\d+X")
_FIRST_WORD = re.compile(r"\s*(<[^<>]*>|\S+)")
_NOT_FOUND = "writes the assistant's turns where they cannot be found"
_NAMES = {"system": "the system prompt", "tool": "a tool's result"}
THOUGHTS, TEXT_BESIDE_CALLS = "thoughts", "text beside tool calls"


class CannotCarry(ValueError):
    """The message continues "the chat template ..."."""


@dataclass(frozen=True)
class Turn:
    """By its characters in the rendering."""

    start: int  # of what the assistant samples
    end: int  # of its own words, before the template closes the turn
    next_message: int
    has_calls: bool
    is_finished: bool
    follows_prompt: bool  # what comes before it is the prompt that a rollout would get
    # Where a dropped thought began. Training the token in its place would teach the student not to think.
    skipped_thought: int | None
    left_out: tuple[str, ...]


class Rendering:
    def __init__(
        self, template: ChatTemplate, messages: Sequence[Message], tools: Tools = (), is_unfinished: bool = False
    ) -> None:
        self._template, self._messages, self._tools = template, messages, tools
        self._is_prompt = messages[-1]["role"] != "assistant"
        self._placed = template.with_thoughts_placed(messages, is_unfinished)
        thought = template.thought_in(messages[-1])
        self._ends_in_thought = bool(thought and not ((thought.answer or "").strip() or messages[-1].get("tool_calls")))
        self._is_unfinished = is_unfinished or bool(self._ends_in_thought and thought and thought.answer is None)
        self.text = self._render(self._placed, self._is_prompt)

    def _render(self, placed: list[Message], as_prompt: bool = False) -> str:
        try:
            return self._template.render(placed, self._tools, as_prompt)
        except Exception as error:
            raise CannotCarry(f"fails ({first_line(error)})") from error

    @cached_property
    def _all_marked(self) -> tuple[list[Message], str]:
        marked = [self._with_marks(message, number) for number, message in enumerate(self._placed)]
        return marked, self._render(marked, self._is_prompt)

    @cached_property
    def _faithfully_marked(self) -> tuple[list[Message], str]:
        marked, text = self._all_marked
        if _MARK.sub("", text) != self.text:  # a system prompt may be a switch, such as /no_think
            marked = [
                plain if plain["role"] == "system" else with_mark
                for plain, with_mark in zip(self._placed, marked, strict=True)
            ]
            text = self._render(marked, self._is_prompt)
        if _MARK.sub("", text) != self.text:
            raise CannotCarry(_NOT_FOUND)
        return marked, text

    @property
    def _marked(self) -> list[Message]:
        return self._faithfully_marked[0]

    def _words_key(self, number: int) -> str:
        """The key that holds the last words of an assistant's message."""
        key = self._template.dialect.thought_keys[False]
        is_last = number == len(self._placed) - 1
        return key if is_last and self._ends_in_thought and key and key in self._placed[-1] else "content"

    def _with_marks(self, message: Message, number: int) -> Message:
        mark, content = _mark(number), message["content"]
        if not isinstance(content, str):
            return message
        if message["role"] != "assistant":
            # Templates trim a text, and compare its ends with tags.
            word = _FIRST_WORD.match(content)
            return message | {"content": word[0] + mark + content[word.end() :]} if word else message
        calls = [
            call | {"function": call["function"] | {"name": call["function"]["name"] + _mark(number, place)}}
            for place, call in enumerate(message.get("tool_calls", []), start=1)
        ]
        key = self._words_key(number)
        end = len(message[key].rstrip())
        marked = {key: message[key][:end] + mark + message[key][end:]} if end or not calls else {}
        return message | marked | ({"tool_calls": calls} if calls else {})

    def require_whole(self) -> None:
        """A template says nothing when it skips what it does not know."""
        marked, present = self._all_marked[0], set(_MARK.findall(self._all_marked[1]))
        if self._tools and not self._template.dialect.shows_tools:
            raise CannotCarry("leaves out the tools")
        for number, message in enumerate(marked):
            calls = message.get("tool_calls", [])
            if lost := sum(_mark(number, place) not in present for place in range(1, len(calls) + 1)):
                raise CannotCarry(
                    "leaves out " + ("a tool call" if lost == len(calls) else "one of several tool calls")
                )
            if not calls and _mark(number) not in present and _mark(number) in str(message):
                role = message["role"]
                raise CannotCarry(f"leaves out {_NAMES.get(role, f'a turn of the {role}')}")

    @cached_property
    def _places(self) -> dict[str, int]:
        """Where each mark first stands, counted in the text without marks."""
        places: dict[str, int] = {}
        removed = 0
        for found in _MARK.finditer(self._faithfully_marked[1]):
            places.setdefault(found[0], found.start() - removed)
            removed += len(found[0])
        return places

    def trained_turns(self, first: int) -> Iterator[Turn]:
        """From the message with this index on. Each takes a rendering, so they come one at a time."""
        self.require_whole()
        dialect = self._template.dialect
        if self._ends_in_thought and not dialect.thought_keys[False] and dialect.forbids_thoughts:
            raise CannotCarry("is set not to think, and the answer is nothing but a thought")
        for number, message in enumerate(self._messages[first:], start=first):
            if message["role"] == "assistant" and message.get("loss", True):
                yield self.turn(number)

    def turn(self, number: int) -> Turn:
        anchor, head = self._after_last_mark(self._render(self._marked[:number], as_prompt=True))
        shared = head[: shared_length(head, self.text[anchor:])]
        if not (follows_prompt := shared == head):
            closed = self._after_last_mark(self._render(self._marked[:number]))[1]
            if len(shared.rstrip()) < len(head[: shared_length(head, closed)].rstrip()):
                raise CannotCarry(_NOT_FOUND)
            shared = BEGUN_TAG.sub("", shared)
        start, end = anchor + len(shared), self._end_of_words(number)
        if end < start:
            raise CannotCarry(_NOT_FOUND)
        is_last, thought = number == len(self._messages) - 1, self._template.thought_in(self._messages[number])
        left_out, skipped_thought = [], None
        if thought and thought.text.strip() not in self.text[anchor:end]:
            left_out.append(THOUGHTS)
            skipped_thought = self._where_thought_began(number, start, len(head)) if follows_prompt else None
        if _mark(number) in str(self._marked[number]) and not start <= self._places.get(_mark(number), -1) <= end:
            left_out.append(TEXT_BESIDE_CALLS)
        marks = (_mark(each, call) for each in range(number + 1, len(self._messages)) for call in (0, 1))
        later = (self._places.get(mark, -1) for mark in marks)
        return Turn(
            start,
            end,
            next_message=min((place for place in later if place >= end), default=len(self.text)),
            has_calls=bool(self._messages[number].get("tool_calls")),
            is_finished=not (is_last and self._is_unfinished),
            follows_prompt=follows_prompt,
            skipped_thought=skipped_thought,
            left_out=tuple(left_out),
        )

    def _after_last_mark(self, beginning: str) -> tuple[int, str]:
        """Of a rendering of the first messages: that mark's place in the whole, and the text that follows it."""
        seen: dict[str, int] = {}
        for found in _MARK.finditer(beginning):
            if found[0] in self._places:
                seen.setdefault(found[0], found.end())
        if not seen:
            return 0, _MARK.sub("", beginning)
        mark = max(seen, key=seen.__getitem__)
        return self._places[mark], _MARK.sub("", beginning[seen[mark] :])

    def _end_of_words(self, number: int) -> int:
        message = self._placed[number]
        if calls := message.get("tool_calls"):
            mark = _mark(number, len(calls))
            as_last = _MARK.sub("", self._render(self._marked[: number + 1]).partition(mark)[2])
            rest = as_last.rstrip().removesuffix(self._template.dialect.ending.strip())
        elif self._words_key(number) != "content" and not self._is_unfinished:  # nothing follows its closed thought
            return len(self.text.rstrip().removesuffix(self._template.dialect.ending.strip()))
        else:
            mark, words = _mark(number), message[self._words_key(number)]
            rest = words[len(words.rstrip()) :]
        place = self._places[mark]
        return place + shared_length(rest, self.text[place:])

    def _where_thought_began(self, number: int, start: int, head_length: int) -> int | None:
        last = self._template.with_thoughts_placed(self._messages[: number + 1])[-1]
        sampled = self._after_last_mark(self._render([*self._marked[:number], last]))[1][head_length:]
        shared = shared_length(sampled, self.text[start:])
        return start + shared if shared < len(sampled) else None


def _mark(message: int, call: int = 0) -> str:
    return f"OPDMARK{message}X{call}X"


def prompt_text(template: ChatTemplate, messages: Sequence[Message], tools: Tools = ()) -> str:
    """What a rollout continues. If the last message is the assistant's, those are the first words of its answer."""
    if not is_begun(messages):
        return Rendering(template, messages, tools).text
    *earlier, begun = messages
    key, mark = "reasoning_content" if begun.get("reasoning_content") and not begun["content"] else "content", _mark(0)
    text, found, _ = Rendering(template, [*earlier, begun | {key: begun[key] + mark}], tools, True).text.partition(mark)
    if not found or begun.get("tool_calls"):
        raise CannotCarry("cannot go on from the assistant's last turn")
    return text
