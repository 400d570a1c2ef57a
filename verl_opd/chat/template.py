"""A chat template with its options: it takes messages in our one form, and gives the template's own text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from verl_opd.chat.dialect import Dialect, Tools
from verl_opd.chat.thoughts import THINK, Tags, Thought, leading_thought, open_thinking, spaced, tagged, tags_of
from verl_opd.data.messages import Message

_DISGUISES = "OPDTHOUGHTBEGINS", "OPDTHOUGHTENDS"  # for tags between which the template would cut the thought out
_PIECE = re.compile(r"<[^<>]*>|[^\s<]+")


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], processor: Any = None) -> None:
        self.tokenizer = tokenizer
        self.options = {name: value for name, value in options.items() if name != "continue_final_message"}
        if isinstance(processors_template := getattr(processor, "chat_template", None), str):
            self.options.setdefault("chat_template", processors_template)
        self.dialect = Dialect(self._applied, tags_of(str(self.options.get("chat_template", tokenizer.chat_template))))

    def _applied(self, messages: list[Message], tools: Tools, as_prompt: bool) -> str:
        options = self.options | {"add_generation_prompt": as_prompt, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(messages, **options | ({"tools": list(tools)} if tools else {})))

    def render(self, placed: list[Message], tools: Tools, as_prompt: bool = False) -> str:
        """For messages that have been through `with_thoughts_placed`."""
        spelt = self.dialect.spelling.of(placed)
        if not as_prompt and placed[-1]["role"] == "assistant" and self.dialect.writes_prompts_only:
            text = self._applied(spelt[:-1], tools, True) + str(placed[-1]["content"])
        else:
            text = self._applied(spelt, tools, as_prompt)
        return _swapped(text, _DISGUISES, self.dialect.tags)

    def for_others(self, messages: Sequence[Message]) -> list[Message]:
        """For code that applies the template by itself."""
        if messages and messages[-1]["role"] == "assistant":  # which stays as it is, since nothing here will render it
            return [*self.for_others(messages[:-1]), messages[-1]]
        return self.dialect.spelling.of(self.with_thoughts_placed(messages))

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def thought_in(self, message: Message) -> Thought | None:
        content = message["content"]
        if message["role"] != "assistant" or not isinstance(content, str):
            return None
        inline, reasoning = leading_thought(self.without_markup(content)), message.get("reasoning_content")
        # Some files hold it in both places.
        if reasoning and inline and inline.was_opened and inline.answer is not None:
            is_same = inline.text.strip() in ("", reasoning.strip())
            return spaced(reasoning if is_same else f"{reasoning}\n\n{inline.text.strip()}", inline.answer.lstrip("\n"))
        return spaced(reasoning, content) if reasoning else inline

    def with_thoughts_placed(self, messages: Sequence[Message], is_unfinished: bool = False) -> list[Message]:
        """Each thought where this template looks for one. The last turn may end within its thought."""
        placed: list[Message] = []
        for number, message in enumerate(messages, start=1):
            fields = {key: value for key, value in message.items() if key != "loss"}
            if fields["role"] == "assistant" and isinstance(fields["content"], str):
                is_last = number == len(messages)
                fields = self._placed(fields, placed[-1] if placed else {}, is_last, is_last and is_unfinished)
            placed.append(fields)
        return placed

    def _placed(self, message: Message, previous: Message, is_last: bool, is_unfinished: bool) -> Message:
        dialect, thought, reasoning = self.dialect, self.thought_in(message), message.pop("reasoning_content", None)
        content, closing = self.without_markup(message["content"]), dialect.tags[1]
        if key := dialect.thought_keys[bool(message.get("tool_calls"))]:
            if thought and (thought.answer is not None or is_last):
                content = (thought.answer or "").lstrip("\n")
                text = thought.text.lstrip("\n") if thought.answer is None else thought.text.strip("\n")
                text = reasoning if reasoning and reasoning.strip() == text.strip() else text
                message |= {key: text} if text.strip() or is_unfinished else {}
            # Without the key, such a template would take all before a closing tag for the thought.
            return ({key: ""} if closing in content else {}) | message | {"content": content}
        is_opened = dialect.opens_every_answer or (dialect.joins_turns and open_thinking(str(previous.get("content"))))
        if not thought:
            return message | {"content": closing + content if is_opened and not is_unfinished else content}
        if dialect.forbids_thoughts and thought.answer is not None:
            return message | {"content": thought.answer.lstrip()}
        if reasoning and is_unfinished and not content:
            thought = spaced(reasoning, None)
        if is_opened:
            text = thought.text.lstrip() if dialect.thought_opening[-1:].isspace() else thought.text
            content = tagged(replace(thought, text=text), dialect.tags).removeprefix(dialect.tags[0])
        elif thought.was_opened or dialect.thought_opening:
            content = tagged(thought, (dialect.thought_opening or dialect.tags[0], closing))
        if is_last and dialect.strips_thoughts:
            content = _swapped(content, dialect.tags, _DISGUISES)
        return message | {"content": content}

    def without_markup(self, written: str) -> str:
        """What this template's model has written, as any template takes it: a thought in `<think>`, then the answer."""
        dialect = self.dialect
        for tag in reversed(dialect.ending_tags):
            if (rest := written.rstrip()).endswith(tag):
                written = rest.removesuffix(tag)
        if dialect.thought_headers:
            before, between = map(_loosely, dialect.thought_headers)
            if found := re.fullmatch(f"{before}(.*?)(?:{between}(.*))?", written, re.DOTALL):
                return tagged(spaced(found[1], found[2]))
            if found := re.search(between, written):  # the prompt has begun the thought
                return written[: found.start()] + THINK[1] + written[found.end() :]
        if dialect.answer_header and (found := re.match(_loosely(dialect.answer_header), written)):
            return written[found.end() :]
        if dialect.tags != THINK and (thought := leading_thought(written, dialect.tags)):
            return tagged(thought)
        return written


def _swapped(text: str, old: Tags, new: Tags) -> str:
    return text.replace(old[0], new[0]).replace(old[1], new[1])


def _loosely(markup: str) -> str:
    """Decoding may put spaces between tokens."""
    return "".join(rf"\s*{re.escape(piece)}" for piece in _PIECE.findall(markup))
