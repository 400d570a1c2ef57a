"""Full-vocabulary divergences by tiles, with gradients derived by hand.

q is the student, p the teacher, w the reverse weight and z the student's tempered logits. Logs are in base 2 until
the end.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from verl_opd.core.heads.projection import Projection, Request, TeacherLogits
from verl_opd.core.heads.tile_reductions import RunningSoftmax
from verl_opd.core.heads.tiles import LOG2_E


class TiledDivergence(ABC):
    """Forward, for a block of positions: `add` each tile, then `finish`. Backward: `gradient` of any tile."""

    holds_strips = False  # whether the forward pass keeps both models' whole rows

    def __init__(self, student: Projection, teacher: TeacherLogits, w: float) -> None:
        self._student, self._teacher, self._w, self._scale = student, teacher, w, student.scale
        self._scratch = [student.buffer() for _ in range(2)]
        self._p = RunningSoftmax(self._scale, self._scratch[0])

    @abstractmethod
    def add(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor | None]:
        """Makes and takes in both models' tiles. Returns the student's, and any tile whose mean under q it needs."""

    @abstractmethod
    def finish(self, q: RunningSoftmax) -> tuple[Tensor, Tensor]:
        """The divergence [rows], and the notes [rows, 3] that `gradient` needs."""

    @abstractmethod
    def gradient(self, logits: Tensor, rows: slice, columns: slice, notes: Tensor, upstream: Tensor) -> Tensor:
        """`upstream` [rows, 1] times the divergence's gradient at z. It leaves `logits` as they are."""

    def _finish_teacher(self) -> RunningSoftmax:
        p, self._p = self._p, RunningSoftmax(self._scale, self._scratch[0])
        return p

    def _log2_probs(self, logits: Tensor, log2_mass: Tensor, out: Tensor) -> Tensor:
        return torch.add(-log2_mass, logits, alpha=self._scale, out=out)


class _MixedKL(TiledDivergence):
    """w KL(q‖p) + (1−w) KL(p‖q). Each KL is a mean gap between logits plus a gap between normalizers: one pass."""

    def add(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor | None]:
        teacher, logits = self._teacher.logits(rows, columns), self._student.logits(rows, columns)
        gap = torch.sub(logits, teacher, out=self._scratch[1].shaped(*logits.shape))
        self._p.add(teacher, gap if self._w < 1 else None, overwrite=True)
        return logits, gap if self._w > 0 else None

    def finish(self, q: RunningSoftmax) -> tuple[Tensor, Tensor]:
        p = self._finish_teacher()
        q_mass, p_mass = q.log2_mass(), p.log2_mass()
        value = mean_gap = torch.zeros_like(q_mass)
        if self._w > 0:
            mean_gap = q.mean()
            value = value + self._w * (mean_gap * self._scale - (q_mass - p_mass))
        if self._w < 1:
            value = value + (1 - self._w) * ((q_mass - p_mass) - p.mean() * self._scale)
        return value / LOG2_E, torch.stack([q_mass, p_mass, mean_gap], dim=1)

    def gradient(self, logits: Tensor, rows: slice, columns: slice, notes: Tensor, upstream: Tensor) -> Tensor:
        """w q (gap − E_q gap) + (1−w) (q − p), where gap is z minus the teacher's z."""
        q_mass, p_mass, mean_gap = notes.split(1, dim=1)
        w, slope = self._w, self._w / self._student.temperature
        teacher = self._teacher.logits(rows, columns)
        grad = self._log2_probs(logits, q_mass, self._scratch[0].shaped(*logits.shape)).exp2_()
        if w > 0:
            gap = torch.sub(logits, teacher, out=teacher if w == 1 else self._scratch[1].shaped(*logits.shape))
            grad.mul_(torch.add(1 - w - slope * mean_gap, gap, alpha=slope, out=gap))
        if w < 1:
            grad.sub_(self._log2_probs(teacher, p_mass, teacher).exp2_(), alpha=1 - w)
        return grad.mul_(upstream)


class _JensenShannon(TiledDivergence):
    """w KL(p‖m) + (1−w) KL(q‖m) with m = w p + (1−w) q.

    m needs both normalizers first. Holding the rows until then is cheaper than making both products again.
    """

    holds_strips = True

    def __init__(self, student: Projection, teacher: TeacherLogits, w: float) -> None:
        super().__init__(student, teacher, w)
        self._strips = student.buffer()
        self._tiles: list[Tensor] = []

    def add(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor | None]:
        count = rows.stop - rows.start
        strips = self._strips.shaped(2 * count * self._teacher.vocab_size)
        pair = strips[2 * count * columns.start : 2 * count * columns.stop].view(2, count, -1)
        self._tiles.append(pair)
        self._p.add(self._teacher.logits(rows, columns, pair[1]))
        return self._student.logits(rows, columns, pair[0]), None

    def finish(self, q: RunningSoftmax) -> tuple[Tensor, Tensor]:
        sides = q, self._finish_teacher()
        masses = torch.stack([side.log2_mass() for side in sides])
        to_mixture = torch.zeros_like(masses)
        for pair in self._tiles:
            logs = self._log2_probs(pair, masses[..., None], pair)
            probs = torch.exp2(logs, out=self._scratch[0].shaped(*pair.shape))
            mixture = torch.lerp(probs[0], probs[1], self._w, out=self._scratch[1].shaped(*pair.shape[1:]))
            mixture.clamp_(min=torch.finfo(mixture.dtype).tiny).log2_()
            to_mixture += logs.sub_(mixture).mul_(probs).sum(dim=2)
        self._tiles.clear()
        from_q, from_p = to_mixture / torch.stack([side.log2_total() for side in sides]).exp2_() / LOG2_E
        return torch.lerp(from_q, from_p, self._w), torch.stack([*masses, from_q], dim=1)

    def gradient(self, logits: Tensor, rows: slice, columns: slice, notes: Tensor, upstream: Tensor) -> Tensor:
        """(1−w) q (ln(q/m) − KL(q‖m)), where ln(q/m) = −ln(1−w) − ln(1 + odds) and odds = w p / ((1−w) q)."""
        q_mass, p_mass, from_q = notes.split(1, dim=1)
        w = self._w
        teacher = self._teacher.logits(rows, columns)
        log2_q = self._log2_probs(logits, q_mass, self._scratch[0].shaped(*logits.shape))
        log2_odds = self._log2_probs(teacher, p_mass - math.log2(w / (1 - w)), teacher).sub_(log2_q)
        # The cap prevents an overflow, and binds only where q is too small to matter.
        excess = log2_odds.clamp_(max=120).exp2_().log1p_().add_(from_q + math.log1p(-w))
        return excess.mul_(log2_q.exp2_()).mul_(upstream * (w - 1))


def tiled_divergence(student: Projection, hidden: Tensor, weight: Tensor, request: Request) -> TiledDivergence:
    """The divergence of `request`, from the teacher with these `hidden` states and this `weight`."""
    form = _JensenShannon if request.blend.to_mixture else _MixedKL
    return form(student, TeacherLogits(student, hidden, weight, request), request.blend.weight)
