"""The answers so far, in a SQLite file beside the output. Each is safe from a kill as soon as it has arrived."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError
from verl_opd.generation.keys import Key
from verl_opd.runs.folder import FORMAT_VERSION, check_format_version
from verl_opd.teachers.writing import Written

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE settings (json TEXT);
    CREATE TABLE answers (row INTEGER, digest BLOB, text TEXT, has_stopped INTEGER, PRIMARY KEY (row, digest));
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
# The first stores lack these. `prompts` says what each answer was written to, and `chosen` which this command uses.
_ADDED_TABLES = """
    CREATE TABLE IF NOT EXISTS prompts (
        row INTEGER, read BLOB, source BLOB, digest BLOB, PRIMARY KEY (row, read, source)
    );
    CREATE TABLE IF NOT EXISTS teachers (name TEXT PRIMARY KEY, json TEXT);
    CREATE TEMP TABLE chosen (row INTEGER PRIMARY KEY, digest BLOB);
"""


def store_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.answers.sqlite")


class AnswerStore:
    """A row may have answers to several prompts, of which one is chosen. None is ever deleted."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def chosen(self, row: int) -> Written | None:
        found = self._rows("SELECT text, has_stopped FROM chosen JOIN answers USING (row, digest) WHERE row = ?", row)
        return next((Written(text, bool(has_stopped)) for text, has_stopped in found), None)

    def put(self, key: Key, answer: Written) -> None:
        # In this order, since a prompt with no answer does no harm after a kill.
        self.note_key(key.read, key)
        self._rows(
            "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", key.row, key.read, answer.text, answer.has_stopped
        )
        self.choose(key.row, key.read)

    def choose(self, row: int, digest: bytes) -> None:
        self._rows("REPLACE INTO chosen VALUES (?, ?)", row, digest)

    def answers_to(self, row: int) -> list[tuple[bytes, Key | None]]:
        """The digest and the key of each, the latest first. The first stores did not note what the teacher read."""
        found = self._rows(
            "SELECT digest, read, source FROM answers LEFT JOIN prompts USING (row, digest) WHERE row = ? "
            "ORDER BY answers.rowid DESC",
            row,
        )
        return [(digest, Key(row, read, source) if read else None) for digest, read, source in found]

    def note_key(self, digest: bytes, key: Key) -> None:
        self._rows("REPLACE INTO prompts VALUES (?, ?, ?, ?)", key.row, key.read, key.source, digest)

    def as_first_noted(self, name: str, fact: Any) -> Any:
        """A fact about a teacher that no setting shows, as it was when the answers began."""
        verb = "REPLACE" if self.is_empty else "INSERT OR IGNORE"
        self._rows(f"{verb} INTO teachers VALUES (?, ?)", name, json.dumps(fact))
        return json.loads(self._rows("SELECT json FROM teachers WHERE name = ?", name)[0][0])

    def _rows(self, statement: str, *values: Any) -> list[Any]:
        return self._database.execute(statement, values).fetchall()

    @property
    def is_empty(self) -> bool:
        return not self._rows("SELECT 1 FROM answers LIMIT 1")


@contextmanager
def open_store(path: Path, settings: dict[str, Any]) -> Iterator[AnswerStore]:
    """`settings` holds what the answers depend on, by config key."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            # Under an exclusive lock the log needs no shared memory, which network file systems lack.
            database.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
                database.executescript(_SCHEMA)
            check_format_version(database.execute("PRAGMA user_version").fetchone()[0], path)
            database.executescript(_ADDED_TABLES)
            store = AnswerStore(database)
            if store.is_empty:
                database.execute("REPLACE INTO settings (rowid, json) VALUES (1, ?)", [json.dumps(settings)])
            _require_same(json.loads(database.execute("SELECT json FROM settings").fetchone()[0]), settings, path)
            yield store
    except sqlite3.Error as error:
        remedy = "Another `verl-opd generate` is using it" if "locked" in str(error) else "Check the file and its disk"
        raise UserError(
            f"The answers cannot be kept in {path}: {error}. {remedy}, or choose another output."
        ) from error


def _require_same(before: dict[str, Any], now: dict[str, Any], path: Path) -> None:
    changed = [f"{key}={before.get(key)!r:.80}" for key in before | now if before.get(key) != now.get(key)]
    if changed:
        raise UserError(
            f"The answers in {path} were written with other settings: {', '.join(changed)}. "
            "Go back to those, or choose another output."
        )
