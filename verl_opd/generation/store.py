"""The answers so far, in a SQLite file beside the output. Each is safe from a kill as soon as it has arrived."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError
from verl_opd.runs.folder import FORMAT_VERSION, check_format_version
from verl_opd.teachers.writing import Written

# The row's number, and a digest of what it asks: a row that has changed is answered anew.
Key = tuple[int, bytes]
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE settings (json TEXT);
    CREATE TABLE answers (row INTEGER, digest BLOB, text TEXT, has_stopped INTEGER, PRIMARY KEY (row, digest));
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


def store_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.answers.sqlite")


class AnswerStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, key: Key) -> Written | None:
        found = self._database.execute("SELECT text, has_stopped FROM answers WHERE row = ? AND digest = ?", key)
        return next((Written(text, bool(has_stopped)) for text, has_stopped in found.fetchall()), None)

    def put(self, key: Key, answer: Written) -> None:
        self._database.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", (*key, answer.text, answer.has_stopped))

    @property
    def is_empty(self) -> bool:
        return not self._database.execute("SELECT 1 FROM answers LIMIT 1").fetchall()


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
