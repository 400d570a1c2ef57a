"""The tokens of a conversation and their mask, under templates that have each awkward habit."""

import random
from itertools import groupby

import pytest
from transformers import AddedToken, AutoTokenizer, ByT5Tokenizer

from tests.support import templates as own
from tests.support.byte_models import train_sentencepiece
from tests.support.templates import LANE_STOPS, TOOLS, calling, tokenizer_with, turn
from verl_opd.chat.template import ChatTemplate
from verl_opd.chat.tokens import ConversationTokenizer
from verl_opd.chat.turns import CannotCarry, prompt_text
from verl_opd.data.given_answers import conversation_of
from verl_opd.data.messages import BadConversation
from verl_opd.teachers.prompts import text_before_answer

ASKED = [turn("user", "Q")]
TEXTS = ["4", "It is 4.", "def f():\n    return 1", "答案是四 🙂", "a  b\tc", "{{ 1 }} {% raw %}", "Q", "x\n"]
THOUGHT = "<think>\nHm\n</think>\n\nThe Nile"
STOPS = {own.LANES: LANE_STOPS, own.UNCLOSED: ("<eos>", "<user>", "<seen>")}


def tokens(tokenizer, value, limit=999, stops=("<end>",), learnable=(), prompt=ASKED, **row):
    ids = tokenizer.convert_tokens_to_ids
    answers = ConversationTokenizer(ChatTemplate(tokenizer, {}), ids(list(stops)), ids(list(learnable)))
    return answers.tokens(conversation_of(prompt, {"response": value, **row}, "response"), limit)


def marked(template, value, **options):
    """From the first question on, with the trained parts in «»."""
    tokenizer = tokenizer_with(template, "<eos>")
    found = tokens(tokenizer, value, **{"stops": STOPS.get(template, ("<end>",))} | options)
    runs = groupby(zip(found.ids, found.mask, strict=True), key=lambda pair: pair[1])
    texts = ((counts, tokenizer.decode([token for token, _ in run])) for counts, run in runs)
    whole = tokenizer.decode(found.prompt_ids) + "".join(f"«{text}»" if counts else text for counts, text in texts)
    return whole.partition("Q")[2].removeprefix("<end><start>assistant").removeprefix(":")


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (own.PLAIN, "The Nile", "«The Nile<end>»"),
        (own.PLAIN, "The Nile<end>\n", "«The Nile<end>»"),
        (own.PLAIN, "a<end>b", "«a<end>b<end>»"),
        (own.PLAIN, THOUGHT, f"«{THOUGHT}<end>»"),
        (own.LANES, "The Nile", "«<lane>final<body>The Nile<done>»"),
        (own.LANES, THOUGHT, "«<lane>mind<body>Hm<end><start>assistant<lane>final<body>The Nile<done>»"),
        (own.LANES, "<lane>final<body>The Nile", "«<lane>final<body>The Nile<done>»"),
        (own.UNCLOSED, "The Nile", "<start>«The Nile<user>»"),
        (own.WRAPPED, "The Nile", "«The Nile</reply><end>»"),
        (own.WRAPPED, "The Nile</reply>", "«The Nile</reply><end>»"),
        (own.THINKING, "The Nile", "<think>«\n\n</think>\n\nThe Nile<end>»"),
        (own.THINKING, THOUGHT, "<think>\n«Hm\n</think>\n\nThe Nile<end>»"),
        (own.THINKING, "Hm</think>The Nile", "<think>\n«Hm\n</think>\n\nThe Nile<end>»"),
        (own.NOT_THINKING, "The Nile", "<think>\n\n</think>\n\n«The Nile<end>»"),
        (own.NOT_THINKING, THOUGHT, "<think>\n«Hm\n</think>\n\nThe Nile<end>»"),
        (own.STRIPPING, THOUGHT, "<think>\n«Hm\n</think>\n\nThe Nile<end>»"),
        (own.STRIPPING, "Hm</think>The Nile", "<think>\n«Hm</think>The Nile<end>»"),
        (own.STRIPPING, "The Nile", "«The Nile<end>»"),
        (own.CLOSED, THOUGHT, "</think>«The Nile<end>»"),
        (own.PLAIN, "<think>Hm</think>", "«<think>Hm</think><end>»"),
        (own.THINKING, "<think>Hm</think>", "<think>\n«Hm\n</think>\n\n<end>»"),
        (own.THINKING, "<think>Hm", "<think>\n«Hm»"),
        (own.OF_PARTS, "The Nile", "«The Nile<end>»"),
        (own.RAW, " The Nile\n", "« The Nile\n<end>»"),
        (own.PROMPTS_ONLY, " The Nile", " Q A:« The Nile<end>»"),
        ("{{ messages[0].content }}", " The Nile", "« The Nile<end>»"),
    ],
)
def test_one_answer(template, answer, expected):
    assert marked(template, answer) == expected


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("template", [own.PLAIN, own.LANES, own.THINKING, own.STRIPPING])
def test_a_thought_beside_the_answer_is_as_one_within_it(template, name):
    assert marked(template, [turn("assistant", "The Nile", **{name: "Hm"})]) == marked(template, THOUGHT)
    assert marked(template, [turn("assistant", THOUGHT, **{name: "Hm"})]) == marked(template, THOUGHT)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<think> Hm</think> 4", "« Hm</think> 4<end>»"),
        (" Hm</think> 4", "« Hm</think> 4<end>»"),
        ("4", "«</think>4<end>»"),
    ],
)
def test_a_thought_that_the_questions_own_text_opens(answer, expected):
    assert marked(own.RAW, answer, prompt=[turn("user", "Q A: <think>")]) == f" A: <think>{expected}"


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (own.PLAIN, "The Nile ", "«The Nile »"),
        (own.WRAPPED, "The", "«The»"),
        (own.THINKING, "<think>\nHm", "<think>\n«Hm»"),
        (own.STRIPPING, "<think>\nHm", "<think>\n«Hm»"),
        (own.LANES, "<think>\nHm", "«<lane>mind<body>Hm»"),
        (own.THINKING, "Hm", "<think>\n«Hm»"),
        (own.STRIPPING, "Hm", "<think>\n«Hm»"),
    ],
)
def test_an_answer_that_did_not_stop_is_not_closed(template, answer, expected):
    assert marked(template, answer, response_stopped=False) == expected


