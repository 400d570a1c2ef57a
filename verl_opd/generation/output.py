"""Scores the stored answers, and writes them beside their prompts, in the prompts' order."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from verl_opd.data.output import FORMAT_VERSION
from verl_opd.data.records import stopped_column
from verl_opd.errors import UserError
from verl_opd.generation.prompt_files import PromptFiles, Row
from verl_opd.generation.questions import Questions
from verl_opd.generation.store import AnswerStore, store_path
from verl_opd.teachers.writing import Written
from verl_opd.whole_file import replace_when_whole

# Not `prepare`'s key, since that replaces whatever has its own.
_VERSION_KEY = b"verl_opd.answers_format_version"
_SCORING_THREADS = 8
Score = Callable[[Row, Written], float | None]


@dataclass(frozen=True)
class Selection:
    only_correct: bool = False
    only_stopped: bool = False

    def keeps(self, answer: Written, score: float | None) -> bool:
        if not (self.only_correct or self.only_stopped):
            return True
        passes = (_is_correct(score) or not self.only_correct) and (answer.has_stopped or not self.only_stopped)
        return passes and bool(answer.text.strip())


def _is_correct(score: float | None) -> bool:
    return score is not None and score >= 1


def check_output(output: Path, files: PromptFiles) -> None:
    """It is replaced only where its answers are still stored."""
    if not output.exists():
        return
    if any(output.samefile(path) for path in files.paths):
        raise UserError(f"{output} is both the output and in data.train_files. Set data.train_files to the prompts.")
    try:
        is_ours = _VERSION_KEY in (pq.read_schema(output).metadata or {})
    except (pa.ArrowException, OSError):
        is_ours = False
    if not (is_ours and store_path(output).exists()):
        raise UserError(f"{output} exists, and what it holds would be lost. Remove it, or choose another name.")


def write_output(
    output: Path, column: str, questions: Questions, store: AnswerStore, score: Score, selection: Selection
) -> Counter[str]:
    """Counts the answers: all, and those that are empty, stopped, scored, correct and kept."""
    added = pa.schema({column: pa.string(), stopped_column(column): pa.bool_(), f"{column}_score": pa.float64()})
    carried = [field for field in questions.files.schema if field.name not in added.names]
    schema = pa.schema([*carried, *added], {_VERSION_KEY: str(FORMAT_VERSION)})
    counts: Counter[str] = Counter()
    with (
        replace_when_whole(output) as draft,
        pq.ParquetWriter(draft, schema, compression="zstd") as writer,
        ThreadPoolExecutor(_SCORING_THREADS) as threads,
        tqdm(desc="Scoring", total=questions.files.count, unit=" rows", delay=1, leave=False, disable=None) as bar,
    ):
        for table, rows in questions.files.batches():
            found = {place: answer for place, row in enumerate(rows) if (answer := questions.answer_to(row, store))}
            scores = threads.map(score, (rows[place] for place in found), found.values())
            kept = {}
            for (place, answer), reward in zip(found.items(), scores, strict=True):
                if selection.keeps(answer, reward):
                    kept[place] = dict(zip(added.names, (answer.text, answer.has_stopped, reward), strict=True))
                kinds = {"all": True, "empty": not answer.text.strip(), "stopped": answer.has_stopped}
                kinds |= {"scored": reward is not None, "correct": _is_correct(reward), "kept": place in kept}
                counts.update(kind for kind, applies in kinds.items() if applies)
            if kept:
                prompts = table.select([field.name for field in carried]).take(list(kept))
                answers = pa.Table.from_pylist(list(kept.values()), added)
                writer.write_table(pa.table([*prompts.columns, *answers.columns], schema=schema))
            bar.update(len(rows))
        if not counts["kept"]:
            raise UserError(
                f"Of {counts['all']:,} answers, {counts['stopped']:,} stopped and {counts['correct']:,} scored 1 or "
                "more, so none is left to write. Check the reward, or drop --only-correct and --only-stopped."
            )
    return counts
