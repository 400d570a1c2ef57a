from pathlib import Path

import pytest

from verl_opd.cli.main import main
from verl_opd.runs.folder import RunFolder, Step


def test_the_report_goes_into_the_first_folder(tmp_path, capsys):
    for name in "ab":
        RunFolder(tmp_path / name).add_step(Step(1, {"actor/distillation/loss": 1.0}, []))
    assert main(["report", str(tmp_path / "b"), str(tmp_path / "a")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'b' / 'report.html'}\n"
    assert list(tmp_path.glob("*/*.html")) == [tmp_path / "b" / "report.html"]


def test_flags_are_printed_and_drawn_with_their_overrides(tmp_path, capsys):
    run = RunFolder(tmp_path / "a")
    run.add_launch(0, {}, {"actor_rollout_ref": {"actor": {"optim": {"lr": 3e-5}}}})
    for step, entropy in enumerate([2.0, 0.01], start=1):
        run.add_step(Step(step, {"actor/entropy": entropy}, []))
    assert main(["report", str(run.path)]) == 0
    (path, flags), override = capsys.readouterr(), "actor_rollout_ref.actor.optim.lr=1.0e-05"
    assert flags.startswith("Entropy collapse in a. ") and flags.endswith(f"\n  Try {override}\n")
    assert f"Try <code>{override}</code>" in Path(path.strip()).read_text()


def test_escapes_in_a_folders_name_do_not_reach_the_terminal(tmp_path, capsys):
    RunFolder(tmp_path / "a\x1b[2J").add_step(Step(1, {}, []))
    assert [main(["report", str(folder)]) for folder in (tmp_path / "a\x1b[2J", tmp_path)] == [0, 1]
    assert all(r"a\x1b[2J" in printed and "\x1b" not in printed for printed in capsys.readouterr())


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("missing", "is not a folder"),
        ("project", "such as project/run."),
        ("starting", "has not finished a step"),
        ("edited", "a record that verl-opd did not write"),
        ("blocked", "Cannot write blocked/report.html"),
    ],
)
def test_a_folder_that_gives_no_report(tmp_path, monkeypatch, capsys, folder, message):
    monkeypatch.chdir(tmp_path)
    for name in ("project/run", "edited", "blocked"):
        RunFolder(name).add_step(Step(1, {}, []))
    RunFolder("starting").add_launch(0, {}, {})
    (tmp_path / "edited" / "steps.jsonl").write_text('{"version": 1}\n')
    (tmp_path / "blocked" / "report.html").mkdir()
    assert main(["report", folder]) == 1
    assert message in capsys.readouterr().err
