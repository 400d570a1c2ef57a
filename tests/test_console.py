"""A quiet run's progress bar and summary."""

from contextlib import closing

import pytest

from verl_opd.integration.launch.console import ProgressBar, quiet_console, summary
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.folder import RunFolder, Sample, Step


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("huggingface/model.safetensors", "The student is saved in {}/actor/huggingface"),
        ("model/huggingface/model-00001-of-00002.safetensors", "The student is saved in {}/actor/model/huggingface"),
        (
            "model/huggingface/adapter/adapter_model.safetensors",
            "The student's adapter is saved in {}/actor/model/huggingface/adapter",
        ),
        ("huggingface/config.json", "verl's checkpoint is in {}. For a student that transformers loads, add hf_model"),
    ],
)
def test_the_summary_names_what_is_there(tmp_path, file, said):
    path = tmp_path / "global_step_3" / "actor" / file
    path.parent.mkdir(parents=True)
    path.touch()
    CheckpointLedger(tmp_path).add(3)
    (line,) = summary(RunFolder(tmp_path)).strip().splitlines()
    assert line.startswith(said.format(tmp_path / "global_step_3"))


def validation(step, score, answer):
    return Step(step, {"val-core/a/acc/mean@1": score}, [Sample("val", "user\nWhy?\nassistant", [answer], [0], score)])


def test_the_summary_compares_the_first_validation_with_the_last(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (validation(0, 0.0, "No"), validation(5, 0.5, "Hm"), validation(9, 1.0, "So"), Step(10, {}, [])):
        folder.add_step(step)
    assert summary(folder).strip().splitlines()[:5] == [
        "Why?",
        "  before (score 0)  No",
        "  after  (score 1)  So",
        "",
        "val-core/a/acc/mean@1: 0.00 at step 0, 1.00 at step 9",
    ]


def test_a_single_validation_is_not_compared_with_itself(tmp_path):
    RunFolder(tmp_path).add_step(validation(0, 1.0, "So"))
    lines = summary(RunFolder(tmp_path)).strip().splitlines()
    assert lines[:4] == ["Why?", "  answer (score 1)  So", "", "val-core/a/acc/mean@1: 1.00 at step 0"]


def test_a_warning_of_this_launch_is_shown_at_once_and_again_in_the_summary(tmp_path, capsys):
    folder = RunFolder(tmp_path)
    folder.add_notice(0, "Warning: of an earlier launch")
    with quiet_console(str(tmp_path), 1):
        for text in ("The server is back.", "Warning: slow\x1b[2J"):
            folder.add_notice(0, text)
    shown = capsys.readouterr()
    assert "The server is back." in shown.err and r"Warning: slow\x1b[2J" in shown.err and "earlier" not in shown.err
    assert shown.out.strip() == r"Warning: slow\x1b[2J"


def last_bar(capsys):
    return capsys.readouterr().err.split("\r")[-1]


def test_the_bar_never_reads_what_the_folder_held_before(tmp_path, capsys):
    folder = RunFolder(tmp_path)
    folder.add_step(Step(90, {"actor/loss": 9.0}, []))
    with open(folder.steps_path, "a") as file:
        file.write('{"version": 2}\n{"version": 1, "st')  # reading this would raise
    with closing(ProgressBar(folder, 10)) as bar:
        folder.add_launch(0, {}, {})
        bar.refresh()
        assert last_bar(capsys).startswith("Starting Ray")
        for step in (1, 2):
            folder.add_step(Step(step, {"actor/loss": step / 4}, []))
            bar.refresh()
    shown = last_bar(capsys)
    assert shown.startswith("Training") and " 2/10 " in shown and "loss=0.500" in shown and "<-" not in shown


def test_the_bar_waits_for_a_line_that_is_half_written(tmp_path, capsys):
    folder = RunFolder(tmp_path)
    with closing(ProgressBar(folder, 10)) as bar, open(folder.steps_path, "a") as file:
        for half in ('{"version": 1, "step": 7, "metr', 'ics": {}, "samples": [], "position_kl": null}\n'):
            file.write(half)
            file.flush()
            bar.refresh()
    assert " 7/10 " in last_bar(capsys)


def test_the_bar_says_what_the_run_waits_for_and_moves_during_a_validation(tmp_path, capsys):
    folder = RunFolder(tmp_path)
    folder.activity_path.write_text("left by a killed run")
    with closing(ProgressBar(folder, 10)) as bar:
        bar.refresh()
        assert "killed" not in capsys.readouterr().err
        for done in (3, 9):
            folder.activity_path.write_text(f"validating, {done} of 16 answers")
            bar.refresh()
            assert f"validating, {done} of 16 answers" in last_bar(capsys)
    assert "validating" not in last_bar(capsys) and not folder.activity_path.exists()
