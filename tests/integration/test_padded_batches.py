"""Micro-batches of rows that are padded and not packed."""

import math
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from verl_opd.integration.repairs.padded_batches import group_by_length, split_to
from verl_opd.models.trial import padding_mask_for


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


def test_sdpa_gets_no_mask_for_padded_rows_and_each_sample_is_as_if_alone(tiny, monkeypatch):
    model, masks = AutoModelForCausalLM.from_pretrained(tiny.student, attn_implementation="sdpa"), []

    def attend(*states, attn_mask, real=torch.nn.functional.scaled_dot_product_attention, **options):
        masks.append(attn_mask)
        return real(*states, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    ids, positions = torch.tensor([[5, 6, 7, 8], [9, 10, 0, 0]]), torch.tensor([[0, 1, 2, 3], [0, 1, 0, 0]])
    logits = model(ids, padding_mask_for("sdpa", (ids > 0).int()), positions, use_cache=False).logits
    assert masks == [None] * model.config.num_hidden_layers
    torch.testing.assert_close(logits[1, :2], model(ids[1:, :2]).logits[0])
