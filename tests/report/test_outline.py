"""The outline of a run, against a history that the test keeps as it writes."""

import math
import random
import tracemalloc

import pytest

from verl_opd.errors import UserError
from verl_opd.report import write_report
from verl_opd.runs.folder import RunFolder, Sample, Step
from verl_opd.runs.outline import Outline

# The fast parser refuses the last two.
TOKENS = [("plain", 0.5), ("数", None), ("\ud83d", 0.5), ("diverged", math.inf)]


def write_broken_run(folder, chance):
    """Returns the losses and the validation prompts of the steps that no resume went back over."""
    losses, prompts, step = {}, {}, 0
    for line in range(60):
        token, disagreement = chance.choice(TOKENS)
        if chance.random() < 0.2:
            with open(folder.steps_path, "a") as file:
                file.write('{"version": 1, "step": 1, "metr')
            step = chance.randint(0, step)
            losses = {number: loss for number, loss in losses.items() if number <= step}
            prompts = {number: prompt for number, prompt in prompts.items() if number < step} | {step: f"line {line}"}
            folder.add_step(Step(step, {}, [Sample("val", prompts[step], [token], [disagreement], None)]))
        else:
            step += 1
            losses[step] = chance.choice([chance.random(), math.inf])
            folder.add_step(Step(step, {"loss": losses[step]}, [Sample("train", "", [token], [disagreement], None)]))
    return losses, prompts


@pytest.mark.parametrize("seed", range(20))
def test_it_holds_the_history_of_the_latest_weights(tmp_path, seed):
    folder = RunFolder(tmp_path)
    losses, prompts = write_broken_run(folder, random.Random(seed))
    outline = Outline(folder, lambda metrics: metrics)
    assert list(outline.series("loss")) == list(losses.items())
    assert outline.step_numbers() == sorted({*losses, *prompts})
    ends = outline.ends_with_samples("val")
    assert [step.step for step in ends] == sorted({min(prompts), max(prompts)})
    for step in ends:
        assert [sample.prompt for sample in step.samples if sample.split == "val"] == [prompts[step.step]]
        assert step.metrics.get("loss") == losses.get(step.step)


@pytest.mark.parametrize("rest", ["", ', "step": 1, "metrics": {}, "samples": [], "position_kl": null'])
def test_a_later_version_is_refused_by_name(tmp_path, rest):
    (tmp_path / "steps.jsonl").write_text(f'{{"version": 2{rest}}}\n')
    with pytest.raises(UserError, match=r"format version 2.*Upgrade verl-opd"):
        write_report([tmp_path])


def test_the_reports_memory_does_not_follow_the_stored_tokens(tmp_path):
    def peak(steps):
        folder = RunFolder(tmp_path / str(steps))
        for step in range(1, steps + 1):
            folder.add_step(Step(step, {"actor/entropy": 1.0}, [Sample("train", "", ["ab"] * 2000, [0.5] * 2000, 0.0)]))
        tracemalloc.start()
        try:
            write_report([folder.path])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Read whole, each further step would take 170 kB.
    assert peak(210) - peak(10) < 200 * 10_000
