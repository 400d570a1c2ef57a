import math
import re

import pytest

from verl_opd.objectives.horizons import HORIZON, REPEATED, TRUNCATED
from verl_opd.report import write_report
from verl_opd.report.runs import DRIFT, ENTROPY, GRADIENT_NORM, GRADIENT_STEPS, LENGTH, LOSS, REWARD, TEACHER_KL
from verl_opd.runs.folder import PositionKL, RunFolder, Sample, Step

ACCURACY = "val-core/openai/gsm8k/acc/mean@16"


@pytest.fixture
def page(tmp_path):
    """The report of the runs, each given as its folder's name and its steps."""

    def page(runs):
        for name, steps in runs.items():
            for step in steps:
                RunFolder(tmp_path / name).add_step(step)
        return write_report([tmp_path / name for name in runs]).read_text(encoding="utf-8")

    return page


def steps_of(metric, values):
    return [Step(number, {metric: value}, []) for number, value in enumerate(values, start=1)]


def x_positions(html, axis):
    svg = re.search(rf'<svg class="{axis}".*?</svg>', html, re.DOTALL)[0]
    return [float(x) for x in re.findall(r'<circle cx="([\d.]+)"', svg)]


def test_every_curve_and_nothing_from_the_network(page):
    validation = {ACCURACY: 0.5, TEACHER_KL: 1.0}
    training = dict.fromkeys([LOSS, REWARD, LENGTH, TRUNCATED, HORIZON, REPEATED, DRIFT, ENTROPY], 0.25)
    html = page({"run": [Step(0, validation, []), Step(1, training | validation, [], PositionKL([0, 8], [2.0, 1.0]))]})
    assert re.findall("<h3>(.*?)</h3>", html) == [
        "Distillation loss",
        "Training reward",
        "Validation accuracy: openai/gsm8k",
        "Validation KL to the teacher",
        "Answer length, in tokens",
        "Share cut off at the length limit",
        "Horizon, in tokens",
        "Share that ends in a loop",
        "Drift within a batch, in nats",
        "Entropy, in nats",
        "KL by position in the answer",
    ]
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", html)


def test_runs_are_overlaid_by_iteration_and_by_gradient_step(page):
    def run(per_iteration):
        return [Step(0, {ACCURACY: 0.0}, []), Step(5, {ACCURACY: 1.0, GRADIENT_STEPS: 5 * per_iteration}, [])]

    html = page({"fast/run": run(8), "slow/run": run(4)})
    assert "<b>fast/run</b>" in html and "<b>slow/run</b>" in html
    assert x_positions(html, "axis0") == [46, 346, 46, 346]
    assert x_positions(html, "axis1") == [46, 346, 46, 196]


def test_no_switch_when_a_run_lacks_gradient_steps(page):
    html = page({"a": [Step(1, {LOSS: 1.0, GRADIENT_STEPS: 1}, [])], "b": steps_of(LOSS, [1.0])})
    assert 'type="radio"' not in html


@pytest.mark.parametrize(
    "values", [[0.0], [2.0, 2.0], [-3.0], [1e-320, 0.0], [1e-12, -1e-12], [1.0, math.nan, math.inf], [-1e308, 1, 1e308]]
)
def test_awkward_values_are_drawn_inside_the_chart(page, values):
    heights = re.findall(r'<circle [^>]*cy="(.*?)"', page({"run": steps_of(REWARD, values)}))
    assert heights and all(8 <= float(height) <= 154 for height in heights)


def test_a_metric_that_is_never_finite_has_no_chart(page):
    html = page({"run": steps_of(LOSS, [math.nan])})
    assert "<svg" not in html and "Loss not finite" in html


def test_a_long_run_stays_small_and_keeps_its_spike(page):
    html = page({"run": steps_of(LOSS, [50.0 if number == 7777 else 0.0 for number in range(10_000)])})
    assert len(html) < 40_000
    assert re.search(r'class="band" d="[^"]*,8 ', html)  # 8 is the top of the chart


