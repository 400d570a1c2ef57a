"""Refuses a field `row_NAME` whose column does not give every training row a number."""

import shlex
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.guards.conversation_rules import rows_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings, Refusal
from verl_opd.errors import nearest
from verl_opd.objectives.columns import as_number

_DATA = "data.train_files"
_VALUES_TRIED = 5
# verl writes its own values over these on their way to the update.
_OVERWRITTEN = (
    *("index", "uid", "global_steps", "entropy", "log_probs", "old_log_probs", "ref_log_prob", "values"),
    *("advantages", "returns", "token_level_rewards", "loss_mask", "input_ids", "position_ids"),
)


def columns_are_numbers(config: DictConfig, facts: Facts) -> Findings:
    """Also keeps some values of each, on which the functions are then tried."""
    readers = {
        field.column: f"The field {name} of {function}"
        for function in facts.objective.functions
        for name, field in function.fields.items()
        if field.column
    }
    for column, reader in readers.items() if _DATA in facts.datasets else ():
        if column in _OVERWRITTEN:
            yield Refusal(f"{reader} cannot read the column {column}, since verl has a field of that name. Rename it.")
            continue
        values, names = _values_of(column, config, facts)
        if column not in names:
            guess = nearest(column, names)
            remedy = f"Did you mean row_{guess}? Otherwise add" if guess else "Add"
            yield Refusal(
                f"{reader} needs a column {column}, which {_DATA} lacks (it has: {', '.join(names)}). "
                f"{remedy} it with `verl-opd prepare --keep {shlex.quote(column)}`."
            )
            continue
        numbers = list(map(as_number, values))
        if bad := [row for row, number in enumerate(numbers) if number is None]:
            yield Refusal(
                f"{reader} needs a finite number or a boolean in the column {column}, but {len(bad):,} row(s) of "
                f"{_DATA} have none: row {bad[0] + 1:,} has {values[bad[0]]!r:.60}. "
                "Give every row one."
            )
        elif distinct := sorted({number for number in numbers if number is not None}):
            places = (place * (len(distinct) - 1) // (_VALUES_TRIED - 1) for place in range(_VALUES_TRIED))
            facts.column_values[column] = [distinct[place] for place in places]


def _values_of(column: str, config: DictConfig, facts: Facts) -> tuple[list[Any], list[str]]:
    """With the names of all columns. Of a custom data set, only the first rows."""
    if (table := facts.tables.get(_DATA)) is not None:
        return list(table[column][:]) if column in table.column_names else [], table.column_names
    rows = [row for _, row in rows_of(config, facts, _DATA, {column})]
    return [row.get(column) for row in rows], list(dict.fromkeys(name for row in rows for name in row))
