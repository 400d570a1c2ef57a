"""Tries a function on made-up batches, so that what would spoil a run is found before it starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from verl_opd import objectives
from verl_opd.objectives.batch_scope import call_on_batch
from verl_opd.objectives.branches import START, Operations, progress_of_each_branch, step_at
from verl_opd.objectives.fields import BATCH_SCOPE, DISTRIBUTIONS, FIELDS, SCHEDULE
from verl_opd.objectives.logged import LoggedMeans
from verl_opd.objectives.made_up import MadeUpBatch, RunFacts, made_up_batch
from verl_opd.objectives.row_dependence import Dependence, find_dependence
from verl_opd.objectives.slots import TOKEN_WEIGHT, NamedFunction
from verl_opd.objectives.watched import WatchedFunction

# A whole vocabulary is slow, so it gets only a few positions, and rows are compared on fewer symbols.
_FEW_SYMBOLS, _FEW_POSITIONS = 65, (2, 2)
_SWEPT_ROWS, _SWEPT_TOKENS = slice(2), 8


@dataclass(frozen=True)
class Finding:
    text: str
    is_fatal: bool


class _Fatal(Exception):
    pass


def try_function(
    function: NamedFunction,
    symbols: int,
    vocab_size: int,
    run: RunFacts | None = None,
    loaded: Callable[..., Any] | None = None,
) -> list[Finding]:
    """`symbols` is the width of the distributions that it will be given. No finding follows a fatal one."""
    trial = _Trial(function, loaded or function.load(), vocab_size, run or RunFacts())
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            trial.run(symbols)
        except _Fatal as fault:
            return [Finding(str(fault), is_fatal=True)]
    return [Finding(trial.doubt, is_fatal=False)] if trial.doubt else []


class _Trial:
    def __init__(self, function: NamedFunction, loaded: Callable[..., Any], vocab_size: int, run: RunFacts) -> None:
        self._function, self._loaded, self._vocab_size, self._run = function, loaded, vocab_size, run
        distributions = {} if function.slot.takes_fields else {name: FIELDS[name] for name in DISTRIBUTIONS}
        self._fields = {**distributions, **function.fields}
        self._has_schedule = function.reads(*SCHEDULE)
        self._gave_gradient = False
        self._state = run.state
        self.doubt: str | None = None

    def run(self, symbols: int) -> None:
        function = self._function
        if function.name in objectives.__all__:  # only its options can be wrong
            self._outcome(self._batch(min(symbols, _FEW_SYMBOLS), _FEW_POSITIONS), judges_values=True)
            return
        batch = self._batch_to_compare(symbols)
        if function.scope == BATCH_SCOPE:
            self._follow_a_run(batch)
            return
        self._compare_rows(batch)  # first, since it may be what makes a small batch fail
        for progress in self._moments(batch.part(_SWEPT_ROWS, _SWEPT_TOKENS))[1:]:
            self._compare_rows(self._at(batch, progress))
        if function.slot.has_gradient and not self._gave_gradient:
            trained = " or ".join(name for name, field in FIELDS.items() if field.has_gradient)
            raise _Fatal(
                f"{function} has no gradient, so it would teach nothing. "
                f"Compute it from {trained if function.slot.takes_fields else 'student'}, without detach() or no_grad."
            )

    def _batch(self, symbols: int, *lengths: tuple[int, ...]) -> MadeUpBatch:
        return made_up_batch(self._fields, symbols, self._vocab_size, self._run, *lengths)

    def _at(self, batch: MadeUpBatch, progress: float) -> MadeUpBatch:
        return replace(batch, progress=progress, step=step_at(progress, self._run.steps))

    def _moments(self, batch: MadeUpBatch) -> list[float]:
        if not self._has_schedule:
            return [START]

        def call(progress: float, step: int) -> None:
            try:
                self._call(replace(batch, progress=progress, step=step))
            except _Fatal:
                if not self._function.reads("state"):  # which may lack what a step that was left out would have set
                    raise

        return progress_of_each_branch(call, self._run.steps)

    def _follow_a_run(self, batch: MadeUpBatch) -> None:
        """Its rows come in a fixed order, so it may depend on them all. Each call gets the state of the one before."""
        if 0 < self._run.steps_done < self._run.steps:
            self._outcome(self._at(batch, self._run.steps_done / self._run.steps), judges_values=True)
        moments, self._state = self._moments(batch), None
        for progress in moments:
            self._outcome(self._at(batch, progress), judges_values=True)
        # Also the second call of a function that names no step.
        watched, _, _ = self._call(self._at(batch, moments[-1]).with_every_answer_wrong())
        if (fault := watched.fault()) and self._function.reads("reward", "group_rewards"):
            self.doubt = self.doubt or f"On a made-up batch in which every reward is 0, {fault}"

    def _batch_to_compare(self, symbols: int) -> MadeUpBatch:
        if symbols <= _FEW_SYMBOLS or not any(field.kind in DISTRIBUTIONS for field in self._fields.values()):
            return self._batch(symbols)
        wide = self._batch(symbols) if self._function.slot.takes_fields else self._batch(symbols, _FEW_POSITIONS)
        self._outcome(wide, judges_values=True)
        if self._has_schedule:  # any of its branches may need them all
            return wide
        narrow = self._batch(_FEW_SYMBOLS)
        try:
            self._call(narrow)
        except _Fatal:  # it needs more symbols
            return wide
        return narrow

    def _compare_rows(self, batch: MadeUpBatch) -> None:
        self._outcome(batch, judges_values=True)
        with Operations() as operations:
            self._call(batch)
        if dependence := find_dependence(self._outcome, batch, may_draw=operations.may_draw):
            raise _Fatal(f"{self._function}{self._when(batch)} {self._what_depends(dependence)}")

    def _call(self, batch: MadeUpBatch) -> tuple[WatchedFunction, Tensor, list[Tensor]]:
        """As training calls it. Also gives the fields that have a gradient."""
        function, fields, mask = self._function, batch.fields(), batch.mask
        watched, fields["log"] = WatchedFunction(str(function), self._loaded), LoggedMeans().logger(mask)
        with torch.set_grad_enabled(function.slot.has_gradient):
            if function.scope == BATCH_SCOPE:
                result, self._state = call_on_batch(watched, function.fields, fields, self._state)
            elif function.slot.takes_fields:
                result = watched.of_fields([fields[name] for name in function.fields], mask)
            else:
                student, teacher = (fields[name][mask] for name in DISTRIBUTIONS)
                values = watched.of_distributions(student, teacher, [fields[name] for name in function.fields])
                result = watched.finite(values.new_zeros(mask.shape).masked_scatter(mask, values), mask)
        self._gave_gradient |= watched.gave_gradient
        self._require_no_failure(watched, batch)
        return watched, result, [fields[name] for name, field in self._fields.items() if field.has_gradient]

    def _outcome(self, batch: MadeUpBatch, judges_values: bool = False) -> Tensor:
        """[B, R, C]: the value, and then the gradient for each field."""
        watched, result, trained = self._call(batch)
        channels = [result.detach()]
        if result.requires_grad:
            # Unequal weights, since equal ones would cancel in whatever is normalized.
            gradients = torch.autograd.grad((result * _unequal(result.shape[1])).sum(), trained)
            channels += [each if each.dim() == 2 else (each * _unequal(each.shape[2])).sum(-1) for each in gradients]
            self._require_no_failure(watched, batch)
        if judges_values and (fault := watched.fault()):
            text = f"On a made-up batch{self._when(batch)}, {fault}"
            if self._function.reads("group_rewards"):
                text += " group_rewards holds NaN for an answer that failed, so reduce it with nanmean."
            if not result.any():
                raise _Fatal(text)
            self.doubt = self.doubt or text  # real values may stay within its domain
        return torch.stack(channels, dim=-1)

    def _require_no_failure(self, watched: WatchedFunction, batch: MadeUpBatch) -> None:
        if watched.failure:
            size = f" of one row of {batch.mask.shape[1]} tokens" if len(batch.mask) == 1 else ""
            raise _Fatal(f"On a made-up batch{size}{self._when(batch)}, {watched.fault()}")

    def _when(self, batch: MadeUpBatch) -> str:
        moments = [f"{name}={getattr(batch, name):g}" for name in SCHEDULE if name in self._fields]
        return f" at {' and '.join(moments)}" if moments else ""

    def _what_depends(self, dependence: Dependence) -> str:
        consequence = "so training would change with the split into micro-batches."
        if not self._function.slot.takes_fields:
            return (
                f"gives a position a result that depends on the other positions, {consequence} Reduce only over the "
                f"symbols, with dim=-1. To weigh an answer's tokens against each other, set {TOKEN_WEIGHT.key} to a "
                "function that reads the field divergence."
            )
        endings = ("log_prob", "entropy", "advantage", "divergence")
        scalars = (name for name, field in self._fields.items() if field.kind.endswith(endings))
        key = self._function.slot.scope_key
        whole = f"set {key}" if key else f"compute it in {TOKEN_WEIGHT.key}, and set {TOKEN_WEIGHT.scope_key}"
        return (
            f"gives a row a result that depends on {dependence.value}, {consequence} For a statistic of the whole "
            f"batch, {whole}={BATCH_SCOPE}. Otherwise reduce each row by itself, over "
            f"the tokens in the field mask: with `x = {next(scalars, 'entropy')}.masked_fill(~mask, torch.nan)`, a "
            "row's quantile is `x.nanquantile(0.8, dim=-1, keepdim=True)`, its mean `x.nanmean(dim=-1, keepdim=True)`, "
            "its maximum `x.nan_to_num(-torch.inf).amax(dim=-1, keepdim=True)`, and its length "
            "`mask.sum(dim=-1, keepdim=True)`."
        )


def _unequal(count: int) -> Tensor:
    return 1 + torch.arange(count) % 5 / 4