def test_validation_answers_are_paired_by_prompt_first_against_last(page):
    def validation(step, prompts):
        return Step(step, {}, [Sample("val", prompt, [f"{prompt}{step}"], [0.0], 0.0) for prompt in prompts])

    html = page({"run": [validation(0, "ab"), validation(5, "ab"), validation(10, "ba")]})
    assert re.findall(r'title="0">(\w+)<', html) == ["b0", "b10", "a0", "a10"]


def test_tokens_are_shaded_by_sign_and_size(page):
    sample = Sample("train", "Hi", list("abcdef"), [0.1, 1.5, -0.3, math.inf, None, math.nan], math.nan)
    shades = re.findall(r'<span class="(\w+)" title=', page({"run": [Step(1, {}, [sample])]}))
    assert shades == ["agree", "against2", "for1", "against4", "unscored", "unscored"]


def test_a_long_answer_shows_its_start_and_its_end(page):
    sample = Sample("train", "Hi", ["first", *["\ud83d"] * 20_000, "last"], [None] * 20_002, 0.0)
    html = page({"run": [Step(1, {}, [sample])]})
    assert ">first<" in html and "18,002 tokens not shown" in html and ">last<" in html


def test_only_chosen_settings_leave_the_config(page, tmp_path):
    teacher = {"model_path": "/home/me/models/Qwen3-4B", "url": "http://me:secret@localhost"}
    RunFolder(tmp_path / "run").add_launch(0, {"verl": "0.9.1"}, {"distillation": {"teacher_models": {"t": teacher}}})
    html = page({"run": steps_of(LOSS, [1.0])})
    assert "<td>models/Qwen3-4B</td>" in html and "verl 0.9.1" in html and "secret" not in html


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        (LENGTH, [100] * 5 + [250] * 5, ["Length explosion"]),
        (LENGTH, [100] * 9 + [250], []),
        (LENGTH, [400] * 5 + [100] * 5, []),
        (TRUNCATED, [0.1] * 5 + [0.6] * 5, ["Length explosion"]),
        (TRUNCATED, [1.0] * 10, ["Answers are cut off"]),
        (REPEATED, [0.0] * 5 + [0.3] * 5, ["Answers loop"]),
        (REPEATED, [0.6] * 5 + [0.1] * 5, []),
        (TRUNCATED, [1.0] * 5 + [0.0] * 5, []),
        (ENTROPY, [1.0] * 5 + [math.nan] + [0.05] * 5, ["Entropy collapse"]),
        (ENTROPY, [3.0] * 5 + [0.4] * 5, []),
        (ENTROPY, [0.06] * 5 + [0.05] * 5, []),
        (ENTROPY, [0.0], []),
        (GRADIENT_NORM, [1.0, math.nan, 1.0], ["Gradient not finite"]),
        (GRADIENT_NORM, [math.inf], ["Gradient not finite"]),
        ("training/updates_all_masked", [0, 2, 0], ["Every token masked"]),
        ("training/updates_all_masked", [0, 0], []),
        ("training/updates_zero_gradient", [0, 1], ["Gradient of 0"]),
        ("training/reward_failures", [0, 3], ["Rewards failed"]),
        ("training/reward_failures", [0, 0], []),
        ("training/weights_diverged", [0, 1], ["Weights diverged"]),
        (GRADIENT_NORM, [0.0, 1e9], []),
    ],
)
def test_flags(page, metric, values, expected):
    assert re.findall(r'class="flag"><b>(.*?)\.</b>', page({"run": steps_of(metric, values)})) == expected


@pytest.mark.parametrize(("whole", "expected"), [(1000, []), (500, ["Answers are cut off"])])
def test_lengths_are_flagged_only_once_the_horizon_is_whole(page, tmp_path, whole, expected):
    RunFolder(tmp_path / "run").add_launch(0, {}, {"data": {"max_response_length": whole}})
    lengths = enumerate([100, 200, 300, 400, 500, 500, 500], start=1)
    html = page(
        {"run": [Step(step, {HORIZON: tokens, LENGTH: tokens, TRUNCATED: 1.0}, []) for step, tokens in lengths]}
    )
    assert re.findall(r'class="flag"><b>(.*?)\.</b>', html) == expected
