"""What a teacher with another tokenizer reads of an episode, and which of it is compared."""

import copy
import itertools
import re
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.chat import test_real_templates as real
from tests.support import templates
from tests.support.templates import TOOLS, calling, tokenizer_with, turn
from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.tokens import ConversationTokenizer
from verl_opd.chat.turns import CannotCarry, Rendering
from verl_opd.data.given_answers import conversation_of
from verl_opd.teachers.alignment.calls import opener_of
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.token_bytes import read_token_bytes
from verl_opd.teachers.prompts import text_before_answer
from verl_opd.teachers.transcripts import Exchange, Transcript, given_exchanges, located

ASKED = [turn("user", "Q")]
OTHER_WORDS = "Nil ile he assist ant us er ool"
OTHER_ROLES = templates.PLAIN.replace("{{ m.role }}:", "{{ m.role | upper }}>").replace("assistant:", "ASSISTANT>")
NO_STOP = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}; {% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


class Family:
    def __init__(self, tokenizer, stops=("<end>",)):
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, {})
        self.stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
        self.bytes = read_token_bytes(tokenizer, len(tokenizer), self.stop_ids)


def family(template, **options):
    return Family(tokenizer_with(template, **options))


def read(student, teacher, prompt, answer, mask, exchanges, tools=()):
    """All that the teacher reads; and for each span the student's text, with the teacher's if it has a say."""
    differs = teacher.template.dialect.writes_calls_unlike(student.template.dialect)
    openers = [opener_of(each.template) for each in (student, teacher)] if differs else ()
    pair, exchanges = VocabularyPair(student.bytes, teacher.bytes, openers), located(exchanges, mask)
    templates = teacher.template, student.template
    transcript = Transcript(pair, teacher.tokenizer, *templates, prompt, tools, answer, exchanges)
    is_spelt = [bool(pair.student.of[token]) for token in answer]
    mask = [is_live and spelt for is_live, spelt in zip(mask, is_spelt, strict=True)]
    ids, spans = transcript.read(mask, is_spelt)
    live, texts = [token for token, is_live in zip(answer, mask, strict=True) if is_live], []
    for span in spans:
        ours, live[: span.live_tokens] = student.tokenizer.decode(live[: span.live_tokens]), []
        texts.append((ours, teacher.tokenizer.decode(ids[span.start : span.end]) if span.is_taught else None))
    assert not live
    return text_before_answer(*templates, prompt, tools, exchanges[0].given) + teacher.tokenizer.decode(ids), texts


def sampled(student, teacher, turns, exchanges, tools=()):
    answer, mask = [], []
    for text in turns:
        ids, between = student.template.encode(text), student.template.encode("<start>whatever") if answer else []
        answer, mask = answer + between + ids, mask + [0] * len(between) + [1] * len(ids)
    return read(student, teacher, ASKED, answer, mask, [*exchanges, Exchange()], tools)


def given(student, teacher, messages, tools=None):
    conversation = conversation_of([], {"response": messages, "tools": tools}, "response")
    tokens = ConversationTokenizer(student.template, student.stop_ids).tokens(conversation, 10_000)
    exchanges = given_exchanges(conversation, tokens)
    return read(student, teacher, conversation.prompt, tokens.ids, tokens.mask, exchanges, conversation.tools)


def rendered(side, messages, tools=None):
    return side.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)


def replied(text):
    return Exchange(replies=[turn("user", text)])


def test_it_reads_its_own_templates_rendering_whether_a_turn_has_stopped_or_was_cut():
    student, teacher = family(templates.PLAIN), family(OTHER_ROLES, words=OTHER_WORDS)
    text, spans = sampled(student, teacher, ["The Nile<end>", "Hm, Th", " So<end>"], [replied("And?"), replied("Go")])
    turns = [turn("assistant", "The Nile"), turn("user", "And?"), turn("assistant", "Hm, Th"), turn("user", "Go")]
    assert text == rendered(teacher, [*ASKED, *turns, turn("assistant", " So")])
    assert spans == [("The Nile<end>",) * 2, ("Hm, Th",) * 2, (" So<end>",) * 2]


def test_each_turn_follows_the_prompt_that_the_teachers_own_rollout_would_get():
    student, teacher = family(templates.PLAIN), family(templates.NOT_THINKING, words=OTHER_WORDS)
    text, _ = sampled(student, teacher, ["One<end>", "Two<end>"], [replied("And?")])
    assert text.count("assistant:<think>\n\n</think>\n\n") == 2 and text.endswith("\n\nTwo<end>")


def test_a_stop_token_that_the_template_does_not_write_between_turns_is_neither_read_nor_taught():
    text, spans = sampled(family(templates.PLAIN), family(NO_STOP), ["One<end>", "Two<end>"], [replied("And?")])
    assert text == "user: Q; assistant: One; user: And?; assistant: Two<end>"
    assert spans == [("One", "One"), ("<end>", None), ("Two<end>",) * 2]


def test_a_given_turn_that_is_not_trained_is_only_read():
    student, teacher = family(templates.PLAIN), family(OTHER_ROLES, words=OTHER_WORDS)
    chat = [*ASKED, turn("assistant", "One"), turn("user", "A"), turn("assistant", "No"), turn("user", "B")]
    chat.append(turn("assistant", "The Nile"))
    text, spans = given(student, teacher, [*chat[:3], chat[3] | {"weight": 0}, *chat[4:]])
    assert text == rendered(teacher, chat) and spans == [("One<end>",) * 2, ("The Nile<end>",) * 2]


