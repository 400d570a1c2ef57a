"""Compares what the runs wrote down with the recomputation. Each check gives an error and its tolerance."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from verl_opd.core.heads.kernel_trial import GRADIENT_BOUND, VALUE_BOUND
from verl_opd.errors import UserError
from verl_opd.selftest.evidence import Answer, Evidence, Rank
from verl_opd.selftest.materials import Materials
from verl_opd.selftest.recomputation import Recomputation, Weights, log_probs, missed_mass
from verl_opd.selftest.settings import COMPARED_STEP, Setup
from verl_opd.selftest.tiny_models import load_model

# By check: the tolerance where everything computes in fp32, and where something has 16 bits.
_TOLERANCES = {
    "prompts": (0.0, 0.0),
    "packing": (1e-4, 0.05),
    "teacher": (1e-4, 0.05),
    "loss": (1e-4, 0.02),
    "gradient": (1e-4, 0.02),
    "weights": (1e-3, 0.1),
    "sampler log-probs": (1e-4, 0.05),
    "sampler weights": (1e-3, 0.1),
    "kernel values": (VALUE_BOUND, VALUE_BOUND),
    "kernel gradients": (GRADIENT_BOUND, GRADIENT_BOUND),
    "resume": (1e-3, 0.1),
    "resumed sampler": (1e-3, 0.1),
}


@dataclass(frozen=True)
class Check:
    name: str
    error: float | None  # None: it could not be made
    tolerance: float
    about: str

    @property
    def has_failed(self) -> bool:
        return self.error is not None and not self.error <= self.tolerance  # NaN fails


class Comparison:
    def __init__(self, setup: Setup, materials: Materials, unbroken: Evidence) -> None:
        self._setup, self._materials, self._run = setup, materials, unbroken
        self._ranks = unbroken.ranks()
        self._is_exact = {*setup.servers_dtypes, *(rank.dtype for rank in self._ranks)} == {"float32"}
        self._again = Recomputation(materials, setup.objective)
        self._untrained = self._again.student()
        self._first_step = self._again.step(unbroken.answers(1))
        self._at_checkpoint = copy.deepcopy(self._again)
        self._again.step(unbroken.answers(COMPARED_STEP))
        self._saved = cache(lambda step: _saved_student(unbroken, step) if step else self._untrained)

    def of_the_unbroken_run(self) -> Iterator[Check]:
        steps, first = range(1, self._setup.steps + 1), self._run.answers(1)
        yield self._check(
            "prompts", self._misplaced(self._run, steps), "the share that is lost, repeated or out of order"
        )
        about = "the trainer's log-probs in its batches, against each answer's alone"
        yield self._check("packing", _worst(_gap(a.by_trainer, log_probs(self._untrained, a)) for a in first), about)
        teacher = self._again.teacher
        error = _worst(_gap(a.by_teacher, log_probs(teacher, a)) + missed_mass(teacher, a) for a in first)
        yield self._check("teacher", error, "its log-probs, and its choice of a top k")

        metrics, (loss, norm) = self._run.metrics(1), self._first_step
        yield self._check("loss", abs(metrics["actor/distillation/loss"] / loss - 1), "of the first step")
        yield self._check("gradient", abs(metrics["actor/grad_norm"] / norm - 1), "its norm, over all ranks")
        expected = {1: self._at_checkpoint.student(), COMPARED_STEP: self._again.student()}
        error, name = max(
            _worst_tensor(self._saved(step), model.state_dict(), self._untrained.state_dict())
            for step, model in expected.items()
        )
        yield self._check("weights", error, f"each saved tensor's change in two steps; the worst is {name}")

        error = _worst(_gap(answer.by_sampler, torch.tensor(answer.by_trainer)) for answer in first)
        yield self._check("sampler log-probs", error, "against the trainer's")
        later = [(step, answer) for step in steps[1:] for answer in self._run.answers(step)]
        yield self._check("sampler weights", self._staleness(later), "the share of an update that has not reached it")
        yield from self._of_the_kernels()

    def of_the_resumed_run(self, resumed: Evidence) -> Iterator[Check]:
        answers = resumed.answers(COMPARED_STEP)
        # A sampler need not repeat itself, so the recomputation says what other answers would have changed.
        again = copy.deepcopy(self._at_checkpoint)
        again.step(answers)
        ours, theirs = again.student().state_dict(), self._again.student().state_dict()
        unbroken = self._saved(COMPARED_STEP).state_dict()
        expected = {name: weight + ours[name] - theirs[name] for name, weight in unbroken.items()}
        error, name = _worst_tensor(_saved_student(resumed, COMPARED_STEP), expected, self._saved(1).state_dict(), 2)
        if misplaced := self._misplaced(resumed, [COMPARED_STEP]):
            yield self._check("resume", math.inf, f"{misplaced:.0%} of its prompts are not those that come next")
        else:
            yield self._check("resume", error, f"its step against the unbroken run's; the worst tensor is {name}")
        if self._setup.is_async:
            yield self._check("resumed sampler", None, "an async run first learns the answers in its checkpoint")
        else:
            error = self._staleness([(COMPARED_STEP, answer) for answer in answers])
            yield self._check("resumed sampler", error, "the share of the checkpoint's change that has not reached it")

    def _check(self, name: str, error: float | None, about: str) -> Check:
        return Check(name, error, _TOLERANCES[name][not self._is_exact], about)

    def _misplaced(self, run: Evidence, steps: Sequence[int]) -> float:
        """An async run may take its prompts in another order."""
        size, prompts = self._materials.batch_size, list(map(tuple, self._materials.prompts))
        unused, misplaced = Counter(prompts), 0
        for step in steps:
            due = unused if self._setup.is_async else Counter(prompts[(step - 1) * size : step * size])
            learnt = Counter(tuple(answer.prompt) for answer in run.answers(step))
            misplaced += max(size, learnt.total()) - (learnt & due).total()
            unused -= learnt
        return misplaced / (size * len(steps))

    def _staleness(self, answers: Sequence[tuple[int, Answer]]) -> float:
        """0 if each answer has the log-probs of the weights that were due, and 1 or more if of those before them."""
        gaps, changes = [], []
        for step, answer in answers:
            due = answer.versions if self._setup.is_async else [step - 1]
            if 0 in due:
                continue
            options = torch.stack([log_probs(self._saved(version), answer) for version in due])
            gaps.append(float((options - torch.tensor(answer.by_sampler)).abs().amin(0).mean()))
            changes.append(float((options[0] - log_probs(self._saved(due[0] - 1), answer)).abs().mean()))
        return _worst(gaps) * len(changes) / sum(changes) if sum(changes) else math.inf

    def _of_the_kernels(self) -> Iterator[Check]:
        for index, name in enumerate(("kernel values", "kernel gradients")):
            errors = [(rank.kernel_errors[index], rank) for rank in self._ranks if rank.kernel_errors]
            if not errors:
                yield self._check(name, None, f"the Triton kernels are not in use: {self._ranks[0].about_kernels}")
                continue
            error, rank = max(errors, key=lambda each: each[0])
            yield self._check(name, error, "Triton's head against torch's, on each device" + _where(rank))


def _where(rank: Rank) -> str:
    return f"; on {rank.host}, {rank.about_kernels}" if rank.about_kernels else ""


def _saved_student(run: Evidence, step: int) -> Any:
    if not (folder := run.checkpoint(step).student):
        raise UserError(f"The checkpoint of step {step} holds no student that transformers can load.")
    model = load_model(folder)
    model.rounding = torch.finfo(AutoConfig.from_pretrained(folder).dtype).eps
    return model


def _gap(found: Sequence[float], right: Tensor) -> float:
    return float((torch.tensor(found) - right).abs().mean())


def _worst(errors: Iterable[float]) -> float:
    return float(torch.tensor(list(errors)).max())  # unlike Python's, it keeps a NaN


def _worst_tensor(saved: Any, expected: Weights, before: Weights, roundings: int = 1) -> tuple[float, str]:
    """Each error is a share of that tensor's change, beyond half a step of the stored dtype for each rounding."""
    errors = []
    for name, weight in saved.state_dict().items():
        right = expected[name]
        step = saved.rounding * torch.maximum(weight.abs(), right.abs()).log2().floor().exp2()
        beyond_rounding = ((weight - right).abs() - roundings * step / 2).clamp(min=0).norm()
        error = beyond_rounding / (right - before[name]).norm() if beyond_rounding != 0 else beyond_rounding
        errors.append((float(error.nan_to_num(math.inf)), name))
    return max(errors)
