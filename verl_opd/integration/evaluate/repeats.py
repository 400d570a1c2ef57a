"""Which validation rows pose the same task."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from verl_opd.config.lookups import SINGLE_TURN
from verl_opd.data.prompt_keys import prompt_key
from verl_opd.data.records import TOOLS_COLUMN

Row = dict[str, Any]
_LABELS = ("uid", "id", "index")


def source_of(row: Row) -> str:
    return str(row.get("data_source", "unknown"))


def first_copies(rows: Sequence[Row], default_loop: str, prompt_column: str) -> dict[str, str]:
    """For each row that repeats an earlier one of its data source, the first of them. Both go by their `uid`."""
    tasks: dict[str, dict[bytes, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        # Another loop may take its task from any column, such as an environment's seed.
        rest = _without(row, *_LABELS, prompt_column, "raw_prompt")
        if _is_single_turn(row, default_loop):
            rest = {TOOLS_COLUMN: row.get(TOOLS_COLUMN)}
        if isinstance(rest.get("extra_info"), dict):
            rest["extra_info"] = _without(rest["extra_info"], *_LABELS)
        tasks[source_of(row)][prompt_key(row.get("raw_prompt", ()), rest)].append(row)
    found: dict[str, str] = {}
    for of_source in tasks.values():
        for first, *copies in of_source.values():
            # If all rows are alike, it is the environment that draws each episode's task.
            if len(of_source) > 1 or _is_single_turn(first, default_loop):
                found |= {copy["uid"]: first["uid"] for copy in copies}
    return found


def _is_single_turn(row: Row, default_loop: str) -> bool:
    return (row.get("agent_name") or default_loop) == SINGLE_TURN


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}
