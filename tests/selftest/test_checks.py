"""The checks on a run that is played here, for the faults that tests/e2e does not plant."""

import copy
import math
import random

import pytest
import torch

from tests.support.configs import config_with
from verl_opd.runs.folder import RunFolder, Step
from verl_opd.selftest.checks import Comparison
from verl_opd.selftest.evidence import Answer, Evidence, Rank
from verl_opd.selftest.materials import make_materials
from verl_opd.selftest.recomputation import Recomputation, log_probs
from verl_opd.selftest.reference import response_logits
from verl_opd.selftest.settings import setup_of


def play(trainer, prompts, step, folder, seed, dtype="float32"):
    """One right step, on answers of its own."""
    rng, student, evidence = random.Random(seed), trainer.student(), Evidence(folder)
    answers = [Answer(prompt, rng.choices(range(96), k=6), [], [], [], [step - 1], []) for prompt in prompts]
    for answer in answers:
        answer.by_sampler = answer.by_trainer = log_probs(student, answer).tolist()
        answer.by_teacher = log_probs(trainer.teacher, answer).tolist()
        answer.top_ids = response_logits(trainer.teacher, answer.prompt, answer.response).topk(64).indices.tolist()
    loss, norm = trainer.step(answers)
    trainer.student().to(getattr(torch, dtype)).save_pretrained(evidence.checkpoint(step).actor / "huggingface")
    evidence.add_answers(step, answers)
    evidence.add_ranks([Rank("here", "CPU", dtype, {})])
    RunFolder(folder).add_step(Step(step, {"actor/distillation/loss": loss, "actor/grad_norm": norm}, []))


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    root, config = tmp_path_factory.mktemp("played"), config_with("algorithm=opd", "hardware=cpu")
    setup = setup_of(config, config)
    materials = make_materials(root, setup.config, setup.steps, 0, True)
    trainer, size = Recomputation(materials, setup.objective), materials.batch_size
    play(trainer, materials.prompts[:size], 1, root / "unbroken", seed=1)
    for name in ("unbroken", "resumed"):
        play(copy.deepcopy(trainer), materials.prompts[size : 2 * size], 2, root / name, seed=name)

    def with_fault(run="", step=0, spoil=None):
        class Spoilt(Evidence):
            def answers(self, its):
                answers = super().answers(its)
                if (self.folder.name, its) == (run, step):
                    spoil(answers)
                return answers

        comparison = Comparison(setup, materials, Spoilt(root / "unbroken"))
        checks = [*comparison.of_the_unbroken_run(), *comparison.of_the_resumed_run(Spoilt(root / "resumed"))]
        return {check.name for check in checks if check.has_failed}

    return with_fault


def shift(field, by):
    return lambda answers: setattr(answers[5], field, [value + by for value in getattr(answers[5], field)])


def test_a_resume_whose_sampler_gives_other_answers_holds(failures):
    assert failures() == set()


@pytest.mark.parametrize(
    ("run", "step", "spoil", "failing"),
    [
        ("unbroken", 1, shift("by_teacher", 0.01), {"teacher"}),
        ("unbroken", 1, shift("by_sampler", math.nan), {"sampler log-probs"}),
        ("unbroken", 2, shift("by_sampler", 0.1), {"sampler weights"}),
        ("resumed", 2, shift("by_sampler", math.nan), {"resumed sampler"}),
        ("resumed", 2, lambda answers: answers.append(answers[0]), {"resume"}),
    ],
)
def test_one_wrong_answer_fails_its_check_alone(failures, run, step, spoil, failing):
    assert failures(run, step, spoil) == failing


def test_top_ids_of_other_positions_fail_the_teacher(failures):
    assert "teacher" in failures("unbroken", 1, lambda answers: answers[5].top_ids.reverse())


def test_a_lost_answer_fails_the_prompts(failures):
    assert "prompts" in failures("unbroken", 2, list.pop)


@pytest.mark.parametrize(("share", "failing"), [(1, set()), (0.5, {"weights"})])
def test_the_norms_gradients_show_in_a_bf16_checkpoint(tmp_path, share, failing):
    """As where they are not summed over two sequence-parallel ranks. The whole gradient's norm hardly moves."""
    config = config_with("algorithm=opd", "hardware=cpu")
    setup = setup_of(config, config)
    materials = make_materials(tmp_path, setup.config, setup.steps, 0, False)
    trainer, size = Recomputation(materials, setup.objective), materials.batch_size
    for weight in trainer._trained:
        weight.register_hook(lambda gradient: gradient * share if gradient.dim() == 1 else gradient)
    for step in (1, 2):
        play(trainer, materials.prompts[(step - 1) * size : step * size], step, tmp_path / "run", step, "bfloat16")
    checks = Comparison(setup, materials, Evidence(tmp_path / "run")).of_the_unbroken_run()
    assert {check.name for check in checks if check.has_failed} == failing
