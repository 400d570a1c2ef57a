"""`trainer.quiet`: a progress bar while the run lasts and a summary after it, both read from the run folder."""

import io
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout, suppress
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from verl_opd.config.lookups import TEACHER_KL_METRIC
from verl_opd.errors import printable
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.folder import RunFolder, Sample, Step, parse_record
from verl_opd.runs.json_lines import Follower
from verl_opd.runs.notices import WARNING
from verl_opd.runs.outline import Outline, skim

_VALIDATED = "validated"


def quiet_ray(config: DictConfig) -> None:
    OmegaConf.update(config, "ray_kwargs.ray_init.log_to_driver", False, force_add=True)
    OmegaConf.update(config, "ray_kwargs.ray_init.logging_level", "error", force_add=True)


@contextmanager
def quiet_console(run_folder: str, total_steps: int | None) -> Iterator[None]:
    folder, finished = RunFolder(run_folder), threading.Event()
    bar = ProgressBar(folder, total_steps)
    follower = threading.Thread(target=_show_progress, args=(bar, finished))
    follower.start()
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        finished.set()
        follower.join()
    print(summary(folder, bar.warnings))


class ProgressBar:
    """Shows the steps that are written after it is made. It never reads what the folder already holds."""

    def __init__(self, folder: RunFolder, total: int | None) -> None:
        self._folder = folder
        self._steps, self._notices = Follower(folder.steps_path), Follower(folder.notices_path)
        self._bar = tqdm(total=total, desc="Starting Ray and loading the models", unit="step", smoothing=0, miniters=1)
        self._started, self._loss = False, ""
        self.warnings: list[str] = []
        folder.activity_path.unlink(missing_ok=True)

    def refresh(self) -> None:
        bar, latest = self._bar, None
        for line in self._notices.new_lines():
            if notice := parse_record(line, self._folder.notices_path):
                bar.write(printable(notice["text"]), file=bar.fp)
                if notice["text"].startswith(WARNING):
                    self.warnings.append(notice["text"])
        for line in self._steps.new_lines():
            if found := skim(line, self._folder.steps_path):
                latest = found.step
                if (loss := found.metrics.get("actor/loss")) is not None:
                    self._loss = f"loss={loss:.3f}"
        activity = ""
        with suppress(FileNotFoundError):
            activity = self._folder.activity_path.read_text()
        if activity and not self._started:
            bar.desc = "Training"
        shown, bar.postfix = bar.postfix, ", ".join(filter(None, [self._loss, activity]))
        if latest is not None and not self._started:
            self._start(latest)
        elif latest is not None and latest > bar.n:
            bar.update(latest - bar.n)
        if bar.fp.isatty() or (bar.postfix != (shown or "") and activity.startswith("validating")):
            bar.refresh()

    def _start(self, step: int) -> None:
        """Start-up, and the steps before a resume, must not count towards the time that is left."""
        bar, self._started = self._bar, True
        bar.desc = "Training"
        bar.initial = bar.n = bar.last_print_n = step
        bar.start_t = bar.last_print_t = time.time()
        bar.refresh()

    def close(self) -> None:
        self._folder.activity_path.unlink(missing_ok=True)
        self._bar.postfix = self._loss
        self._bar.close()


def _show_progress(bar: ProgressBar, finished: threading.Event) -> None:
    with closing(bar):
        last_look = False
        while not last_look:
            last_look = finished.wait(1.0)
            bar.refresh()


def summary(folder: RunFolder, warnings: Sequence[str] = ()) -> str:
    from verl_opd.report import write_report

    lines = []
    outline = Outline(folder, _mark_validation)
    if validations := outline.ends_with_metric(_VALIDATED):
        lines += _answers(validations) + _scores(validations)
    ledger = CheckpointLedger(folder.path)
    if ledger.latest is not None:
        lines += _what_is_saved(ledger.path(ledger.latest))
    if outline.last_step is not None:
        lines.append(f"The report is {write_report([Path(folder.path)])}")
    return "\n".join(["", *lines, *map(printable, warnings)])


def _mark_validation(metrics: dict[str, float]) -> dict[str, float]:
    return {_VALIDATED: 1.0} if any(name.startswith("val-") for name in metrics) else {}


def _what_is_saved(checkpoint: Path) -> list[str]:
    """verl writes a `huggingface` folder even when it puts no weights there."""
    actor = checkpoint / "actor"
    for name, what in (("model*.safetensors", "The student"), ("adapter/adapter_model.*", "The student's adapter")):
        if weights := next(actor.glob(f"**/huggingface/{name}"), None):
            return [f"{what} is saved in {weights.parent}"]
    return [
        f"verl's checkpoint is in {checkpoint}. For a student that transformers loads, add hf_model to "
        "actor_rollout_ref.actor.checkpoint.save_contents."
    ]


def _answers(validations: list[Step]) -> list[str]:
    """Of the first and the last validation, or of the only one."""
    labels = ("before", "after") if len(validations) > 1 else ("answer",)
    by_prompt = [step.samples_by_prompt("val") for step in validations]
    lines = []
    for prompt in by_prompt[0]:
        if prompt in by_prompt[-1]:
            # A chat ends with the question and the name of the role that answers.
            lines += [printable(line) for line in prompt.splitlines() if line.strip()][-2:][:1]
            lines += [*(_answer(label, found[prompt]) for label, found in zip(labels, by_prompt, strict=True)), ""]
    return lines


def _scores(validations: list[Step]) -> list[str]:
    return [
        f"{name}: " + ", ".join(f"{step.metrics[name]:.2f} at step {step.step}" for step in validations)
        for name in validations[-1].metrics
        if name in validations[0].metrics and (name.startswith("val-core/") or name == TEACHER_KL_METRIC)
    ]


def _answer(label: str, sample: Sample) -> str:
    score = "" if sample.reward is None else f"(score {sample.reward:.2g})  "
    tokens, length = list(sample.tokens), sample.known_length
    if length is None:
        tokens.append(" [the rest, if any, was not stored]")
    elif sample.gap_at is not None:
        tokens.insert(sample.gap_at, f" [{length - len(tokens):,} tokens not shown] ")
    return f"  {label:6} {score}{printable(''.join(tokens))}"