@pytest.mark.parametrize(("limit", "expected", "is_cut"), [(3, "The Nile<end>", False), (2, "The Nile", True)])
def test_an_answer_beyond_the_limit_gets_no_stop_token(limit, expected, is_cut):
    tokenizer = tokenizer_with(own.PLAIN)
    found = tokens(tokenizer, "The Nile", limit)
    assert (tokenizer.decode(found.ids), found.is_cut) == (expected, is_cut)


TWICE = [turn("assistant", "The"), turn("user", "So?"), turn("assistant", "Nile")]
BETWEEN = "<start>user:So?<end><start>assistant:"


def test_a_conversation_that_is_cut_in_a_users_turn_ends_before_it():
    assert marked(own.PLAIN, TWICE, limit=5) == "«The<end>»"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stops": ("<eos>", "<end>")}, f"«The<end>»{BETWEEN}«Nile<end>»"),
        ({"stops": ("<eos>",)}, f"«The»<end>{BETWEEN}«Nile<eos>»"),
        ({"stops": ("<eos>", "<end>"), "learnable": ("<eos>",)}, f"«The»<end>{BETWEEN}«Nile<eos>»"),
    ],
)
def test_only_a_stop_token_that_ends_a_rollout_and_can_be_learnt_is_trained(options, expected):
    assert marked(own.PLAIN, TWICE, **options) == expected


@pytest.mark.parametrize("mask", [{"loss": False}, {"loss_mask": 0}, {"weight": 0}])
def test_a_masked_turn_is_only_read(mask):
    first, again, last = TWICE
    assert marked(own.PLAIN, [first | mask, again, last]) == f"The<end>{BETWEEN}«Nile<end>»"
    assert marked(own.PLAIN, [first, again, last | mask]) == "«The<end>»"
    assert marked(own.PLAIN, [first, again, last | mask, again, last]) == (
        f"«The<end>»{BETWEEN}Nile<end>{BETWEEN}«Nile<end>»"
    )