CALL = calling({"a": 1})
CHAT = [*ASKED, CALL | {"content": "Hm"}, turn("tool", "2"), turn("assistant", "The Nile")]
CALLED = [Exchange(CALL["tool_calls"], [turn("tool", "2")])]


def test_a_call_in_a_format_that_both_write_is_taught():
    student, teacher = family(templates.TAGGED_CALLS), family(templates.TAGGED_CALLS, words=OTHER_WORDS)
    text, spans = given(student, teacher, CHAT, TOOLS)
    assert text == rendered(teacher, CHAT, TOOLS) and spans[0] == ('Hm<ask>add{"a": 1}<end>',) * 2


@pytest.mark.parametrize("is_given", [False, True])
def test_a_call_in_another_format_is_read_in_the_teachers_and_only_its_opening_is_taught(is_given):
    student, teacher = family(templates.TAGGED_CALLS), family(templates.OTHER_CALLS, words=OTHER_WORDS)
    turns = ['Hm<ask>add{"a": 1}<end>', "The Nile<end>"]
    text, spans = given(student, teacher, CHAT, TOOLS) if is_given else sampled(student, teacher, turns, CALLED, TOOLS)
    assert text == rendered(teacher, CHAT, TOOLS) and "<ask>" not in text
    assert spans == [("Hm<ask>", "Hm<lane>"), ('add{"a": 1}<end>', None), ("The Nile<end>",) * 2]


def test_a_student_that_writes_the_teachers_format_is_not_taught_to_go_on():
    student, teacher = family(templates.TAGGED_CALLS), family(templates.PLAIN, words=OTHER_WORDS)
    assert sampled(student, teacher, ["[add {}]<end>"], [], TOOLS)[1] == [("[add {}]<end>", None)]
    assert sampled(student, teacher, ["[add {}]<end>"], [])[1] == [("[add {}]<end>",) * 2], "with no tools it is text"
    assert sampled(student, teacher, ["So [1]<end>"], [], TOOLS)[1] == [("So [1]<end>",) * 2]


def test_turns_of_which_nothing_is_known_cannot_be_located():
    assert located([Exchange()], [1, 0, 1]) is None and located([Exchange()], [0, 1]) is None
    assert [each.span for each in located([Exchange()] * 3, [1, 0, 0, 1, 1, 0])] == [(0, 1), (3, 5)]


def real_families():
    with zipfile.ZipFile(max(real.WHEELS.glob("trl-*.whl"))) as wheel:
        sources = {Path(name).stem: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".jinja")}
    base = AutoTokenizer.from_pretrained("openai-community/gpt2", bos_token="<s>", eos_token="</s>")
    for name, source in sources.items():
        if "training" not in name:
            stops = [stop for stop in (*real.STOPS, *real.FAMILY_STOPS.get(name[:3], [])) if stop in source] + ["</s>"]
            tokenizer, tags = copy.deepcopy(base), ["<tool_call>", "</tool_call>"] * ("<tool_call>" in source)
            tokenizer.add_tokens(sorted({*stops, *tags, *real.SPECIAL.findall(source)}), special_tokens=True)
            tokenizer.chat_template = source
            yield name, Family(tokenizer, stops)


def bare(text):
    """Without what a template writes only in a rollout's prompt, or only in a whole conversation."""
    return re.sub(r"</?think>|<\|channel>thought\s*<channel\|>|\[AVAILABLE_TOOLS].*?\[/AVAILABLE_TOOLS]|\s", "", text)


@pytest.mark.slow
def test_with_each_of_trls_templates_as_the_teachers():
    families, outcomes = dict(real_families()), Counter()
    for (name, teacher), features in itertools.product(families.items(), (["turns"], ["turns", "tools"])):
        (messages, tools), dialect = real.made_up(features, seed=1), teacher.template.dialect
        try:
            (own := Rendering(teacher.template, messages, tools or ())).require_whole()
        except CannotCarry:
            outcomes["cannot express"] += 1
            continue
        if tools and dialect.answer_header:
            outcomes["refused for its header"] += 1
            continue
        student = families["llama3_1" if len(name) % 2 else "qwen2_5"]
        text, spans = given(student, teacher, copy.deepcopy(messages), tools)
        words = [word for message in messages for word in real.words_of(message)]
        assert [text.count(word) for word in words] == [1] * len(words), name
        is_shared = tools and not dialect.writes_calls_unlike(student.template.dialect)
        assert any("Argument" in ours and theirs is not None for ours, theirs in spans) == bool(is_shared), name
        assert all(theirs for ours, theirs in spans if "Assistant" in ours), name
        is_own = bare(own.text).partition(words[-1])[0] == bare(text).partition(words[-1])[0]
        outcomes["its own rendering" if is_own else f"departs: {name}"] += 1
    print(len(families), "templates:", dict(outcomes))
    assert (
        sum(count for outcome, count in outcomes.items() if "departs" in outcome) <= outcomes["its own rendering"] / 20
    )
