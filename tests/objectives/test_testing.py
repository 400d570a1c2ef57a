"""The function with which users test their own."""

import subprocess
import sys

import pytest
import torch

from tests.support import own_objectives
from tests.support.own_reference import FILE
from verl_opd.testing import check_objective


def frozen_at_step_77(entropy, state, step, progress):
    state["last"] = step, progress
    if step == 77:
        state["frozen"] = entropy.max()
    return entropy / state["frozen"] if step > 77 else entropy


def test_good_functions_pass_with_no_warning(recwarn):
    check_objective(own_objectives.by_the_batch, "weight", scope="batch")
    check_objective(own_objectives.by_its_row, "weight", columns={"is_hard": [True, False]}, group_size=8)
    check_objective(own_objectives.second_opinion, "loss", teachers=["a", "b"])
    check_objective(f"{FILE}:chernoff", "divergence", options={"power": 0.3})
    check_objective(lambda student, teacher, step: (student - teacher).abs().sum(-1) / step, "divergence")
    check_objective(frozen_at_step_77, "weight", scope="batch")
    check_objective("exopd", "advantage")
    assert not recwarn


@pytest.mark.parametrize(
    ("function", "slot", "words"),
    [
        (lambda entropy: entropy - entropy.mean(), "weight", "algorithm.token_weight.scope=batch"),
        (lambda log_prob: log_prob - log_prob.mean(), "loss", "compute it in algorithm.token_weight.fn"),
        (lambda log_prob: log_prob.detach(), "loss", "has no gradient"),
        (lambda teacher_log_prob_big: teacher_log_prob_big, "advantage", "has no teacher big"),
        (lambda mask, *, below: mask, "weight", "needs its option below"),
        (lambda q, p, progress: q.sum(-1) if progress < 0.7 else q, "divergence", "at progress=0.7, "),
    ],
)
def test_what_a_launch_would_refuse_fails(function, slot, words):
    with pytest.raises(AssertionError, match=words):
        check_objective(function, slot)


def test_a_doubt_is_a_warning_and_torchs_generator_is_left_alone():
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="returns NaN or infinity"):
        check_objective(lambda log_prob: (log_prob + 2).log() + torch.rand(()), "weight", scope="batch")
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(("slot", "scope", "words"), [("weights", "row", "Choose from"), ("loss", "batch", "no scope")])
def test_a_wrong_call_is_no_verdict_on_the_function(slot, scope, words):
    with pytest.raises(ValueError, match=words):
        check_objective(lambda log_prob: log_prob, slot, scope=scope)


def test_it_imports_no_framework():
    script = "import sys, verl_opd.testing; assert not {'verl', 'ray', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
