"""An episode as a teacher with another tokenizer reads it: the student's turns as they are, in its own template."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any

from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.tokens import Seam, Tokens
from verl_opd.chat.turns import Rendering
from verl_opd.data.given_answers import Conversation, is_begun, read_prompt
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.spans import Calls, Span
from verl_opd.teachers.prompts import Messages, text_before_answer

_ANY_WORDS = "Fine."  # in the place of the student's, while the text around them is rendered


@dataclass(frozen=True)
class Exchange:
    """One of the student's turns, and the messages between it and the next."""

    calls: list[dict[str, Any]] = field(default_factory=list)
    replies: Messages = field(default_factory=list)
    span: tuple[int, int] | None = None  # in the answer's tokens. A sampled turn's is its run of the mask
    given: tuple[Conversation, Seam] | None = None  # from this turn on


def given_exchanges(conversation: Conversation, tokens: Tokens) -> list[Exchange]:
    turns = conversation.turns
    trained = [number for number, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("loss", True)]
    exchanges = []
    for number, following, span, seam in zip(trained, [*trained[1:], None], tokens.spans, tokens.seams, strict=False):
        rest = replace(conversation, turns=turns[number:], continues_prompt=False) if number else conversation
        exchanges.append(
            Exchange(turns[number].get("tool_calls", []), turns[number + 1 : following], span, (rest, seam))
        )
    return exchanges


def located(exchanges: Sequence[Exchange], mask: Sequence[int]) -> list[Exchange] | None:
    """Those that the answer has room for, each with its span. None if it has turns of which nothing is known."""
    if exchanges[0].span:
        return [each for each in exchanges if each.span and each.span[0] < each.span[1]]
    edges = [0, *accumulate(len(list(run)) for _, run in groupby(mask))]
    runs = list(zip(edges[::2], edges[1::2], strict=False))
    if not mask[0] or len(runs) > len(exchanges):
        return None
    return [replace(exchange, span=run) for exchange, run in zip(exchanges, runs, strict=False)]


@dataclass(frozen=True)
class _Turn:
    """Places count the answer's tokens."""

    start: int
    end: int
    words: int  # the teacher teaches what comes before this place
    opens_call: bool  # and the token there, which is the student's opener
    read: int  # it reads what comes before this place as it is
    call: list[int] = field(default_factory=list)  # then the turn's calls in its own format
    stop: int | None = None  # its template's, in the place of the student's
    after: list[int] = field(default_factory=list)  # up to the next turn


