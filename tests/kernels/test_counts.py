"""The work that training asks of a GPU. It is counted on tensors with no data, so any wait for the device raises."""

import pytest

from benchmarks.head_counts import PASSES, Step, count, without_data

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_the_students_passes():
    launches, bytes_a_logit, mib = count("student, top 64", 16_384)
    assert launches <= 500 and 22 < bytes_a_logit <= 32 and 700 < mib < 1024


def test_the_teachers_top_k():
    launches, _, mib = count("teacher's top 64", 16_384)
    assert launches <= 300 and mib < 1024


@pytest.mark.parametrize("name", ["student, top 64", "teacher's top 64"])
def test_memory_at_65536_positions(name):
    assert count(name, 65_536)[2] < 1024


def test_few_positions_take_little_memory():
    assert count("student, top 64", 512)[2] < 100


@pytest.mark.parametrize("on_hopper", [False, True])
@pytest.mark.parametrize("name", PASSES)
def test_no_pass_waits_for_the_device(name, on_hopper):
    launched = []
    with without_data(lambda kernel, *_, **__: launched.append(kernel), on_hopper):
        PASSES[name](Step(2000, 151_936, 2048))
    assert launched


def test_no_kernel_gets_a_size_beyond_32_bits():
    sizes = []

    def launch(kernel, logits, *arguments, **options):
        sizes.extend([len(logits) * logits.stride(0), *(each for each in arguments if isinstance(each, int))])

    with without_data(launch):
        Step(131_072, 262_144, 2048).student()
    assert 2**20 < max(sizes) < 2**31
