"""The signs of collapse that take several metrics to see, and the overrides that flags suggest."""

import numpy as np
import pytest
from omegaconf import OmegaConf

from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, TEACHER, TINY
from verl_opd.config.guards import apply_guards
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.objectives.horizons import REPEATED, TRUNCATED
from verl_opd.report import runs
from verl_opd.report.diagnosis import diagnose
from verl_opd.runs.folder import RunFolder, Step
from verl_opd.runs.scores import Evaluation, ModelScores, SourceScores, settings_of

SCORE, OTHER_SCORE = "val-core/math/acc/mean@1", "val-core/code/acc/mean@1"
STEPS = 40
FALLS = {runs.LOSS: (2, 0.5)}
LEAKS = FALLS | {runs.STUDENT_MASS: (0.9, 0.5), runs.TEACHER_MASS: (0.95, 0.95)}
STALLS = FALLS | {SCORE: (0.3, 0.25)}
EVERY_SIGN = LEAKS | STALLS | {TRUNCATED: (0, 1), REPEATED: (0, 1), runs.ENTROPY: (2, -0.1), runs.SAMPLER_GAP: (0, 0.1)}


def diagnosed(folder, lines, config=None, noise=None):
    """Each metric goes in a line from its first value to its last. Scores are logged at every tenth step."""
    run = RunFolder(folder)
    if config:
        run.add_launch(0, {}, config)
    for step in range(STEPS + 1):
        metrics = {
            name: float(np.interp(step, np.linspace(0, STEPS, len(values)), values) * (noise() if noise else 1))
            for name, values in lines.items()
            if (step % 10 == 0 if name.startswith("val-") else step)
        }
        run.add_step(Step(step, metrics, []))
    return {flag.title: flag for _, flag in diagnose(runs.load_runs([folder]))}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (LEAKS, ["Mass leaks out of the top k"]),
        (LEAKS | {runs.STUDENT_MASS: (0.04, 0.05)}, ["Mass leaks out of the top k"]),
        (LEAKS | {runs.STUDENT_MASS: (0.04, 0.3)}, []),
        (LEAKS | {runs.TEACHER_MASS: (0.5, 0.5)}, []),
        (LEAKS | {runs.STUDENT_MASS: (0.3, 0.6)}, []),
        (LEAKS | {runs.LOSS: (2, 2)}, []),
        (STALLS, ["Validation does not rise"]),
        (STALLS | {SCORE: (0, 0)}, ["Validation does not rise"]),
        (STALLS | {SCORE: (1, 1)}, []),
        (STALLS | {SCORE: (0.3, 0.5, 0.3)}, []),
        (STALLS | {OTHER_SCORE: (0.3, 0.6)}, []),
        (STALLS | {runs.LOSS: (2, 2)}, []),
        (STALLS | {runs.LOSS: (2, 2, 0.5, 0.5, 0.5), runs.SCHEDULED_SHARE: (1, 1, 0, 0, 0)}, []),
        ({runs.SAMPLER_GAP: (0.003, 0.05)}, ["Sampler and trainer disagree"]),
        ({runs.SAMPLER_GAP: (0.001, 0.005)}, []),
        ({runs.SAMPLER_GAP: (0.08, 0.1)}, []),
    ],
)
def test_signs(tmp_path, lines, expected):
    assert list(diagnosed(tmp_path, lines)) == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_run_that_learns_has_no_flag(tmp_path, seed):
    random = np.random.default_rng(seed)
    lines = FALLS | {SCORE: (0.2, 0.5), runs.STUDENT_MASS: (0.7, 0.9), runs.TEACHER_MASS: (0.9, 0.9)}
    lines |= {runs.SAMPLER_GAP: (0.004, 0.006), runs.ENTROPY: (2, 0.5), runs.LENGTH: (300, 400), TRUNCATED: (0.3, 0.1)}
    assert not diagnosed(tmp_path, lines, noise=lambda: random.lognormal(0, 0.15))


@pytest.mark.parametrize(
    ("teachers", "words", "overrides"),
    [
        (None, "Score it with `verl-opd eval`", ["data.max_response_length=128"]),
        (0.0, "The teacher scores only 0.", ["data.max_response_length=128"]),
        (1.0, "The teacher scores 1, so", [f"{LOSS}.loss_mode=mixed_kl"]),
    ],
)
def test_the_teachers_score_decides_what_a_stalled_run_should_try(tmp_path, teachers, words, overrides):
    config = {"data": {"max_response_length": 64}, "distillation": {"enabled": True}}
    if teachers is not None:
        scores = ModelScores("teacher_model", True, {"math": SourceScores({"0": teachers}, 1, 3, 0)}, {})
        Evaluation(settings_of(config), [scores]).save(tmp_path)
    flag = diagnosed(tmp_path, STALLS, config)["Validation does not rise"]
    assert words in flag.detail and flag.overrides == overrides


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("algorithm=opd", [f"{LOSS}.loss_mode=mixed_kl", f"{ACTOR}.optim.lr=3.3e-06"]),
        (
            f"algorithm=opd {LOSS}.loss_mode=mixed_kl {LOSS}.tail=renormalize distillation.merge_stop_tokens=false",
            [f"{LOSS}.reverse_weight=0.25", f"{LOSS}.tail=bucket", "distillation.merge_stop_tokens=true"],
        ),
        ("algorithm=opd_pg", ["algorithm.rollout_correction.rollout_is=token", f"{ACTOR}.optim.lr=3.3e-07"]),
    ],
)
def test_each_suggested_override_changes_the_run_and_passes_the_guards(tmp_path, tiny, launch, expected):
    paths = f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"
    launch, inspector = (
        [*launch.split(), "hardware=cpu", *TINY, *paths, f"data.train_files={tiny.data}"],
        VerlInspector(),
    )

    def guarded(*overrides):
        return OmegaConf.to_container(
            apply_guards(config_with(*launch, *overrides), inspector, True).config, resolve=True
        )

    found = diagnosed(tmp_path, EVERY_SIGN, stored := guarded())
    assert len(found) == 6 and all(flag.overrides for flag in found.values())
    suggested = {override for flag in found.values() for override in flag.overrides}
    assert not set(expected) - suggested, suggested
    for override in suggested:
        key = override.partition("=")[0]
        assert runs.select(guarded(override), key) != runs.select(stored, key)
