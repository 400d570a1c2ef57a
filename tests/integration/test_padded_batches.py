"""Micro-batches of rows that are padded and not packed."""

import math
import random

import pytest

from verl_opd.integration.worker.padded_batches import group_by_length, split_to


def padded_tokens(groups, lengths):
    return [len(group) * max(lengths[row] for row in group) for group in groups]


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_in_one_group_that_fits_once_it_is_padded(seed):
    rng = random.Random(seed)
    lengths, most_rows = [rng.randint(1, 100) for _ in range(rng.randint(1, 40))], rng.choice([1, 3, 99])
    fewest = group_by_length(lengths, 200, most_rows)
    count = rng.randint(len(fewest), len(lengths))
    groups = split_to(fewest, count)
    assert len(groups) == count and sorted(row for group in groups for row in group) == list(range(len(lengths)))
    assert max(padded_tokens(groups, lengths)) <= 200 and max(map(len, groups)) <= most_rows


@pytest.mark.parametrize(("most_tokens", "most_rows"), [(40_000, 64), (math.inf, 2)])
def test_a_ranks_share_of_long_answers_has_little_padding(most_tokens, most_rows):
    rng = random.Random(0)
    lengths = [min(20_000, int(rng.lognormvariate(8.5, 0.8))) for _ in range(64)]
    assert sum(padded_tokens(group_by_length(lengths, most_tokens, most_rows), lengths)) < 1.1 * sum(lengths)
