"""Trains tables of logits through the real loss, on the exact expected gradient: a batch holds every answer."""

import torch

from tests.support.batches import DenseBatch, fill_table, micro_batch_loss, training_loss
from tests.support.runs import ACTOR, LOSS

TOYS, VOCAB, TOPK = 4, 6, 3


def random_tables(seed, length=1):
    """Logits [toys, contexts, VOCAB]. Context 0 starts an answer, and context 1 + y follows its first token y."""
    shape = TOYS, 1 + VOCAB * (length - 1), VOCAB
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Training:
    """The rewards' `advantages`, and the logits of the `reference` and of a stale `sampler`, are tables too."""

    def __init__(self, teacher, *overrides, advantages=None, reference=None, sampler=None, teacher_stop=None):
        toys, contexts, _ = teacher.shape
        length = 1 if contexts == 1 else 2
        grid = torch.cartesian_prod(torch.arange(toys), *[torch.arange(VOCAB)] * length)
        toy, self._answers = grid[:, :1], grid[:, 1:]
        context = torch.cat([torch.zeros_like(toy), 1 + self._answers[:, :-1]], dim=1)
        self._places, rows = (toy.expand_as(context), context), len(toy)

        options = f"{LOSS}.topk={TOPK}", f"{ACTOR}.loss_agg_mode=token-sum", *overrides
        facts = None if teacher_stop is None else {"vocab_size": VOCAB, "stop_ids": [teacher_stop]}
        self._loss = loss = training_loss(*options, vocab_size=VOCAB, teacher=facts)

        fields = {"advantages": self._at_answers(torch.zeros_like(teacher) if advantages is None else advantages)}
        for field, logits in (("ref_log_prob", reference), ("rollout_log_probs", sampler)):
            if logits is not None:
                fields[field] = self._at_answers(logits.log_softmax(-1))
        self._sampler = sampler
        mask = torch.ones(rows, length, dtype=torch.bool)
        self._batch = DenseBatch([1] * rows, [length] * rows, mask, self._answers, None, teacher[self._places], fields)
        self._data = self._batch.as_nested(loss.spec, fields)
        fill_table(
            loss, self._data, self._batch if any(map(loss.spec.objective.reads_states_of, loss.spec.teachers)) else None
        )

    def _at_answers(self, table):
        return table[(*self._places, self._answers)]

    def pull(self, student):
        """The natural gradient: the expected descent at each logit, over the chance of its token being written there.

        It is 0 exactly where the gradient is, and does not fade for rare tokens, so a few dozen steps are enough.
        """
        logits = self._batch.student_logits = student[self._places].requires_grad_()
        (gradient,) = torch.autograd.grad(micro_batch_loss(self._loss, self._batch, self._data)[0], logits)
        assert self._loss.fault() is None
        q = student.softmax(-1)
        drawn_from = q if self._sampler is None else self._sampler.softmax(-1)
        chances = self._at_answers(drawn_from).prod(dim=1)[:, None, None].expand_as(gradient)
        expected, visits = (
            torch.zeros_like(q).index_put_(self._places, each, accumulate=True)
            for each in (chances * gradient, chances)
        )
        return -expected / (visits * q)

    def end_from(self, student, rate=1.0, long_steps=0):
        """After `long_steps`, the limit on a step shrinks, since a loss with a kink has a gradient that does not."""
        for limit in [1.0] * long_steps + torch.logspace(0, -2.5, 30).tolist():
            step = rate * self.pull(student)
            if step.abs().max() < 2e-3:
                break
            student = student + step.clamp(-limit, limit)
        return student
