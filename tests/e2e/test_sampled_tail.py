"""The sampled tail on stale answers, through the real main_ppo. Fresh ones are in test_teacher_prompts."""

import json

import pytest
import torch

from tests.support import reference
from tests.support.runs import ACTOR, REWARD, TEACHER
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import load_model

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
STEPS, TWO_RANKS = 3, "trainer.n_gpus_per_node=2"
LEARN = ("algorithm=opd", f"{ACTOR}.optim.lr=1e-3", f"trainer.total_training_steps={STEPS}", "trainer.save_freq=1")


def plain_step(run, step, student, teacher):
    """The loss and the gradient's norm, and the largest log-ratio of the student to the sampler."""
    if step > 1:
        (saved,) = (run.folder / f"global_step_{step - 1}").glob("actor/**/huggingface/model*.safetensors")
        student = saved.parent
    student, per_token, ratios = load_model(student), [], []
    for file in run.folder.glob(f"samples_{step}_*.json"):
        for prompt, response, _, sampler in json.loads(file.read_text()):
            q, p = (reference.symbol_probs(reference.response_logits(m, prompt, response)) for m in (student, teacher))
            bucket, tail = reference.divergence(q, p.detach()), reference.inside_the_tail(q, p.detach(), response)
            ratios.append(ratio := reference.at(q, response).detach() / torch.tensor(sampler).exp())
            per_token.append(ratio.clamp(max=2) * (bucket + tail))
    return reference.loss_and_gradient_norm(torch.cat(per_token).mean(), student), torch.cat(ratios).log().abs().max()


def test_every_step_of_an_async_run_with_a_url_teacher(train, tiny):
    with serve_model(tiny.teacher) as server:
        overrides = (*LEARN, TWO_RANKS, "trainer.v1.trainer_mode=colocate_async", f"{TEACHER}.url={server.url}")
        overrides += (*REWARD, "distillation.horizon.start=4", "distillation.horizon.steps=3")
        run = train(*overrides, env={"SPY_KEEP_SAMPLES": "1"})
    teacher, staleness = load_model(tiny.teacher), []
    for step, got in enumerate(zip(run.curve("actor/loss"), run.curve("actor/grad_norm"), strict=True), start=1):
        right, log_ratio = plain_step(run, step, tiny.student, teacher)
        errors = (f"{abs(one / other - 1):.1e}" for one, other in zip(got, right, strict=True))
        print(f"step {step}: log-ratios up to {log_ratio:.2f}; relative errors:", *errors)
        assert got == pytest.approx(right, rel=1e-4)
        staleness.append(log_ratio)
    assert len(staleness) == STEPS and max(staleness) > 0.1 and "old pass   skipped" in run.log
    assert run.curve("response_length/max")[0] <= 7 and run.curve("training/horizon") == [4, 7, 10]
    for sample in (sample for step in run.steps.values() for sample in step.samples):
        is_cut = sample.tokens[-1].strip() != "<end>" and sample.length < 10
        assert (sample.reward is None) == is_cut and (not is_cut or sample.length in (4, 7))
