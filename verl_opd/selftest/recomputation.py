"""A run's steps again, on the same answers, in plain transformers and with torch's AdamW."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verl_opd.selftest import reference
from verl_opd.selftest.evidence import Answer
from verl_opd.selftest.materials import Materials
from verl_opd.selftest.tiny_models import load_adapted, load_model

TOPK = 64
# With an epsilon as large as the gradients, an update follows their size and not only their sign. So the saved weights
# show each tensor's gradient, on any engine. The rate moves them by far more than bf16 rounds.
LEARNING_RATE, ADAM_EPSILON = 0.03, 0.004
CLIP = 0.4  # less than the gradient's norm, so that clipping is tried too

Weights = dict[str, Tensor]


class Recomputation:
    def __init__(self, materials: Materials, objective: dict[str, Any]) -> None:
        self._objective, self._has_adapter = objective, materials.adapter is not None
        self.teacher = load_model(materials.teacher)
        base, adapter = materials.student, materials.adapter
        self._student = load_adapted(base, adapter) if adapter else load_model(base)
        self._trained = [weight for weight in self._student.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, LEARNING_RATE, eps=ADAM_EPSILON, weight_decay=0)

    def step(self, answers: Sequence[Answer]) -> tuple[float, float]:
        """Gives the loss and the gradient's norm."""
        is_teachers = self._objective["support"] == "teacher_topk"
        episodes = [
            reference.Episode(answer.prompt, answer.response, top_ids=answer.top_ids if is_teachers else None)
            for answer in answers
        ]
        found = reference.distillation_step(self._student, self.teacher, episodes, **self._objective)
        torch.nn.utils.clip_grad_norm_(self._trained, CLIP)
        self._optimizer.step()
        return found

    def student(self) -> Any:
        """A copy of it as it is now, with any adapter merged."""
        student = copy.deepcopy(self._student)
        return student.merge_and_unload() if self._has_adapter else student


@torch.no_grad()
def missed_mass(teacher: Any, answer: Answer) -> float:
    """How much less its top ids hold than the teacher's likeliest do, at worst."""
    probs = reference.symbol_probs(reference.response_logits(teacher, answer.prompt, answer.response))
    named = torch.zeros_like(probs).scatter(1, torch.tensor(answer.top_ids).clamp(min=0), 1)
    return float((probs.topk(TOPK).values.sum(1) - (named * probs).sum(1)).abs().max())


@torch.no_grad()
def log_probs(model: Any, answer: Answer) -> Tensor:
    """Of its tokens, with no other answer beside it."""
    logits = reference.response_logits(model, answer.prompt, answer.response)
    return reference.at(reference.symbol_probs(logits), answer.response).log()
