"""`auto` takes the Triton kernels only where they work, and `triton` never settles for torch."""

import pytest
import torch

from tests.support.heads import DEVICES, assert_within, layer, naive_scores
from verl_opd.core import head_log_probs
from verl_opd.core.heads import kernel_choice, triton_kernels, triton_passes
from verl_opd.selftest.machine import examine

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(autouse=True, params=DEVICES)
def device(request, monkeypatch):
    """A process that has checked nothing yet, and in which the interpreter passes for a GPU."""
    monkeypatch.setattr(kernel_choice, "_is_gpu", lambda device: True)
    for cached in (kernel_choice._failure, kernel_choice._works_or_warns):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    with torch.device(request.param):
        yield request.param


def after_each_launch(monkeypatch, action):
    launch = triton_passes._launch

    def watched(kernel, *arguments, **options):
        launch(kernel, *arguments, **options)
        action(kernel, arguments)

    monkeypatch.setattr(triton_passes, "_launch", watched)


def assert_right(kernel, dtype=torch.float32):
    (hidden, weight), ids = layer(2, dtype=dtype), torch.tensor([[1], [2]])
    assert_within(head_log_probs(hidden, weight, ids, kernel=kernel), naive_scores(hidden, weight, ids).log_probs, 1e-5)


def test_auto_checks_once_even_from_a_pass_without_gradients_and_draws_no_random_numbers(monkeypatch):
    launched, inputs = [], (*layer(2), torch.tensor([[1], [2]]))
    after_each_launch(monkeypatch, lambda kernel, _: launched.append(kernel))
    state = torch.get_rng_state()
    with torch.inference_mode():
        head_log_probs(*inputs)
    assert len(set(launched)) == 4 and torch.equal(state, torch.get_rng_state())
    launched.clear()
    assert_right("auto")
    assert_right("torch")
    assert_right("auto", torch.float64)
    assert launched == [triton_kernels.summarize]


def no_compiler(kernel, arguments):
    raise RuntimeError("Failed to find C compiler")


def spoiling(name, place):
    return lambda kernel, arguments: kernel is getattr(triton_kernels, name) and arguments[place].zero_()


FAULTS = {
    "Failed to find C compiler": no_compiler,
    "the normalizer": spoiling("summarize", 6),
    "the top k": spoiling("rank", 3),
    "the divergence": spoiling("compare", 4),
    "gradient": spoiling("differentiate", 2),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_failed_check_auto_warns_once_and_triton_stops(fault, monkeypatch, caplog):
    after_each_launch(monkeypatch, FAULTS[fault])
    assert_right("auto")
    assert_right("auto", torch.bfloat16)
    (warning,) = caplog.messages
    assert "plain torch" in warning and fault in warning
    with pytest.raises(RuntimeError, match=f"{fault}.* Choose auto or torch"):
        assert_right("triton")


def test_triton_refuses_float64():
    with pytest.raises(RuntimeError, match=r"fp32, not in torch\.float64"):
        assert_right("triton", torch.float64)


def test_the_selftest_measures_the_kernels_and_says_where_they_fail(device, monkeypatch):
    after_each_launch(monkeypatch, FAULTS["gradient"])
    rank = examine(torch.device(device), "bfloat16", "auto")
    assert rank.kernel_errors[0] <= 1e-4 and rank.kernel_errors[1] == 1 and "gradient" in rank.about_kernels
    after_each_launch(monkeypatch, no_compiler)
    assert "C compiler" in examine(torch.device(device), "bfloat16", "auto").about_kernels
    assert examine(torch.device(device), "bfloat16", "torch").kernel_errors is None
