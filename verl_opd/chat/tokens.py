"""A conversation as the student's tokens, and which of them are trained."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from verl_opd.chat.prefixes import shared_length
from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.thoughts import THINK, open_thinking, spaced, tagged
from verl_opd.chat.turns import CannotCarry, Rendering, Turn, prompt_text
from verl_opd.data.given_answers import Conversation
from verl_opd.data.messages import Message


@dataclass(frozen=True)
class Seam:
    """How the prompt meets the answer, which a teacher with a prompt of its own must match."""

    follows_prompt: bool = True  # False where the template begins the turn otherwise than a rollout's prompt does
    overlap: str = ""  # the end of the prompt's text, if the answer's first token holds it
    opening: str = ""  # the `<think>` at which the student's prompt ends
    sets_thought: bool = False  # the answer begins by opening or closing a thought


@dataclass(frozen=True)
class Tokens:
    prompt_ids: list[int]
    ids: list[int]  # from the first trained token to the last
    mask: list[int]
    is_cut: bool
    spans: list[tuple[int, int]]  # of each trained turn in `ids`
    seams: list[Seam]  # of each
    left_out: frozenset[str]  # by the template, of the trained turns

    @property
    def seam(self) -> Seam:
        return self.seams[0]


def rendering_of(template: ChatTemplate, conversation: Conversation) -> tuple[Rendering, int]:
    """With the index of its first trained message."""
    messages, first = [*conversation.prompt, *conversation.turns], len(conversation.prompt)
    if conversation.continues_prompt:
        first -= 1
        messages[first : first + 2] = [_joined(template, *messages[first : first + 2])]
    last = messages[-1]
    is_plain_text = not (template.thought_in(last) or last.get("tool_calls") or conversation.continues_prompt)
    if is_plain_text and not conversation.has_stopped and template.dialect.thought_opening:
        messages[-1] = last | {"content": THINK[0] + last["content"]}  # it was cut before the thought was closed
    return Rendering(template, messages, conversation.tools, not conversation.has_stopped), first


def _joined(template: ChatTemplate, begun: Message, rest: Message) -> Message:
    """The assistant's first words and the answer that goes on from them, as one turn."""
    ours, theirs = template.thought_in(begun), template.thought_in(rest)
    start, text = begun["content"], rest["content"]
    if begun.get("reasoning_content") and ours:
        start = tagged(ours if start else spaced(begun["reasoning_content"], None))
    elif ours and ours.answer is None and theirs and theirs.was_opened:  # both open the thought
        text = tagged(theirs).removeprefix(THINK[0])
        text = text.lstrip() if start[-1].isspace() else text
        rest = {key: value for key, value in rest.items() if key != "reasoning_content"}
    return rest | {"content": start + text}


