"""The trial refuses what depends on the batch, reaches every branch, and lets randomness pass."""

import re

import pytest
import torch

from verl_opd import objectives
from verl_opd.objectives.slots import DIVERGENCE, TOKEN_LOSS, TOKEN_WEIGHT, read_function
from verl_opd.objectives.trial import try_function

HEADER = """
import random
import numpy as np
import torch
OWN, NUMPY, PYTHON = torch.Generator(), np.random.default_rng(), random.SystemRandom()
def row_mean(x, mask):
    return (x * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
def best(x, count):
    return torch.zeros(x.numel()).scatter(0, x.flatten().topk(count).indices, 1).view_as(x)
def counted(x, sizes=[]):
    sizes.append(x.numel())
    return x
"""


@pytest.fixture
def save(tmp_path):
    def run(source, slot=TOKEN_WEIGHT):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        file.write_text(f"{HEADER}mine = lambda {source}\n")
        return read_function(slot, f"{file}:mine", {}, {})

    return run


def refusal(function, symbols=9):
    (finding,) = try_function(function, symbols, 150_000)
    assert finding.is_fatal
    return finding.text


ON_OTHER_ROWS = [
    "entropy, mask: entropy >= torch.quantile(entropy[mask], 0.8)",
    "entropy, mask: entropy >= torch.quantile(entropy[mask], 0.02)",
    "entropy, mask: entropy.clamp(max=torch.quantile(entropy[mask], 0.999))",
    "entropy, mask: entropy > entropy[mask].median()",
    "entropy, mask: entropy < entropy[mask].mean() + 3 * entropy[mask].std()",
    "entropy: entropy / entropy.max()",
    "entropy, mask: entropy / mask.sum()",
    "entropy, mask: 1e-4 * entropy / mask.sum()",
    "entropy: entropy / len(entropy)",
    "entropy: entropy.softmax(0)",
    "entropy: entropy.roll(1, 0)",
    "entropy, mask: best(entropy, int(mask.sum()) // 5)",
    "entropy, mask: best(entropy, min(2000, int(mask.sum())))",
    "mask: mask * torch.arange(len(mask))[:, None]",
    "mask: mask * (mask.sum(-1, keepdim=True) > mask.sum(-1).float().mean())",
    "advantage, mask: (advantage - advantage[mask].mean()) / (advantage[mask].std() + 1e-6)",
    "reward_advantage: reward_advantage / (reward_advantage.abs().max() + 1e-6)",
    "log_prob, old_log_prob, mask: log_prob - old_log_prob > (log_prob - old_log_prob)[mask].mean()",
    "tokens, mask: 1 / torch.bincount(tokens[mask])[tokens].clamp(min=1)",
    "mask, on_policy: mask * on_policy.float().mean()",
    "teacher_dist, mask: teacher_dist[..., 0] > teacher_dist[..., 0][mask].mean()",
]
ON_PADDING = [
    "entropy: entropy / entropy.shape[-1]",
    "entropy: entropy - entropy.mean(-1, keepdim=True)",
    "entropy: entropy >= entropy.quantile(0.8, dim=-1, keepdim=True)",
    "log_prob: log_prob - log_prob.amax(-1, keepdim=True)",
    "log_prob: log_prob.softmax(-1)",
    "mask: mask * torch.linspace(1, 0, mask.shape[-1])",
    "entropy: entropy - entropy[:, -1:]",
]
BY_ROW = [
    "entropy, mask: entropy > row_mean(entropy, mask)",
    "reward_advantage, mask: reward_advantage >= row_mean(reward_advantage, mask)",
    "entropy, mask: torch.stack([e >= e[m].quantile(0.8) for e, m in zip(entropy, mask)])",
    "entropy, mask: entropy.argsort(-1, descending=True).argsort(-1) < 0.2 * mask.sum(-1, keepdim=True)",
    "entropy: entropy.cumsum(-1) < entropy.sum(-1, keepdim=True)",
    "entropy, mask: entropy.masked_fill(~mask, -torch.inf).softmax(-1)",
    "entropy: entropy @ torch.ones(entropy.shape[-1], entropy.shape[-1]).tril()",
    "entropy: entropy * 0.99 ** torch.arange(entropy.shape[-1])",
    "entropy, progress: entropy / (1 - progress) * [1, 2, 3, 4][int(4 * progress)]",
]
NOISES = [
    "(torch.rand(mask.shape) < 0.5)",
    "(torch.rand(mask.shape) < 0.01)",
    "(torch.rand(len(mask), 1) < 0.5)",
    "torch.randn(mask.shape).mul(2).exp()",
    "torch.nn.functional.dropout(mask.float(), 0.1)",
    "(torch.rand(mask.shape, generator=OWN) < 0.5)",
    "(torch.rand(mask.shape, generator=torch.Generator().manual_seed(1)) < 0.5)",
    "(torch.rand(mask.shape, generator=torch.Generator().manual_seed(1)) < 0.02)",
    "torch.from_numpy(np.random.rand(*mask.shape) < 0.5)",
    "torch.tensor(NUMPY.random(mask.shape) < 0.9)",
    "torch.as_tensor(np.random.default_rng(3).random(mask.shape))",
    "torch.tensor([[PYTHON.random()] for _ in mask])",
    "(PYTHON.random() < 0.5)",
    "(random.random() < 0.9)",
]


