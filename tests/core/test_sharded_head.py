"""A head split by vocabulary over two ranks, against float64 autograd on the whole logits."""

import random

import torch
import torch.distributed as dist

from tests.support.heads import assert_likeliest, assert_within, layer, naive_scores
from tests.support.ranks import on_two_ranks
from verl_opd.core.divergences import jsd
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.heads.protocol import FullTeacher
from verl_opd.core.heads.shards import ShardedHead
from verl_opd.core.log_probs import NO_ID

NAMES, SEEDS = ("log_probs", "rest", "log_norm", "entropy"), 80


def check(seed):
    """The vocabulary may end in either shard, so that the second one holds only padding, or fewer ids than k."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    positions, size = draw.choice([0, 1, 5, 5]), draw.choice([1, 7, 12, 13, 24])
    spread, bound = draw.choice([(3, 1e-5), (10, 1e-4)])
    hidden, weight = layer(positions, 24, spread=spread)
    own = weight.chunk(2)[dist.get_rank()]
    head = ShardedHead(LinearHead(hidden, own) if seed % 2 else LogitsHead(hidden @ own.T), dist.group.WORLD)
    ids, k = torch.randint(NO_ID, size, (positions, draw.choice([0, 1, 4, 60]))), min(size, draw.choice([1, 5, 20]))
    options = {"temperature": 0.7, "vocab_size": size, "entropy": True}

    top = head.top(k, ids, **options)
    assert_likeliest(top.ids[:, :k], hidden, weight, k, size)
    for name in NAMES:
        assert_within(getattr(top, name), getattr(naive_scores(hidden, weight, top.ids, **options), name), bound)

    options["teacher"] = None if seed % 2 else FullTeacher(*layer(positions, size), jsd, (0, size - 1))
    sides = head.score(ids, topk=k, **options), naive_scores(hidden, weight, ids, **options)
    assert_likeliest(sides[0].top_ids, hidden, weight, k, size)
    for name in NAMES if seed % 2 else (*NAMES, "divergence"):
        values = [getattr(side, name) for side in sides]
        assert_within(*values, bound)
        upstream = torch.randn(values[0].shape) / max(1, ids.shape[1]) ** 0.5
        grads = (torch.autograd.grad((side * upstream).sum(), (hidden, weight), retain_graph=True) for side in values)
        for part, whole in zip(*grads, strict=True):
            dist.all_reduce(part := part.contiguous())
            assert_within(part, whole, bound)
    return seed


def compute_on_rank():
    return [check(seed) for seed in range(SEEDS)]


def test_random_calls_match_float64(warm, tmp_path):
    assert on_two_ranks(warm, compute_on_rank, tmp_path) == [list(range(SEEDS))] * 2