WITH_CALL = [calling({"a": 1}), turn("tool", "2"), turn("assistant", "Nile")]
CALL = '[add {"a": 1}]'


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        *(
            (each, f"«{CALL}<end>»<start>tool:2<end><start>assistant:«Nile<end>»")
            for each in (own.PLAIN, own.OF_TEXT_ARGUMENTS)
        ),
        (own.UNCLOSED, f"<start>«{CALL}<seen>»2<start>«Nile<user>»"),
        (
            own.LANES,
            f"«<lane>call<body>{CALL}<ask>»<start>tool<body>2<end><start>assistant«<lane>final<body>Nile<done>»",
        ),
    ],
)
def test_calls_are_trained_and_their_results_read(template, expected):
    assert marked(template, WITH_CALL, tools=TOOLS) == expected
    assert marked(template, WITH_CALL[:2], tools=TOOLS) == expected.partition("»")[0] + "»"


def test_an_old_answer_does_not_teach_an_ending_at_which_no_rollout_stops():
    assert marked(own.LANES, TWICE).startswith("«<lane>final<body>The»<end><start>user")
    assert marked(own.LANES, [turn("assistant", "四"), *TWICE[1:]]).startswith("«<lane>final<body>四»<end>")


def test_a_dropped_thought_is_counted_and_does_not_teach_to_skip_thinking():
    turns = [turn("assistant", THOUGHT), turn("user", "So?"), turn("assistant", THOUGHT)]
    assert marked(own.FORGETFUL, turns) == f"The« Nile<end>»{BETWEEN}«{THOUGHT}<end>»"
    assert marked(own.THINKING, turns).startswith("«The Nile<end>»"), "no rollout starts without its open thought"
    assert tokens(tokenizer_with(own.FORGETFUL), turns).left_out == {"thoughts"}
    assert not tokens(tokenizer_with(own.PLAIN), turns).left_out


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (own.PLAIN, "The« Nile<end>»"),
        (own.LANES, "<lane>final<body>The« Nile<done>»"),
        (own.THINKING, "<think>\n\n</think>\n\nThe« Nile<end>»"),
    ],
)
def test_an_answer_goes_on_from_the_first_words_in_its_prompt(template, expected):
    begun = [*ASKED, turn("assistant", "The")]
    assert marked(template, " Nile", prompt=begun) == expected
    tokenizer = tokenizer_with(template)
    own_text = tokenizer.apply_chat_template(begun, continue_final_message=True, tokenize=False)
    assert prompt_text(ChatTemplate(tokenizer, {}), begun) == own_text


@pytest.mark.parametrize("answer", ["Hm</think>The Nile", THOUGHT, [turn("assistant", "The Nile", reasoning="Hm")]])
def test_first_words_may_open_a_thought(answer):
    begun = [*ASKED, turn("assistant", [{"type": "text", "text": "<think>\n"}])]
    assert marked(own.FORGETFUL, answer, prompt=begun) == "<think>\n«Hm\n</think>\n\nThe Nile<end>»"


def test_a_turn_does_not_run_on_into_a_masked_call():
    turns = [turn("assistant", "The"), WITH_CALL[0] | {"loss": False}, *WITH_CALL[1:]]
    assert marked(own.LANES, turns).startswith(
        f"«<lane>final<body>The»<end><start>assistant<lane>call<body>{CALL}<ask><"
    )


def test_results_find_their_calls_where_the_data_has_no_ids():
    by_id = "{% for c in messages[1].tool_calls if c.id == m.tool_call_id %}{{ c.function.name }}={% endfor %}"
    template = own.PLAIN.replace("{% else %}", "{% else %}{% if m.role == 'tool' %}" + by_id + "{% endif %}")
    calls = calling({}, {})
    calls["tool_calls"][1]["function"]["name"] = "sum"
    found = marked(template, [calls, turn("tool", "1"), turn("tool", "2"), turn("assistant", "Nile")])
    assert "<start>tool:add=1<end><start>tool:sum=2<end>" in found