class ConversationTokenizer:
    def __init__(self, template: ChatTemplate, stop_ids: Sequence[int], learnable_stop_ids: Sequence[int] = ()) -> None:
        """Rollouts end at any of `stop_ids`. A student that cannot learn them all ends with one of the second list."""
        self._template, self._tokenizer = template, template.tokenizer
        self._stops = {self._tokenizer.decode([token]): token for token in stop_ids}
        names = sorted(filter(None, self._stops), key=len, reverse=True)
        self._stop_pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._learnable = list(learnable_stop_ids or stop_ids)
        eos = self._tokenizer.eos_token_id
        self._default_stop = eos if eos in self._learnable else self._learnable[0]

    @property
    def stop_id(self) -> int:
        """That of a plain answer."""
        dialect = self._template.dialect
        return self._stop_in(dialect.ending + dialect.before_next_turn[False])

    def _stop_in(self, text: str) -> int:
        found = self._stop_pattern.search(text)
        return self._stops[found[0]] if found and self._stops[found[0]] in self._learnable else self._default_stop

    def tokens(self, conversation: Conversation, limit: int) -> Tokens:
        rendering, first = rendering_of(self._template, conversation.without_endings(tuple(filter(None, self._stops))))
        text, turns = rendering.text, rendering.trained_turns(first)
        opening = next(turns)
        begin = self._after_first_words(text, conversation) if conversation.continues_prompt else opening.start
        last = opening if len(conversation.turns) == 1 else rendering.turn(first + len(conversation.turns) - 1)
        end, added_stop = self._ending(text, last)
        ids, token_at, overlap_at = self._encoded(text[:end])
        start, mask, left_out = token_at(begin), [0] * len(ids), set()
        spans, seams, tags = [], [], tuple(tag.strip() for tag in self._template.dialect.tags)
        turn: Turn | None = opening
        while turn and token_at(turn.start) - start < limit:
            low, high = max(start, token_at(turn.start)), len(ids)
            if turn != last:  # its last character may take several tokens, or share one with what follows
                high = max(token_at(turn_end := self._end_of_earlier(text, turn)), token_at(turn_end - 1) + 1)
            mask[low:high] = [1] * (high - low)
            if turn.skipped_thought is not None and token_at(turn.skipped_thought) < high:
                mask[token_at(turn.skipped_thought)] = 0
            left_out |= set(turn.left_out)
            place = begin if turn == opening else turn.start
            sets_thought = text[place : place + 100].lstrip().startswith(tags)
            seams.append(Seam(turn.follows_prompt, overlap_at(place), open_thinking(text[:place]), sets_thought))
            spans.append((low - start, high - start + len(added_stop) * (turn == last)))
            turn = next(turns, None)
        ids, mask = ids + added_stop, mask + [int(turn is None)] * len(added_stop)
        kept = start + max((place + 1 for place, counts in enumerate(mask[start : start + limit]) if counts), default=0)
        spans = [(min(low, kept - start), min(high, kept - start)) for low, high in spans]
        is_cut = len(ids) - start > limit
        return Tokens(ids[:start], ids[start:kept], mask[start:kept], is_cut, spans, seams, frozenset(left_out))

    def _after_first_words(self, text: str, conversation: Conversation) -> int:
        prompt = prompt_text(self._template, conversation.prompt, conversation.tools)
        if not text.startswith(prompt.rstrip()):
            raise CannotCarry("writes the assistant's first words otherwise once the answer follows them")
        return shared_length(prompt, text)

    def _closing_stop(self, text: str, turn: Turn) -> re.Match[str] | None:
        """A call may be closed by a stop token that answers lack, and that so counts among its words."""
        for name in self._stops if turn.has_calls else ():
            if name and text.endswith(name, turn.start, turn.end):
                return self._stop_pattern.match(text, turn.end - len(name))
        return self._stop_pattern.search(text, turn.end, turn.next_message)

    def _ending(self, text: str, turn: Turn) -> tuple[int, list[int]]:
        """Where the text ends, and the stop token to add there if the template's own will not do."""
        if not turn.is_finished:
            return turn.end, []
        if not (found := self._closing_stop(text, turn)):
            # In some families it is the next speaker's token that ends a turn.
            return turn.end, [self._stop_in(self._template.dialect.before_next_turn[turn.has_calls])]
        return (found.end(), []) if self._stops[found[0]] in self._learnable else (found.start(), [self._default_stop])

    def _end_of_earlier(self, text: str, turn: Turn) -> int:
        """A closing token at which no rollout would end is only read, since training it would teach not to stop."""
        if not (found := self._closing_stop(text, turn)):
            return turn.end
        return found.end() if self._stops[found[0]] in self._learnable else found.start()

    def _encoded(self, text: str) -> tuple[list[int], Callable[[int], int], Callable[[int], str]]:
        """The ids; the index of the token that holds a character; and what that token holds before it."""
        if not self._tokenizer.is_fast:  # it gives no offsets
            ids = self._template.encode(text)

            def overlap(place: int) -> str:
                before = self._template.encode(text[:place])
                return str(self._tokenizer.decode(before[shared_length(before, ids) :]))

            return ids, lambda place: shared_length(self._template.encode(text[:place]), ids), overlap
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, spans, added = encoding["input_ids"], encoding["offset_mapping"], self._tokenizer.added_tokens_decoder
        # An added token may swallow the white space after it.
        ends = [
            low + len(text[low:high].rstrip()) if token in added and added[token].rstrip else high
            for token, (low, high) in zip(ids, spans, strict=True)
        ]
        starts = [*(low for low, _ in spans), len(text)]
        return (
            ids,
            lambda place: bisect_right(ends, place),
            lambda place: text[starts[bisect_right(ends, place)] : place],
        )
