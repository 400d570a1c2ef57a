"""Signs of collapse: each rule compares a run's first steps with its last, and names the overrides to try."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from statistics import fmean

from verl_opd.objectives.horizons import REPEATED, TRUNCATED
from verl_opd.report import remedies
from verl_opd.report.flags import Flag
from verl_opd.report.formatting import short_number
from verl_opd.report.runs import ENTROPY, LENGTH, LOSS, SAMPLER_GAP, STUDENT_MASS, TEACHER_MASS, VALIDATION_SCORE, Run

_LENGTH_GROWTH = 2.0
_TRUNCATED_SHARE = 0.5
_TRUNCATED_GROWTH = 0.25
_REPEATED_SHARE = 0.2
# Both must hold: a base model that learns from a confident teacher loses most of its entropy, and is well.
_ENTROPY_SHARE_LEFT = 0.25
_ENTROPY_NATS = 0.1
_LOSS_SHARE_LEFT = 0.75
_MASS_CHANGE = 0.05
_MASS_SHARE = 0.5  # of the teacher's
_FEWEST_VALIDATIONS = 3
_SOLVED = 0.95  # an accuracy with no room to rise
_GAP_GROWTH = 2.0
_GAP = 0.01


@dataclass(frozen=True)
class _Trend:
    start: float
    end: float

    def __str__(self) -> str:
        return f"from {short_number(self.start)} to {short_number(self.end)}"


def _trend(run: Run, metric: str, left_out: Container[int] = ()) -> _Trend | None:
    """Means over the first and the last tenth of the run, within 3 to 50 steps, so that one odd batch is no alarm."""
    values = [value for step, value in run.series(metric) if math.isfinite(value) and step not in left_out]
    if len(values) < 2:
        return None
    window = min(max(len(values) // 10, 3), 50, len(values) // 2)
    return _Trend(fmean(values[:window]), fmean(values[-window:]))


def _falling_loss(run: Run, after_step: int = 0) -> _Trend | None:
    """The loss jumps where given answers end, which is no learning."""
    loss = _trend(run, LOSS, range(max(after_step, run.switch() or 0) + 1))
    return loss if loss and loss.start > 0 and loss.end <= _LOSS_SHARE_LEFT * loss.start else None


def _length_explosion(run: Run) -> Flag | None:
    evidence = []
    exploded, cut = False, run.steps_under_a_horizon()
    if (length := _trend(run, LENGTH, cut)) and length.end >= _LENGTH_GROWTH * length.start > 0:
        evidence.append(f"Mean length went {length} tokens.")
        exploded = True
    if (share := _trend(run, TRUNCATED, cut)) and share.end >= _TRUNCATED_SHARE:
        evidence.append(f"{share.end:.0%} of answers hit the length limit, against {share.start:.0%} at the start.")
        exploded |= share.end - share.start >= _TRUNCATED_GROWTH
    if not evidence:
        return None
    evidence.append(
        "Read the samples. If they repeat or run on past the answer, the student is not learning to stop. "
        "If they are still reasoning, they need a higher limit."
    )
    overrides = [*remedies.merged_stop_tokens(run), *remedies.more_forward_kl(run), *remedies.longer_answers(run)]
    return Flag("Length explosion" if exploded else "Answers are cut off", " ".join(evidence), overrides)


def _answers_loop(run: Run) -> Flag | None:
    share = _trend(run, REPEATED)
    if share is None or share.end < _REPEATED_SHARE:
        return None
    return Flag(
        "Answers loop",
        f"{share.end:.0%} of answers end by repeating themselves, against {share.start:.0%} at the start. Forward KL "
        "teaches stopping, and distillation.horizon cuts loops short.",
        [*remedies.more_forward_kl(run), *remedies.lower_rate(run)],
    )


def _entropy_collapse(run: Run) -> Flag | None:
    entropy = _trend(run, ENTROPY)
    if entropy is None or entropy.end >= min(_ENTROPY_NATS, _ENTROPY_SHARE_LEFT * entropy.start):
        return None
    return Flag(
        "Entropy collapse",
        f"Entropy fell {entropy} nats, so the student samples almost the same answer every time. That is a fault if "
        "the task has more than one good answer.",
        [*remedies.lower_rate(run), *remedies.more_forward_kl(run)],
    )


def _mass_leaks(run: Run) -> Flag | None:
    """A student that began surer than its teacher is right to lose mass, down to the teacher's."""
    loss, student, teacher = _falling_loss(run), _trend(run, STUDENT_MASS), _trend(run, TEACHER_MASS)
    if not (loss and student and teacher):
        return None
    has_fallen = student.end <= min(student.start, teacher.end) - _MASS_CHANGE
    is_stuck = student.end <= min(student.start + _MASS_CHANGE, _MASS_SHARE * teacher.end)
    if not (has_fallen or is_stuck):
        return None
    return Flag(
        "Mass leaks out of the top k",
        f"The loss fell {loss}, but the student's probability within the teacher's top k went {student}, where the "
        f"teacher's own is {short_number(teacher.end)}. The loss overlooks the rest.",
        remedies.counted_tail(run),
    )


def _validation_stalls(run: Run) -> Flag | None:
    curves = list(_validation_curves(run))
    if not curves or any(max(scores[-1], fmean(scores[len(scores) // 2 :])) > scores[0] for _, _, scores in curves):
        return None
    source, first_step, scores = curves[0]
    if not (loss := _falling_loss(run, first_step)):
        return None
    evidence = f"The loss fell {loss}, while the score on {source} went {_Trend(scores[0], scores[-1])}."
    if (teacher := run.teachers_score(source)) is not None and teacher > scores[0]:
        cause = f"The teacher scores {short_number(teacher)}, so the student may never sample what makes it right."
        return Flag("Validation does not rise", f"{evidence} {cause}", remedies.more_forward_kl(run))
    cause = (
        "The teacher may be unable to do the task within the length limit. Score it with `verl-opd eval`."
        if teacher is None
        else f"The teacher scores only {short_number(teacher)}. Choose another, unless its answers are cut off."
    )
    return Flag("Validation does not rise", f"{evidence} {cause}", remedies.longer_answers(run))


def _validation_curves(run: Run) -> Iterator[tuple[str, int, list[float]]]:
    """The source, first step and scores of each curve that had room and time to rise."""
    for found in filter(None, map(VALIDATION_SCORE.fullmatch, run.outline.metric_names())):
        scores = {step: score for step, score in run.series(found[0]) if math.isfinite(score)}
        if len(scores) >= _FEWEST_VALIDATIONS and not _SOLVED <= scores[min(scores)] <= 1:
            yield found["source"], min(scores), list(scores.values())


def _sampler_disagrees(run: Run) -> Flag | None:
    """A gap that is there from the start is that of the sampling settings, such as `top_p`."""
    gap = _trend(run, SAMPLER_GAP)
    if gap is None or gap.end < max(_GAP, _GAP_GROWTH * gap.start):
        return None
    return Flag(
        "Sampler and trainer disagree",
        f"The mean gap between their probabilities of a sampled token grew {gap}, so the student learns from answers "
        "that it would not quite have written.",
        [*remedies.importance_weights(run), *remedies.lower_rate(run)],
    )


RULES = (_length_explosion, _answers_loop, _entropy_collapse, _mass_leaks, _validation_stalls, _sampler_disagrees)