def test_a_system_prompt_may_be_a_switch_and_a_question_one_tag():
    switch = "{% if m.content == '/quick' %}quick{% elif m.content.endswith('</r>') %}r{{ m.content }}"
    template = own.PLAIN.replace(
        "{% else %}{{ m.content }}", switch.replace("{% if", "{% elif", 1) + "{% else %}{{ m.content }}"
    )
    prompt = [turn("system", "/quick"), turn("user", "<r>1</r>"), *ASKED]
    assert marked(template, "4", prompt=prompt) == "«4<end>»"


def test_an_answer_is_tokenized_in_its_context(tmp_path):
    tokenizer, _ = train_sentencepiece(tmp_path, ["The Nile", "aThe", "1The", "so"] * 50, 275)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content ~ ('\\n' if m.role == 'user' else '</s>') }}{% endfor %}"
    )
    assert tokenizer.tokenize("The Nile")[0].startswith("▁")
    found = tokens(tokenizer, "The Nile", stops=("</s>",))
    assert found.prompt_ids + found.ids == tokenizer.encode("Q\nThe Nile</s>", add_special_tokens=False)
    assert tokenizer.convert_ids_to_tokens(found.ids)[0].startswith("T")


def test_a_header_that_swallows_the_answers_white_space_is_not_trained():
    tokenizer = tokenizer_with(own.UNCLOSED.replace("<start>", "<me>"))
    tokenizer.add_tokens([AddedToken("<me>", rstrip=True, special=True)])
    assert tokenizer.decode(tokens(tokenizer, "\nThe").ids) == "The<end>"


def test_a_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer(chat_template=own.PLAIN.replace("<end>", "</s>"))
    found = tokens(tokenizer, TWICE, stops=("</s>",))
    trained = [token for token, counts in zip(found.ids, found.mask, strict=True) if counts]
    assert not tokenizer.is_fast and tokenizer.decode(trained) == "The</s>Nile</s>"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("template", [own.PLAIN, own.WRAPPED, own.MOVING, own.THINKING, None])
def test_the_tokens_are_the_templates_own_and_the_mask_the_assistants(template, seed):
    rng, stop = random.Random(seed), "<end>" if template else "<|im_end|>"
    real = "HuggingFaceTB/SmolLM2-360M-Instruct"
    tokenizer = tokenizer_with(template) if template else AutoTokenizer.from_pretrained(real)
    messages = [turn(role, rng.choice(TEXTS)) for role in ["system", *["user", "assistant"] * rng.randint(1, 4)]]
    found = tokens(tokenizer, messages, stops=(stop,))
    ids, whole = found.prompt_ids + found.ids, tokenizer.apply_chat_template(messages, return_dict=False)
    assert ids == whole[: len(ids)] and not tokenizer.decode(whole[len(ids) :]).strip()
    trained = tokenizer.decode([token for token, counts in zip(found.ids, found.mask, strict=True) if counts])
    ending = "</reply>" * (template == own.WRAPPED) + stop
    assert trained.replace("\n\n</think>\n\n", "") == "".join(each["content"] + ending for each in messages[2::2])
    text = messages[-1]["content"]
    assert conversation_of(ASKED, {"response": text}, "response").most_tokens >= len(
        tokens(tokenizer, text, stops=(stop,)).ids
    )


@pytest.mark.parametrize(
    ("template", "value", "cause"),
    [
        (own.NO_SYSTEM, [turn("system", "S"), *ASKED, *TWICE], "leaves out the system prompt"),
        (own.NO_CALLS, WITH_CALL, "leaves out a tool call"),
        (own.ONE_CALL, [calling({"a": 1}, {"a": 2})], "leaves out one of several tool calls"),
        (own.NO_TOOLS, WITH_CALL, "leaves out the tools"),
        (own.NO_ANSWERS, "4", "leaves out a turn of the assistant"),
        (own.COUNTING, "4", "turns where they cannot be found"),
        (own.PROMPTS_ONLY, TWICE, "turns where they cannot be found"),
        (own.CLOSED, "<think>Hm", "is set not to think"),
        ("{{ raise_exception('No way') }}", "4", r"fails \(No way\)"),
    ],
)
def test_what_a_template_cannot_carry_is_refused_by_name(template, value, cause):
    with pytest.raises(CannotCarry, match=cause):
        marked(template, value, tools=TOOLS if "tool" in cause else None)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((empty, "is empty") for empty in (None, "", " \n", [], [turn("assistant", "")])),
        (7, "neither text nor"),
        (["w1", "w2"], "neither text nor"),
        ([turn("assistant", ""), *TWICE], "an empty turn"),
        ([turn("assistant", "4", loss=False)], "no turn of the assistant that is trained"),
        (ASKED, "no turn of the assistant that is trained"),
        ([turn("narrator", "Once"), *TWICE], "unknown role 'narrator' in turn 1"),
        ([*TWICE, turn("tool", "2")], "tool result without its call in turn 4"),
        ([turn("assistant", [{"type": "image"}])], "not text"),
    ],
)
def test_what_is_no_answer(value, cause):
    with pytest.raises(BadConversation, match=cause):
        conversation_of(ASKED, {"response": value}, "response")


