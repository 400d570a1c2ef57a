"""`trainer.quiet`: a progress bar while the run lasts and a summary after it, both read from the run folder."""

import io
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from tqdm import tqdm

from verl_opd.config.lookups import TEACHER_KL_METRIC
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.folder import RunFolder, Sample, Step


@contextmanager
def quiet_console(run_folder: str, total_steps: int | None) -> Iterator[None]:
    folder, finished = RunFolder(run_folder), threading.Event()
    follower = threading.Thread(target=_show_progress, args=(folder, len(folder.launches()), total_steps, finished))
    follower.start()
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        finished.set()
        follower.join()
    print(summary(folder))


def _show_progress(folder: RunFolder, earlier_launches: int, total: int | None, finished: threading.Event) -> None:
    with tqdm(total=total, desc="Starting Ray and loading the models", unit="step", smoothing=0) as bar:
        last_look = training = False
        while not last_look:
            last_look = finished.wait(1.0)
            steps = folder.steps() if len(folder.launches()) > earlier_launches else []
            if steps:
                if not training:  # start-up would otherwise count towards the time that is left
                    training, bar.desc, bar.initial, bar.n = True, "Training", steps[-1].step, steps[-1].step
                    bar.start_t = time.time()
                    bar.refresh()
                loss = steps[-1].metrics.get("actor/loss")
                bar.set_postfix({} if loss is None else {"loss": f"{loss:.3f}"}, refresh=False)
                if steps[-1].step != bar.n:
                    bar.update(steps[-1].step - bar.n)
            if bar.fp.isatty():
                bar.refresh()


def summary(folder: RunFolder) -> str:
    from verl_opd.report import write_report

    lines = []
    validated = [step for step in folder.steps() if any(name.startswith("val-") for name in step.metrics)]
    if validated:
        lines += _before_and_after(validated[0], validated[-1])
    ledger = CheckpointLedger(folder.path)
    if ledger.latest is not None:
        lines += _what_is_saved(ledger.path(ledger.latest))
    if folder.steps():
        lines.append(f"The report is {write_report([Path(folder.path)])}")
    return "\n".join(["", *lines])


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


def _before_and_after(first: Step, last: Step) -> list[str]:
    lines = []
    after = {sample.prompt: sample for sample in last.samples if sample.split == "val"}
    for before in first.samples:
        if before.split == "val" and before.prompt in after:
            # A chat ends with the question and the name of the role that answers.
            question = [line for line in before.prompt.splitlines() if line.strip()][-2:][0]
            lines += [_printable(question), _answer("before", before), _answer("after", after[before.prompt]), ""]
    for name, value in last.metrics.items():
        if name in first.metrics and (name.startswith("val-core/") or name == TEACHER_KL_METRIC):
            lines.append(f"{name}: {first.metrics[name]:.2f} at step {first.step}, {value:.2f} at step {last.step}")
    return lines


def _answer(label: str, sample: Sample) -> str:
    score = "" if sample.reward is None else f"(score {sample.reward:.2g})  "
    return f"  {label:6} {score}{_printable(''.join(sample.tokens))}"


def _printable(text: str) -> str:
    """A model's text may hold line breaks and terminal escapes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
