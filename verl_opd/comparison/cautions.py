"""Plain sentences about what the table does and does not show."""

from collections.abc import Iterator
from itertools import combinations

from verl_opd.comparison.intervals import differ_beyond_noise
from verl_opd.comparison.results import Arm, Comparison, lower_is_better
from verl_opd.config.changes import keys_under
from verl_opd.config.comparable_scores import differences
from verl_opd.config.lookups import TEACHER_KL_METRIC
from verl_opd.report.formatting import short_number
from verl_opd.report.runs import LOSS

_OF_THE_PROMPTS = keys_under(
    "data.(val_files|val_max_samples|shuffle|seed|prompt_key|custom_cls|max_prompt_length|filter_overlong_prompts)"
)


def verdicts(comparison: Comparison) -> Iterator[str]:
    """The first arm against each of the others."""
    first, *others = comparison.arms
    for other in others:
        side = "lower" if lower_is_better(comparison.metric) else "higher"
        lead = f"{first.label} is {side} than {other.label} by {short_number(abs(first.mean - other.mean))}"
        if first.mean == other.mean:
            yield f"{first.label} and {other.label} have the same mean."
        elif min(len(first.seeds), len(other.seeds)) < 2:
            yield f"{lead}. That may be noise: one seed says nothing of the spread."
        elif differ_beyond_noise(first.scores, other.scores, len(comparison.arms)):
            yield f"{lead}, which is more than their seeds vary (Welch's test at 5%)."
        else:
            yield f"{lead}. That may be noise: add seeds to tell."


def cautions(comparison: Comparison) -> Iterator[str]:
    yield from _validations_differ(comparison)
    if comparison.metric == LOSS and len(comparison.arms) > 1:
        yield f"Each objective has its own {LOSS}, so it cannot rank them. Use --metric {TEACHER_KL_METRIC}."
    if len(steps := sorted({arm.step for arm in comparison.arms})) > 1:
        yield f"The arms' last values are of different steps, from {steps[0]:,} to {steps[-1]:,}. See the curves."
    for arm in comparison.arms:
        yield from _about_seeds(arm)


def _validations_differ(comparison: Comparison) -> Iterator[str]:
    if not comparison.metric.startswith("val-"):
        return
    kinds = {str(run.conditions): run for run in reversed(comparison.runs)}
    examples: dict[str, str] = {}  # by key, two runs that differ in it
    for first, second in combinations(kinds.values(), 2):
        for key in differences(first.conditions, second.conditions, comparison.metric):
            examples.setdefault(key, f"{second.name} and {first.name}")
    of_prompts = [key for key in examples if _OF_THE_PROMPTS.fullmatch(key)]
    others = [key for key in examples if key not in of_prompts]
    for how, keys in (("on different prompts", of_prompts), ("in different ways", others)):
        if keys:
            yield (
                f"The runs were validated {how}, so their scores may not be comparable. They differ in "
                f"{', '.join(keys)}; see {examples[keys[0]]}."
            )


def _about_seeds(arm: Arm) -> Iterator[str]:
    for repeats in (each for each in arm.seeds if len(each) > 1):
        names = " and ".join(run.name for run in repeats)
        yield f"{names} have the same seeds, so their mean counts as one seed. Give each run its own trainer.seed."
    if len({repeats[0].settings.seeds[0] for repeats in arm.seeds}) < len(arm.seeds):
        yield f"Runs of {arm.label} began with one seed and resumed with others. Its interval may be too narrow."
    if later := [run.name for run in arm.runs if max(run.curves[arm.metric]) > arm.step]:
        yield (
            f"{arm.label} is taken at step {arm.step:,}, the last that all its runs have. "
            f"Later values of {', '.join(later)} are left out."
        )
    if len(arm.seeds) > 1 and len(set(arm.scores)) == 1:
        yield f"Every seed of {arm.label} has the same value, so its interval shows nothing of the spread."