@pytest.mark.parametrize(
    ("template", "written", "expected"),
    [
        (own.LANES, "<lane>final<body>The Nile", "The Nile"),
        (own.LANES, "<lane>mind<body>Hm<end><start>assistant<lane>final<body>The Nile", THOUGHT),
        (own.LANES, "<lane>mind<body>Hm", "<think>\nHm"),
        (own.WRAPPED, "The Nile</reply>", "The Nile"),
        (own.PLAIN + "{# [/THINK] #}", "[THINK]Hm[/THINK]4", "<think>Hm</think>4"),
        (own.THINKING, THOUGHT, THOUGHT),
    ],
)
def test_what_a_model_has_written_loses_its_familys_markup(template, written, expected):
    assert ChatTemplate(tokenizer_with(template), {}).without_markup(written) == expected


@pytest.mark.parametrize("value", ["The Nile", THOUGHT, TWICE])
@pytest.mark.parametrize("template", [own.PLAIN, own.LANES, own.THINKING, own.NOT_THINKING, own.STRIPPING])
def test_a_teacher_with_a_system_prompt_reads_what_the_student_does_after_it(template, value):
    tokenizer, system = tokenizer_with(template), [turn("system", "S")]
    chat, stops = ChatTemplate(tokenizer, {}), STOPS.get(template, ("<end>",))
    found, conversation = tokens(tokenizer, value, stops=stops), conversation_of(ASKED, {"response": value}, "response")
    text = text_before_answer(chat, chat, system + ASKED, given=(conversation, found.seam))
    assert text == tokenizer.decode(tokens(tokenizer, value, stops=stops, prompt=system + ASKED).prompt_ids)


def test_a_teacher_reads_its_own_header_before_the_answer_of_a_student_that_writes_none():
    teachers, students = (ChatTemplate(tokenizer_with(each), {}) for each in (own.LANES, own.PLAIN))
    whole = teachers.tokenizer.apply_chat_template([*ASKED, turn("assistant", "4")], tokenize=False)
    assert text_before_answer(teachers, students, ASKED) + "4<done>" == whole
    thinking = ChatTemplate(tokenizer_with(own.FORGETFUL), {})
    assert text_before_answer(thinking, students, ASKED).endswith("assistant:"), "an empty thought is no header"


@pytest.mark.parametrize(
    ("students", "teachers", "answer", "ending"),
    [
        (own.STRIPPING, own.THINKING, "4", "assistant:<think>\n\n</think>\n\n"),
        (own.NOT_THINKING, own.FORGETFUL, THOUGHT, "assistant:<think>\n"),
    ],
)
def test_a_teacher_is_within_a_thought_where_the_student_is(students, teachers, answer, ending):
    given = conversation_of(ASKED, {"response": answer}, "response"), tokens(tokenizer_with(students), answer).seam
    teachers, students = (ChatTemplate(tokenizer_with(each), {}) for each in (teachers, students))
    assert text_before_answer(teachers, students, ASKED, given=given).endswith(ending)


@pytest.mark.parametrize(("template", "can"), [(own.PLAIN, True), (own.LANES, False), (own.UNCLOSED, False)])
def test_a_call_can_be_stored_as_text_only_where_it_is_then_the_same_call(template, can):
    dialect = ChatTemplate(tokenizer_with(template), {}).dialect
    assert dialect.takes_calls_of(dialect) == can
