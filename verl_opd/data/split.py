"""Chooses the rows to hold out, so that all copies of a prompt are on one side."""

import json
import random
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_opd.data.messages import BadConversation, read_tools
from verl_opd.data.prompt_keys import prompt_key
from verl_opd.data.records import TOOLS_COLUMN
from verl_opd.errors import UserError

# Rows with one text are different tasks if they show other media, or start an environment in another way.
_REST_OF_TASK = ("images", "image", "videos", "video", "audios", "audio", "reset")
_SEED = 0


def task_of(row: dict[str, Any]) -> bytes:
    """The same for a row that is about to be written and for that row read back."""
    rest = [row[name] for name in _REST_OF_TASK if name in row]
    if row.get(TOOLS_COLUMN):
        with suppress(BadConversation):  # --keep carries any value
            rest += read_tools(row[TOOLS_COLUMN])
    return prompt_key(map(_without_labels, row["prompt"]), rest)


def _without_labels(message: dict[str, Any]) -> dict[str, Any]:
    """Copies of one prompt may differ in their masks, and in the ids that were drawn for their calls."""
    said = {key: value for key, value in message.items() if value is not None and key not in ("loss", "tool_call_id")}
    if "tool_calls" in said:
        functions = (call["function"] for call in said["tool_calls"])
        said["tool_calls"] = [[function["name"], json.loads(function["arguments"])] for function in functions]
    return said


def tasks_in(file: Path) -> set[bytes]:
    """Those that an earlier call has held out. A file that is missing, or not one of ours, has none."""
    try:
        return {task_of(row) for batch in pq.ParquetFile(file).iter_batches(256) for row in batch.to_pylist()}
    except (OSError, pa.ArrowException, AttributeError, KeyError, TypeError, ValueError):
        return set()


class Split:
    """A `val_size` below 1 is a share of the distinct prompts."""

    def __init__(self, val_size: float) -> None:
        self._val_size = val_size
        self.prompts = self.held_out_prompts = self.held_out_rows = 0
        # With no name it is a temporary file, so memory does not grow with the rows.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE rows (prompt BLOB)")
        self._database.execute("CREATE TABLE held_out (prompt BLOB PRIMARY KEY) WITHOUT ROWID")

    def add(self, row: dict[str, Any]) -> None:
        self._database.execute("INSERT INTO rows VALUES (?)", (task_of(row),))

    def choose(self) -> None:
        execute = self._database.execute
        execute("CREATE TABLE prompts AS SELECT prompt FROM rows GROUP BY prompt ORDER BY min(rowid)")
        (self.prompts,) = execute("SELECT count(*) FROM prompts").fetchone()
        size = self._val_size
        self.held_out_prompts = max(1, round(size * self.prompts)) if size < 1 else int(size)
        if self.held_out_prompts >= self.prompts:
            remedy = "Lower it." if self.prompts > 1 else "Drop it, and prepare the validation rows by themselves."
            raise UserError(
                f"--val-size would hold out {self.held_out_prompts:,} of {self.prompts:,} distinct prompt(s) and "
                f"leave none to train on. {remedy}"
            )
        prompts = execute("SELECT prompt FROM prompts ORDER BY rowid")
        choices = zip(prompts, _selection(self.prompts, self.held_out_prompts), strict=True)
        self._database.executemany("INSERT INTO held_out VALUES (?)", (key for key, chosen in choices if chosen))
        self.held_out_rows = sum(self.is_held_out())

    def is_held_out(self) -> Iterator[bool]:
        """For each row, in order."""
        found = self._database.execute("SELECT prompt IN held_out FROM rows ORDER BY rowid")
        return (bool(is_held_out) for (is_held_out,) in found)

    def close(self) -> None:
        self._database.close()


def _selection(total: int, count: int) -> Iterator[bool]:
    """Choose exactly `count` of `total`, each set equally likely, in constant memory (Knuth's Algorithm S)."""
    generator = random.Random(_SEED)
    for remaining in range(total, 0, -1):
        chosen = generator.random() * remaining < count
        count -= chosen
        yield chosen