@pytest.mark.parametrize("source", ON_OTHER_ROWS + ON_PADDING)
def test_a_result_that_depends_on_the_batch_is_refused_with_the_cause(save, source):
    assert f"depends on {'the padding' if source in ON_PADDING else 'the other rows'}" in refusal(save(source))


@pytest.mark.parametrize("source", BY_ROW)
def test_a_function_of_each_row_passes(save, source):
    assert try_function(save(source), 9, 96) == []


@pytest.mark.parametrize("noise", NOISES)
def test_a_random_function_passes(save, noise):
    assert try_function(save(f"entropy, mask: entropy * {noise}"), 9, 96) == []


@pytest.mark.parametrize("noise", [NOISES[0], NOISES[6], NOISES[9]])
@pytest.mark.parametrize("factor", ["(entropy >= entropy[mask].quantile(0.8))", "entropy / mask.shape[-1]"])
def test_randomness_hides_no_dependence(save, noise, factor):
    assert "depends on" in refusal(save(f"entropy, mask: {noise} * {factor}"))


def test_a_gradient_that_depends_on_the_batch_is_refused_though_the_value_is_0(save):
    source = "log_prob, advantage, mask: (log_prob - log_prob.detach()) * (advantage - advantage[mask].mean())"
    assert "depends on the other rows" in refusal(save(source, TOKEN_LOSS))


@pytest.mark.parametrize("slot", [TOKEN_WEIGHT, TOKEN_LOSS])
def test_each_form_in_the_remedy_passes_and_is_the_rows_own_statistic(save, slot):
    binding, *forms = re.findall("`(.*?)`", refusal(save("entropy: entropy - entropy.mean()", slot)))
    entropy = torch.tensor([[1.0, 2.0, 6.0, 0.0], [4.0, 0.0, 0.0, 0.0], [0.0] * 4])
    for form, right in zip(forms, ([4.4, 4], [3, 4], [6, 4], [3, 1]), strict=True):
        function = save(f"entropy, mask: (lambda {binding}: entropy * {form})()", slot)
        assert try_function(function, 9, 96) == []
        assert (function.load()(entropy, entropy > 0) / entropy)[:2, 0].tolist() == pytest.approx(right)


@pytest.mark.parametrize(
    "condition",
    [
        "progress == 0",
        "progress >= 0.5",
        "progress > 0.99",
        "progress > 0.9995",
        "0.3001 < progress < 0.3002",
        "progress == 0.125",
        "int(progress * 50) == 7",
    ],
)
@pytest.mark.parametrize(
    ("branch", "words"),
    [("entorpy", "NameError"), ("entropy / entropy.max()", "other rows"), ("entropy / 0", "NaN or infinity")],
)
def test_every_branch_on_progress_is_tried(save, condition, branch, words):
    text = refusal(save(f"entropy, progress: {branch} if {condition} else entropy"))
    assert words in text and eval(condition, {"progress": float(re.search(r"at progress=([\d.]+)", text)[1])})


def test_a_gradient_may_set_in_for_a_while_only(save):
    source = "log_prob, progress: log_prob if 0.2 < progress < 0.3 else log_prob.detach()"
    assert try_function(save(source, TOKEN_LOSS), 9, 96) == []


@pytest.mark.parametrize("symbols", [9, 150_000])
@pytest.mark.parametrize(
    "body",
    ["(q - p).square().mean(-1) / (q - p).square().mean()", "(q - p - (q - p).mean(0)).square().sum(-1)"],
)
def test_a_divergence_that_depends_on_other_positions_is_refused(save, body, symbols):
    assert "depends on the other positions" in refusal(save(f"q, p: {body}", DIVERGENCE), symbols)


def test_a_divergence_may_need_the_whole_vocabulary(save):
    assert try_function(save("q, p: q.topk(1000).values.sum(-1)", DIVERGENCE), 150_000, 150_000) == []
    assert "other positions" in refusal(save("q, p: q[:, 999] - q[:, 999].mean()", DIVERGENCE), 150_000)


def test_the_whole_vocabulary_is_given_for_only_a_few_positions(save):
    function = save("q, p: (counted(q) - p).square().sum(-1)", DIVERGENCE)
    assert try_function(function, 150_000, 150_000) == []
    (sizes,) = function.load().func.__globals__["counted"].__defaults__
    assert 4 * 150_000 in sizes and sum(sizes) < 8 * 150_000


@pytest.mark.parametrize("name", objectives.__all__)
@pytest.mark.parametrize("symbols", [2, 65])
def test_the_built_ins_pass_the_trial_of_a_users_function(name, symbols):
    slot = DIVERGENCE if name in DIVERGENCE.built_ins else TOKEN_LOSS if name == "sdar" else TOKEN_WEIGHT
    assert try_function(read_function(slot, f"verl_opd.objectives:{name}", {}, {}), symbols, 96) == []


def test_torchs_generator_is_left_as_it_was(save):
    before = torch.get_rng_state()
    try_function(save("mask: torch.rand(mask.shape)"), 9, 96)
    assert torch.get_rng_state().equal(before)
