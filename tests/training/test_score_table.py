"""The table of scores, by itself."""

import math
from dataclasses import replace

import pytest
import torch

from verl_opd.core.symbols import SymbolScores
from verl_opd.training.scores import RowScores, ScoreTable


def scores_of(tokens, value=-1.0):
    values = torch.full((tokens,), value)
    return RowScores(SymbolScores(torch.zeros(tokens, 1).int(), values[:, None], values, values, values, values))


def test_an_entry_is_found_by_its_row_and_its_teacher():
    table, entries = ScoreTable(), {("a", 0): scores_of(2), ("a", 1): scores_of(2, -2.0), ("b", 0): scores_of(5)}
    for key, scores in entries.items():
        table.add(*key, scores)
    assert all(table.get(*key, scores.tokens) is scores for key, scores in entries.items())
    table.keep_only({"a"})
    assert [(row, teacher) for row, teacher, _ in table] == [("a", 0), ("a", 1)]


def test_nothing_stands_in_for_a_missing_entry_or_one_of_another_length():
    table = ScoreTable()
    table.add("a", 0, scores_of(2))
    with pytest.raises(LookupError, match="Teacher 1 has not scored the row a"):
        table.get("a", 1, 2)
    with pytest.raises(LookupError, match="has 3 live tokens, and teacher 0 scored 2"):
        table.get("a", 0, 3)


def test_a_broken_teacher_shows_in_its_scores():
    uniform = scores_of(3, -math.log(10))
    once_sure = replace(uniform.symbols, peak=torch.tensor([-math.log(10), -0.5, -math.log(10)]))
    assert uniform.symptom(10).startswith("uniform") and RowScores(once_sure).symptom(10) is None
    assert RowScores(replace(once_sure, tail=torch.tensor([0, math.nan, 0]))).symptom(10) == "NaN"
