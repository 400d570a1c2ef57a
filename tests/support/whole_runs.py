"""Recomputes each step of a real run from the rows that it learnt. Launch it with `KEEPING` and `SPYING`."""

import json

from tests.support import plain_methods as plain
from tests.support import reference
from tests.support.run_extras import low_words
from tests.support.runs import ROLLOUT
from tests.support.tiny_models import CHAT_STOP, load_model, make_tokenizer, prompt_ids
from tests.support.whole_steps import Answer

KEEPING, SPYING = ("trainer.save_freq=1", f"{ROLLOUT}.calculate_log_probs=true"), {"SPY_KEEP_SAMPLES": "1"}


def answers_of(run, step, difficulties, reward=low_words):
    """`difficulties` is by prompt."""
    by_ids, tokenizer = {tuple(prompt_ids(text)): value for text, value in difficulties.items()}, make_tokenizer()
    rows = (row for file in run.folder.glob(f"samples_{step}_*.json") for row in json.loads(file.read_text()))
    return [
        Answer(
            reference.Episode(prompt, response, mask),
            uid=str(prompt),
            reward=reward(tokenizer.decode(response, skip_special_tokens=True)),
            difficulty=by_ids[tuple(prompt)],
            truncated=response[-1] != CHAT_STOP,
        )
        for prompt, response, mask, _ in rows
    ]


def student_before(run, step, first):
    return load_model(first if step == 1 else next(run.folder.glob(f"global_step_{step - 1}/actor/**/huggingface")))


def steps_by_the_batch(run, student, teachers, shares, difficulties):
    """Of a run with `own_objectives.by_the_batch`: each step's metrics as they should be, and its answers."""
    state = {}
    for step in run.steps:
        model = student_before(run, step, student)
        views = plain.views_of(answers_of(run, step, difficulties), model, teachers)
        weights, logged = plain.weights_by_the_batch(views, shares, step, state)
        divergences = [plain.summed(view, shares) for view in views]
        total = plain.token_mean(weight * each for weight, each in zip(weights, divergences, strict=True))
        loss, norm = reference.loss_and_gradient_norm(total, model)
        means = {"actor/distillation/loss": divergences, "actor/distillation/token_weight": weights}
        right = {name: plain.token_mean(values).item() for name, values in means.items()}
        yield step, right | logged | {"actor/loss": loss, "actor/grad_norm": norm}, views