class Transcript:
    """Of one answer, for one teacher."""

    def __init__(
        self,
        pair: VocabularyPair,
        tokenizer: Any,
        template: ChatTemplate,
        students: ChatTemplate,
        prompt: Messages,
        tools: Sequence[Any],
        answer: list[int],
        exchanges: list[Exchange],
    ) -> None:
        """`tokenizer` is the teacher's, and `template` the one that it reads. `exchanges` are `located`."""
        self._pair, self._tokenizer, self._template, self._students = pair, tokenizer, template, students
        self._tools, self._answer = tools, answer
        has_calls = bool(tools) or any(each.calls for each in exchanges)
        self._translates = bool(pair.openers) and (has_calls or self._has_control_opener())
        history = prompt[:-1] if is_begun(prompt) else list(prompt)
        self._turns = [
            self._turn(history, exchange, following)
            for exchange, following in zip(exchanges, [*exchanges[1:], None], strict=True)
        ]

    def _has_control_opener(self) -> bool:
        opener = self._pair.openers[0].token
        return not self._pair.student.is_text(opener) and opener in self._answer

    def _turn(self, history: Messages, exchange: Exchange, following: Exchange | None) -> _Turn:
        """Adds it to `history`."""
        assert exchange.span
        (start, end), stops = exchange.span, self._pair.teacher.tokens.stop_ids
        words, opens_call = self._end_of_words(start, end, bool(exchange.calls)) if self._translates else (end, False)
        turn = _Turn(start, end, words, opens_call, read=end)
        if not following:
            return turn

        number, calls = len(history), exchange.calls if self._template.dialect.sample_call else []
        message = {"content": "", "tool_calls": calls} if calls else {"content": _ANY_WORDS}
        history += read_prompt([{"role": "assistant"} | message, *exchange.replies])
        text = text_before_answer(self._template, self._students, history, self._tools, following.given, number)
        after = self._encode(text)
        if calls and self._translates:
            return replace(turn, read=words, call=self._own_call(history, number), after=after)
        if self._answer[end - 1] not in self._pair.student.tokens.stop_ids:
            return replace(turn, after=after)
        closing = next((at for at, token in enumerate(after) if self._tokenizer.decode([token]).strip()), None)
        if closing is not None and after[closing] in stops:
            return replace(turn, stop=after[closing], after=after[closing + 1 :])
        # A teacher that read its own stop token here would take the rest for another text.
        return replace(turn, words=min(words, end - 1), read=end - 1, after=after)

    def _end_of_words(self, start: int, end: int, has_calls: bool) -> tuple[int, bool]:
        """Where either family's opening of a call first stands, and whether the teacher's can stand for it there."""
        (ours, theirs), tokens = self._pair.openers, self._answer[start:end]
        searched = tokens if ours.is_tag or has_calls else tokens[:1]
        own = searched.index(ours.token) if ours.token in searched else 0 if has_calls else len(tokens)
        spellings, foreign = [self._pair.student.of[token] for token in tokens], self._pair.teacher.of[theirs.token]
        place = "".join(spellings).find(foreign, 0, None if theirs.is_tag else len(foreign)) if foreign else -1
        if place >= 0 and (at := bisect_right(list(accumulate(map(len, spellings))), place)) < own:
            return start + at, False
        return start + own, tokens[own : own + 1] == [ours.token] and (theirs.is_tag or own == 0)

    def _own_call(self, history: Messages, number: int) -> list[int]:
        rendering = Rendering(self._template, history, self._tools)
        turn = rendering.turn(number)
        return self._encode(
            rendering.text[turn.start : turn.end].rpartition(self._template.dialect.tags[1])[2].lstrip()
        )

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def read(self, mask: Sequence[int], is_spelt: Sequence[bool]) -> tuple[list[int], list[Span]]:
        """The teacher's tokens, and spans that cover the live ones of `mask`. Raises Unspellable."""
        ids: list[int] = []
        spans: list[Span] = []
        for turn in self._turns:
            places = (place for place in range(turn.start, turn.end) if is_spelt[place])
            kinds = ((bool(mask[place]), place < turn.words + turn.opens_call, place) for place in places)
            has_opened = False
            for (is_live, is_taught), run in groupby(kinds, lambda kind: kind[:2]):
                stretch, start = [place for *_, place in run], len(ids)
                is_opener = is_live and is_taught and stretch[-1] == turn.words
                end = turn.words if is_opener else turn.read
                ids += self._retokenized(range(stretch[0], min(stretch[-1] + 1, end)), is_spelt)
                ids += [self._pair.openers[1].token] if is_opener else []
                has_opened |= is_opener
                if is_live:
                    calls = self._calls_in(starts_turn=stretch[0] == turn.start)
                    spans.append(Span(start, len(ids) if is_taught else start, len(stretch), is_taught, calls))
            if turn.stop is not None:
                ids[-1] = turn.stop
            ids += turn.call[has_opened and turn.call[:1] == ids[-1:] :] + turn.after
        if taught := [span for span in spans if span.is_taught]:
            return ids[: taught[-1].end], spans
        # Every live row has some score, whatever the placement.
        return [self._pair.teacher.tokens.stop_ids[0]], [Span(0, 1, sum(mask), is_taught=False)]

    def _retokenized(self, places: range, is_spelt: Sequence[bool]) -> list[int]:
        """A token that this teacher lacks still parts the text on either side of it."""
        tokens = ((self._answer[place], is_spelt[place]) for place in places)
        return self._pair.retokenize([token for token, spelt in tokens if spelt or not self._pair.student.of[token]])

    def _calls_in(self, starts_turn: bool) -> Calls:
        if not self._translates:
            return Calls.NOWHERE
        return Calls.ANYWHERE if self._pair.openers[1].is_tag else Calls.AT_THE_START if starts_turn else Calls.NOWHERE
