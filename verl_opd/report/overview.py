"""The tables that open the report: a row for each run, and the pass@k and fit of its latest evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

from verl_opd.report.formatting import short_number
from verl_opd.report.runs import GRADIENT_STEPS, SCHEDULED_SHARE, SKIPPED_UPDATES, TOKENS, Run
from verl_opd.runs.score_table import further_tables
from verl_opd.runs.text_table import Table


@dataclass(frozen=True)
class Overview:
    headings: list[str]
    rows: list[tuple[Run, list[str]]]
    tables: dict[int, list[Table]]  # by the index of a run that has been evaluated


def overview(runs: Sequence[Run]) -> Overview:
    cells = [_cells(run) for run in runs]
    headings = [heading for heading in cells[0] if any(row[heading] for row in cells)]
    rows = [(run, [row[heading] for heading in headings]) for run, row in zip(runs, cells, strict=True)]
    return Overview(headings, rows, {run.index: further_tables(run.evaluations[-1]) for run in runs if run.evaluations})


def _cells(run: Run) -> dict[str, str]:
    # Chosen settings only: a report gets passed around, and a whole config may hold a server's credentials.
    distilled = run.setting("distillation.enabled") is not False
    loss = str(run.setting("distillation.distillation_loss.loss_mode") or "")  # a user's own comes with its path
    return {
        "Student": _model_name(run.setting("actor_rollout_ref.model.path")),
        "Teacher": _teachers(run) if distilled else "",
        "Loss": loss.rpartition("/")[2] if distilled else "",
        "Given answers": _given_answers(run),
        "Learning rate": str(run.setting("actor_rollout_ref.actor.optim.lr") or ""),
        "Policy iterations": f"{run.last_step:,}",
        "Gradient steps": "".join(f"{count:,.0f}" for count in run.finite_values(GRADIENT_STEPS)[-1:]),
        "Skipped updates": "".join(f"{count:,.0f}" for count in run.finite_values(SKIPPED_UPDATES)[-1:] if count),
        "Tokens": "".join(map(short_number, run.finite_values(TOKENS)[-1:])),
    }


def _given_answers(run: Run) -> str:
    shares, switch = [share for share in run.finite_values(SCHEDULED_SHARE) if share], run.switch()
    return "".join(f"{share * 100:g}%" for share in shares[-1:]) + (
        "" if switch is None else f", up to step {switch:,}"
    )


def _teachers(run: Run) -> str:
    teachers = run.setting("distillation.teacher_models")
    if not isinstance(teachers, dict):
        return ""
    names = [_model_name(teacher.get("model_path")) for teacher in teachers.values() if isinstance(teacher, dict)]
    return ", ".join(name for name in names if name)


def _model_name(path: object) -> str:
    return "/".join(str(path or "").rstrip("/").split("/")[-2:])
