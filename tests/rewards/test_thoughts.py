"""Only what follows the thought is graded, whatever marks it and wherever it was opened."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from verl_opd.rewards.math import compute_score
from verl_opd.rewards.thoughts import THOUGHT, ThoughtFinder

FAMILIES = [
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|content_thinking|>", "<|end|><|content_text|>"),
    (" to=self<|message|>", "<|end|><|start|>assistant to=user<|message|>"),
]
TURNS = ["<|start|>", "<|end|>", "<|message|>"]
MARKERS = ["<|channel>", "<channel|>", "<|channel|>", "<|content_thinking|>", "<|content_text|>"]
MARKERS += [marker for family in FAMILIES[:4] for marker in family]
DRAFT, FINAL = r"Draft: <answer>\boxed{12}</answer>. No.", r" Voilà: <answer>\boxed{15}</answer>"
QUESTION = "<|start|>user<|message|>Think in <think> tags.<|end|><|start|>assistant"


def byte_tokenizer(markers_are_special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(TURNS)
    backend.add_tokens([AddedToken(marker, special=markers_are_special) for marker in MARKERS])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module", params=[True, False], ids=["special", "plain"])
def as_verl_decodes(request):
    """The text and the `extra_info` that a reward function gets."""
    tokenizer = byte_tokenizer(request.param)

    def decoded(prompt, response):
        ids = tokenizer.encode(response)
        thought = ThoughtFinder(tokenizer).thought(tokenizer.encode(prompt), ids)
        return tokenizer.decode(ids, skip_special_tokens=True), {THOUGHT: thought}

    return decoded


def scoring(text, extra_info=None, formats=("tags_or_box", "box", "anywhere")):
    """The truths that score, which must be the same in each format."""
    (truths,) = {
        tuple(truth for truth in (12, 15) if compute_score("", text, truth, extra_info, answer_format=name))
        for name in formats
    }
    return truths


@pytest.mark.parametrize(("opening", "closing"), FAMILIES)
def test_markers_in_the_text(opening, closing):
    assert scoring(opening + DRAFT + closing + FINAL) == scoring(DRAFT + closing + FINAL) == (15,)
    assert scoring(opening + DRAFT) == scoring(opening + DRAFT + closing) == ()
    assert scoring(opening + DRAFT + closing + "I give up.") == ()


@pytest.mark.parametrize(("opening", "closing"), FAMILIES)
@pytest.mark.parametrize("prompt_opens", [True, False])
def test_markers_in_the_tokens(as_verl_decodes, opening, closing, prompt_opens):
    prompt, start = (QUESTION + opening, "") if prompt_opens else (QUESTION, opening)
    text, extra_info = as_verl_decodes(prompt, start + DRAFT + closing + FINAL + "<|end|>")
    assert scoring(text, extra_info) == (15,)
    assert text.removeprefix(extra_info[THOUGHT]) == FINAL.strip()
    assert scoring(*as_verl_decodes(prompt, start + DRAFT)) == ()
    assert scoring(*as_verl_decodes(prompt, start + DRAFT + "<|end|>")) == ()


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        (QUESTION, False),
        (QUESTION + "<think>\n\n</think>\n\n", False),
        ("Think in <think> tags. What is 3 times 4?\n", False),
        ("<|start|>user<|message|><think>Why?<|end|><|start|>assistant", False),
        ("Use <think> </think>.\nUser: 3 times 4?\nAssistant: <think>", True),
        (QUESTION + "\n<think>\nFirst,", True),
    ],
)
def test_a_prompt_that_only_mentions_a_thought_opens_none(as_verl_decodes, prompt, is_open):
    assert scoring(*as_verl_decodes(prompt, FINAL)) == (() if is_open else (15,))


def test_of_several_thoughts_the_last_must_be_finished_and_followed_by_the_answer():
    first = r"<think>Hm.</think>Perhaps \boxed{12}. Let me check."
    assert scoring(first + r"<think>No.</think>\boxed{15}") == (15,)
    assert scoring(first + r"<think>No, \boxed{15}") == ()


def test_a_tagged_answer_stands_whatever_a_base_model_goes_on_to_invent(as_verl_decodes):
    response = r"Hm. </think> <answer>\boxed{15}</answer> User: And now? Assistant: <think> It is \boxed{12}"
    assert scoring(response, formats=("tags_or_box", "box", "r1", "anywhere")) == (15,)
    assert scoring(*as_verl_decodes("Assistant: <think>", response), formats=["tags_or_box"]) == (15,)


def test_r1_passes_over_a_tagged_draft():
    assert scoring(f"{DRAFT} </think> <answer>15</answer>", formats=["r1"]) == (15,)


def test_a_text_that_a_users_function_has_rewritten_is_graded_as_it_is():
    assert scoring(r"\boxed{15}", {THOUGHT: DRAFT}) == (15,)


@pytest.mark.parametrize("piece", ["<think>", "</think><answer> ", "<answer>" + " " * 50, "<answer>1", "<a"])
def test_a_response_of_nothing_but_markers_scores_0(piece):
    assert scoring(piece * 20_000 + "<think>") == ()
