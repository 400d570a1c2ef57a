import re

from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder, Step
from verl_opd.runs.scores import Evaluation, ModelScores, SourceScores, settings_of

ACCURACY = "val-core/<b>/acc/mean@1"


def config(length=64):
    rollout = {"val_kwargs": {"n": 1, "temperature": 0}}
    return {"data": {"max_response_length": length}, "actor_rollout_ref": {"rollout": rollout}}


def evaluate(folder, launch, teachers_scores):
    def scores(name, values):
        return ModelScores(
            name, name != "base", {"<b>": SourceScores(dict(zip("01", values, strict=True)), 2, 3, 0)}, {}
        )

    Evaluation(settings_of(launch), [scores("base", [0, 0]), scores("teacher_model", teachers_scores)]).save(folder)


def test_the_teachers_line_comes_from_an_evaluation_with_the_runs_own_settings(tmp_path):
    run = RunFolder(tmp_path)
    run.add_launch(0, {}, config())
    run.add_step(Step(0, {ACCURACY: 0.0}, []))
    run.add_step(Step(1, {ACCURACY: 0.25}, []))
    evaluate(tmp_path, config(length=8), [0, 0.2])
    assert 'class="level' not in write_report([tmp_path]).read_text()
    evaluate(tmp_path, config(), [1, 0])
    evaluate(tmp_path, config(length=4096), [1, 1])
    html = write_report([tmp_path]).read_text()
    (y,) = set(re.findall(r'class="level run0".*? y1="([\d.]+)"', html))
    zero, quarter = (float(each) for each in re.findall(r'<circle cx="[\d.]+" cy="([\d.]+)"', html))
    assert float(y) == zero + 2 * (quarter - zero) and "the teacher: 0.5</li>" in html
    assert (
        "of up to 4,096 tokens" in html and "<td>&lt;b&gt;</td><td>teacher_model</td><td>2</td><td>1.000</td>" in html
    )


def test_scores_from_before_any_training_make_a_report(tmp_path):
    evaluate(tmp_path, config(), [1, 0])
    assert "<td>teacher_model</td>" in write_report([tmp_path]).read_text()


def test_each_teacher_and_each_function_has_a_curve_and_the_time_adds_up(tmp_path):
    metrics = {
        "teacher/code/topk_reverse_kl": 1,
        "teacher/math/topk_reverse_kl": 2,
        "actor/distillation/token_weight": 1,
    }
    metrics |= {"timing_s/step": 8, "timing_s/gen": 4, "timing_s/teacher": 1, "timing_s/update_actor": 2}
    RunFolder(tmp_path).add_step(Step(1, metrics, []))
    RunFolder(tmp_path).add_step(Step(2, metrics | {"timing_s/testing": 4}, []))
    html = write_report([tmp_path]).read_text()
    assert re.findall("<h3>(.*?)</h3>", html) == [
        "Mean token weight",
        "KL to the teacher code",
        "KL to the teacher math",
    ]
    assert "10 s for each step" in html
    assert re.findall(r"</i>([a-z ]+ [\d.]+ s \(\d+%\))", html) == [
        "rollouts 4 s (40%)",
        "teacher 1 s (10%)",
        "update 2 s (20%)",
        "validation 2 s (20%)",
        "other 1 s (10%)",
    ]


def test_the_largest_pass_at_k_of_a_validation_has_a_curve(tmp_path):
    for step, rate in enumerate((0.9, 0.6)):
        RunFolder(tmp_path).add_step(Step(step, {f"val-aux/a/acc/pass@{k}": rate for k in (2, 4, 8, 16)}, []))
    html = write_report([tmp_path]).read_text()
    assert re.findall("<h3>(.*?)</h3>", html) == ["Validation pass@16: a"] and "0.9 → 0.6" in html
