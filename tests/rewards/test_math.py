import importlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from verl_opd.errors import UserError
from verl_opd.rewards.math import compute_score
from verl_opd.rewards.math_pool import GraderPool

ENDLESS = "9^{9^{9^{9}}}"


def graders(process=None):
    children = (process or psutil.Process()).children()
    return {child for child in children if running(child) and "math_grader" in " ".join(child.cmdline())}


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize(
    ("solution", "truth"),
    [
        (r"So \boxed{7}.", "007"),
        (r"\boxed{\frac{1}{2}}", "0.50"),
        (r"\boxed{3}, no, \boxed {4}", "4"),
        (r"$\boxed 4$", 4),
        (r"\\boxed{27}", 27.0),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}"),
        (r"\boxed{(x-1)(x+1)}", "$x^2-1$"),
        (r"\boxed{4.5 \times 10^{33}}", "4.5e33"),
        (r"\boxed{-12}", "\u2212\uff11\uff12"),
        (r"\boxed{12.50\%}", "12.5"),
        (r"\boxed{\text{monday}}", "Monday"),
        (r"\boxed{1234}", "Add them up.\n#### 1,234"),
        (r"\boxed{0.25}", r"Halve twice: $\boxed{\frac14}$."),
        (r"\boxed{1} </think> <answer> $\sqrt{8}$ </answer>", r"2\sqrt{2}"),
        (r"<answer>It is \boxed{42}, not 41.</answer>", "42"),
        ("<answer>The answer is 42.</answer>", "42"),
        ("<answer>**42**.</answer>", "42"),
        ("Use <answer> </answer>. <answer>42.</answer>\nUser: And now?\n<answer>1</answer>", "42"),
    ],
)
def test_a_right_answer_scores_1(solution, truth):
    score = compute_score("any", solution, truth)
    assert score == 1.0 and type(score) is float


@pytest.mark.parametrize(
    ("solution", "truth"),
    [
        (r"<think>Easy.</think> <answer>\boxed{41}</answer>", "42"),  # nothing for the format
        (r"\boxed{42}, no, \boxed{41}", "42"),
        (r"\boxed{41, 42}", "42"),
        ("Let us try 42", "42"),
        (r"\boxed{42", "42"),
        ("<answer>42", "42"),
        (r"\boxed{(2,1)}", "(1,2)"),
        (r"\boxed{silent}", "listen"),
        ("\\boxed{\ud83d \\frac{}}", "1"),
        (r"\boxed{}", ""),
        (r"\boxed{None}", None),
    ],
    ids=ascii,
)
def test_anything_else_scores_0(solution, truth):
    assert compute_score("any", solution, truth) == 0.0


@pytest.mark.parametrize(("truncated", "zero", "score"), [(True, True, 0), (True, False, 1), (False, True, 1)])
def test_truncation_counts_only_where_asked(truncated, zero, score):
    assert compute_score("any", r"\boxed{1}", "1", {"truncated": truncated}, zero_if_truncated=zero, other=1) == score


@pytest.mark.parametrize("timeout", [0, -1, None, "5", float("nan")])
def test_a_time_limit_is_a_positive_number(timeout):
    with pytest.raises(UserError, match="timeout="):
        compute_score("any", "", "1", timeout=timeout)


def test_the_limit_ends_the_work_and_waiting_does_not_count(caplog):
    """The limits are in the grader's CPU time, which a busy machine does not use up."""
    others = graders()
    pool = GraderPool(size=1)
    assert pool.equivalent("2", "1+1", timeout=0.3)  # starting takes longer than that
    (first,) = graders() - others
    assert pool.equivalent("3", "1+2", timeout=0.3)
    assert graders() - others == {first}

    with ThreadPoolExecutor(9) as threads:
        endless = threads.submit(pool.equivalent, "2", ENDLESS, 1.0)
        assert eventually(lambda: first.status() == psutil.STATUS_RUNNING)
        queued = [threads.submit(pool.equivalent, "4", f"1+{number}", 0.3) for number in range(8)]
    assert endless.result() is False
    assert [future.result() for future in queued] == [number == 3 for number in range(8)]
    assert not running(first)
    assert caplog.text.count("ran out of time") == 1

    (second,) = graders() - others
    second.kill()
    assert eventually(lambda: not running(second))
    assert pool.equivalent("2", "1+1", timeout=0.3)


def test_a_busy_grader_dies_with_its_parent():
    script = (
        "from verl_opd.rewards.math import compute_score as score\n"
        "print(score('', '<answer>1+1</answer>', 2), flush=True)\n"
        f"score('', '<answer>{ENDLESS}</answer>', 2, timeout=60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"1.0\n"
            (grader,) = graders(psutil.Process(parent.pid))
            idle = grader.cpu_times().user
            assert eventually(lambda: grader.cpu_times().user > idle + 0.2)
        finally:
            parent.kill()
    assert eventually(lambda: not running(grader))


def test_a_grader_that_cannot_start_is_an_error_and_not_a_score(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="did not start"):
        GraderPool().equivalent("2", "1+1", timeout=1)


def test_without_the_extra_the_import_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    monkeypatch.delitem(sys.modules, "verl_opd.rewards.math")
    with pytest.raises(UserError, match="pip install math-verify"):
        importlib.import_module("verl_opd.rewards.math")
