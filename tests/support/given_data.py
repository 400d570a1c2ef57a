"""Prompts with given answers for the tiny models, and the rows that they should become."""

import random

from tests.support.reference import Episode
from tests.support.runs import RESPONSE_LENGTH
from tests.support.tiny_models import WORDS, make_tokenizer, prompt_ids, save_prompts


def answer_of(prompt):
    """By the prompt's first word: a conversation of two turns, an answer that is too long, or a short one."""
    rng, kind = random.Random(prompt), int(prompt.split()[0][1:]) % 3
    texts = [" ".join(rng.choices(WORDS[8:], k=count)) for count in ([1, 1, 1], [RESPONSE_LENGTH + 2], [3])[kind]]
    return [
        {"role": role, "content": text} for role, text in zip(("assistant", "user", "assistant"), texts, strict=False)
    ]


def save_answered(path, prompts, **columns):
    return save_prompts(path, prompts, response=[answer_of(prompt) for prompt in prompts], **columns)


def given_episode(prompt):
    pieces = []
    for message in answer_of(prompt):
        is_answer = message["role"] == "assistant"
        text = (
            f"{message['content']} <end>" if is_answer else f"<start> user {message['content']} <end> <start> assistant"
        )
        pieces += [(token, int(is_answer)) for token in make_tokenizer().encode(text)]
    return Episode(prompt_ids(prompt), *map(list, zip(*pieces[:RESPONSE_LENGTH], strict=True)))
