"""The tokens of a given answer, against what the real chat templates and tokenizers write themselves."""

import random

import pytest
from transformers import AutoTokenizer

from tests.support.tiny_models import BASE_STOP, CHAT_STOP, CHAT_TEMPLATE, chat, make_tokenizer
from verl_opd.data.given_answers import AnswerTokenizer, BadAnswer, conversation_of

PROMPT = chat("w1 w2")
TEXTS = ["4", "It is 4.", "def f():\n    return 1", "答案是四 🙂", "a  b\tc", "{{ 1 }} {% raw %}"]


def turn(role, content):
    return {"role": role, "content": content}


def tokens(value, limit=50, tokenizer=None, stops=(CHAT_STOP,), prompt=PROMPT, **row):
    conversation = conversation_of(prompt, {"response": value, **row}, "response")
    return AnswerTokenizer(tokenizer or make_tokenizer(), {}, stops).tokens(conversation, limit)


def words(found, trained_only=False):
    ids = [token for token, counts in zip(found.ids, found.mask, strict=True) if counts or not trained_only]
    return " ".join(make_tokenizer().convert_ids_to_tokens(ids))


@pytest.mark.parametrize(
    ("text", "limit", "row", "expected", "is_cut"),
    [
        ("w3 w4", 3, {}, "w3 w4 <end>", False),
        ("w3 w4", 2, {}, "w3 w4", True),
        ("w3 w4 w5", 2, {}, "w3 w4", True),
        ("w3 w4 <end>", 3, {}, "w3 w4 <end>", False),
        ("w3 w4", 3, {"response_stopped": False}, "w3 w4", False),
        ("w3 w4", 3, {"response_stopped": None}, "w3 w4 <end>", False),
    ],
)
def test_a_text_gets_one_stop_token_unless_it_was_cut(text, limit, row, expected, is_cut):
    found = tokens(text, limit, **row)
    assert (words(found, trained_only=True), found.is_cut) == (expected, is_cut) and all(found.mask)


@pytest.mark.parametrize(
    ("template", "stops", "expected"),
    [
        (CHAT_TEMPLATE, (BASE_STOP, CHAT_STOP), "w3 <end>"),
        (CHAT_TEMPLATE, (BASE_STOP,), "w3 <eos>"),
        ("{% for each in messages %}{{ each.content }} {% endfor %}", (BASE_STOP, CHAT_STOP), "w3 <eos>"),
        ("{{ messages[0].content }}", (BASE_STOP, CHAT_STOP), "w3 <eos>"),
    ],
)
def test_the_stop_is_the_templates_if_rollouts_end_there(template, stops, expected):
    assert words(tokens("w3", tokenizer=make_tokenizer(BASE_STOP, template), stops=stops)) == expected


LATER = [turn("assistant", "w3"), turn("user", "w4"), turn("tool", "w5"), turn("assistant", "w6 w7")]


@pytest.mark.parametrize("value", [LATER, chat("w9") + LATER])
def test_a_conversation_trains_on_its_assistant_turns_alone(value):
    found = tokens(value)
    assert words(found) == "w3 <end> <start> user w4 <end> <start> tool w5 <end> <start> assistant w6 w7 <end>"
    assert words(found, trained_only=True) == "w3 <end> w6 w7 <end>"
    assert conversation_of(PROMPT, {"response": value}, "response").prompt == (PROMPT if value is LATER else chat("w9"))


def test_a_conversation_that_is_cut_in_a_users_turn_ends_before_it():
    found = tokens(LATER, limit=5)
    assert (words(found), found.is_cut) == ("w3 <end>", True)


@pytest.mark.parametrize("seed", range(8))
def test_prompt_and_answer_are_what_a_real_template_makes_of_the_conversation(seed):
    tokenizer, rng = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct"), random.Random(seed)
    messages = [turn(role, rng.choice(TEXTS)) for role in ["user", "assistant"] * rng.randint(1, 4)]
    found = tokens(messages, 999, tokenizer, stops=(0, 2))
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    assert [*prompt, *found.ids, *tokenizer.encode("\n")] == tokenizer.apply_chat_template(messages, return_dict=False)
    trained = tokenizer.decode([token for token, counts in zip(found.ids, found.mask, strict=True) if counts])
    assert trained == "".join(f"{each['content']}<|im_end|>" for each in messages[1::2])
    assert conversation_of(PROMPT, {"response": messages[-1]["content"]}, "response").most_tokens >= len(
        tokens(messages[-1]["content"], 999, tokenizer, stops=(0, 2)).ids
    )


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_thoughts_survive_a_template_that_opens_and_drops_them(opening):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct")
    tokenizer.chat_template = (
        "{% for each in messages %}{{ each.role }}:{{ each.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:<think>{{ '\\n' }}{% endif %}"
    )
    answer = turn("assistant", f"{opening}Hm.</think>Yes")
    found = tokens([answer, turn("user", "Sure?"), answer], 99, tokenizer, stops=(2,))
    expected = "Hm.</think>Yes<|im_end|>user:Sure?<|im_end|>assistant:<think>\nHm.</think>Yes<|im_end|>"
    assert tokenizer.decode(found.ids) == expected


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((empty, "is empty") for empty in (None, "", " \n", [], [turn("assistant", "")])),
        (7, "neither text nor"),
        (["w1", "w2"], "neither text nor"),
        ([turn("assistant", "w1"), turn("user", "w2")], "ends with a turn of the user"),
        ([turn("assistant", ""), *LATER], "an empty turn"),
        ([turn("assistant", "w1") | {"tool_calls": [{"name": "f"}]}], "tool calls"),
        ([turn("assistant", [{"type": "image"}])], "not text"),
    ],
)
def test_what_is_no_answer(value, cause):
    with pytest.raises(BadAnswer, match=cause):
        tokens(value)
