"""A whole batch with the workers' token records: the metrics and samples that no micro-batch can give."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout, sampler_mismatch
from verl_opd.integration.batch.ragged import RaggedRows
from verl_opd.integration.rollout.scoring import is_unscored
from verl_opd.integration.worker.report import RECORD, SEAT_RECORD, RankReport
from verl_opd.objectives.horizons import LOOP_WINDOW, REPEATED, ends_in_a_loop
from verl_opd.objectives.logged import LoggedSums
from verl_opd.runs.folder import PositionKL, Sample
from verl_opd.selftest.evidence import Answer
from verl_opd.training.reports import OWN_TOKENS
from verl_opd.training.scores import RowId

_INPUT_FIELDS = ["prompts", "responses", "loss_mask", "rm_scores", "rollout_log_probs", "extra_fields"]
_POSITION_BINS = 32
# What is stored of a longer answer. Its end shows whether it stops or loops.
_HEAD_TOKENS, _TAIL_TOKENS = 1536, 512
_CHARACTER_TOKENS = 4  # the most that one character can span


def input_fields(spec: RunSpec) -> list[str]:
    return [*_INPUT_FIELDS, *batch_layout.teacher_fields(spec.seats), batch_layout.GIVEN]


class ScoredBatch:
    """Its tensors are [N], at the live tokens."""

    def __init__(
        self,
        data: TensorDict,
        row_ids: Sequence[RowId],
        reports: Sequence[RankReport],
        spec: RunSpec,
        padding: Sequence[int] = (),
    ) -> None:
        """`padding` lists the rows that verl has made up."""
        self._data, self._row_ids, self._reports, self._spec = data, row_ids, reports, spec
        self._padding = set(padding)
        self._live = live = RaggedRows(data["loss_mask"])
        self._teachers = torch.tensor(batch_layout.teachers_by_seat(data))
        self._has_teacher = (self._teachers != batch_layout.NO_TEACHER).any(dim=0)
        self._is_given = batch_layout.is_given(data)
        self._taught, self._on_policy = self._has_teacher[live.rows], ~self._is_given[live.rows]
        self._is_answer = (live.row_tokens > 0) | ~self._has_teacher
        self._is_answer[list(padding)] = False

    @cached_property
    def _columns(self) -> dict[str, Tensor]:
        records = {row: record for report in self._reports for row, record in report.records.items()}
        parts = [records[row] for row, count in zip(self._row_ids, self._live.counts, strict=True) if count]
        seats = range(len(self._teachers)) if len(self._teachers) > 1 else ()
        names = [*RECORD, *(f"{name} of seat {seat}" for seat in seats for name in SEAT_RECORD)]
        return dict(zip(names, torch.cat([torch.zeros(0, len(names)), *parts]).unbind(dim=1), strict=True))

    def _of_seat(self, name: str, seat: int) -> Tensor:
        return self._columns.get(f"{name} of seat {seat}", self._columns[name])

    def logged(self) -> LoggedSums:
        logged = LoggedSums()
        for report in self._reports:
            logged.add(report.logged)
        return logged

    def _in_response(self, row: int, values: Tensor) -> Tensor:
        """One row of `values`, with 0 at its tokens that are not live."""
        start = sum(self._live.counts[:row])
        slots = slice(start, start + self._live.counts[row])
        return values.new_zeros(self._live.lengths[row]).index_put_((self._live.columns[slots],), values[slots])

    @property
    def tokens(self) -> int:
        return len(self._live.rows)

    @property
    def taught_tokens(self) -> int:
        return int(self._taught.sum())

    def total_teacher_kl(self) -> float:
        return float(self._columns["topk_reverse_kl"][self._taught].sum())

    def answers(self, tags: Sequence[dict[str, Any]]) -> Iterator[Answer]:
        """The rows that were learnt. `tags` are verl's."""
        fields = (self._data[name].unbind() for name in ("prompts", "responses", "rollout_log_probs"))
        top_ids = {row: ids for report in self._reports for row, ids in report.top_ids.items()}
        for row, (prompt, response, sampler) in enumerate(zip(*fields, strict=True)):
            if self._live.counts[row]:
                trainer, disagreement = (self._in_response(row, self._columns[name]) for name in RECORD[:2])
                versions = list(range(tags[row]["min_global_steps"], tags[row]["max_global_steps"] + 1))
                log_probs = sampler.tolist(), trainer.tolist(), (trainer - disagreement).tolist()
                top = top_ids[self._row_ids[row]].tolist()
                yield Answer(prompt.tolist(), response.tolist(), *log_probs, versions, top)

    def sampler_mismatch_metrics(self) -> dict[str, float]:
        """What verl logs after the old-log-prob pass, from the log-probs of the update instead."""
        if "rollout_log_probs" not in self._data or not self._on_policy.any():
            return {}
        compared = self._columns["log_probs"], self._live.flat(self._data["rollout_log_probs"]), self._on_policy.long()
        correction = sampler_mismatch.correction(self._live, *compared, self._spec.rollout_correction)
        return sampler_mismatch.probability_gaps(*compared) | correction.metrics

    def answer_metrics(self) -> dict[str, float]:
        """Of the sampled answers: how many loop, and how far the student has moved from their sampler."""
        if not (rows := (self._is_answer & ~self._is_given).nonzero()[:, 0].tolist()):
            return {}
        answers = self._data["responses"].unbind()
        metrics = {REPEATED: fmean(ends_in_a_loop(answers[row][-LOOP_WINDOW:].tolist()) for row in rows)}
        if self._spec.batching.has_several_updates and "rollout_log_probs" in self._data and self._on_policy.any():
            log_ratio = (self._last_log_probs() - self._live.flat(self._data["rollout_log_probs"]))[self._on_policy]
            metrics["training/drift_kl"] = float((log_ratio.expm1() - log_ratio).mean())
        return metrics

    def _last_log_probs(self) -> Tensor:
        later = {row: values for report in self._reports for row, values in report.last_log_probs.items()}
        firsts = zip(self._row_ids, self._columns["log_probs"].split(self._live.counts), strict=True)
        return torch.cat([later.get(row, first) for row, first in firsts])

    def metrics_by_teacher(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if len(self._spec.teachers) < 2:
            return metrics
        for index, teacher in enumerate(self._spec.teachers):
            tokens, prefix = (self._teachers[teacher.seat] == index)[self._live.rows], f"teacher/{teacher.name}"
            metrics[f"{prefix}/token_share"] = int(tokens.sum()) / max(1, self.tokens)
            if (tokens := tokens & self._on_policy).any():
                for metric, name in (("topk_reverse_kl", "topk_reverse_kl"), ("sampled_reverse_kl", "disagreement")):
                    metrics[f"{prefix}/{metric}"] = float(self._of_seat(name, teacher.seat)[tokens].mean())
        return metrics

    def alignment_metrics(self) -> dict[str, float]:
        teachers, by_prefix = self._spec.teachers, {"alignment": self._spec.byte_teachers}
        if len(teachers) > 1:
            by_prefix |= {f"teacher/{teachers[index].name}": [index] for index in self._spec.byte_teachers}
        return {
            f"{prefix}/{name}": value
            for prefix, indices in by_prefix.items()
            for name, value in self._aligned(indices).items()
        }

    def _aligned(self, teachers: list[int]) -> dict[str, float]:
        routes = (pair for of_seat in self._teachers.tolist() for pair in enumerate(of_seat))
        if not (rows := [row for row, teacher in routes if teacher in teachers and row not in self._padding]):
            return {}
        extras = self._data["extra_fields"]
        tokens = max(1, sum(extras[row].get(OWN_TOKENS, self._live.lengths[row]) for row in rows))
        live = sum(self._live.counts[row] for row in rows)
        reported = (entry for report in self._reports for entry in report.tallies.items())
        tallies = [tally for (_, teacher), tally in reported if teacher in teachers]
        metrics = {
            "one_to_one_share": sum(tally.one_to_one for tally in tallies) / tokens,
            "inside_share": sum(tally.inside for tally in tallies) / tokens,
            "untaught_share": sum(tally.untaught for tally in tallies) / tokens,
            "masked_share": 1 - live / tokens,
        }
        masses = ("named_mass", "uncertain_mass") if live else ()
        return metrics | {name: sum(getattr(tally, name) for tally in tallies) / live for name in masses}

    def position_kl(self) -> PositionKL | None:
        if not self._spec.teachers or (self._is_given.any() and not self._on_policy.any()):
            return None
        width = -(-self._spec.max_response_length // _POSITION_BINS)
        compared = self._taught & self._on_policy
        bins = self._live.columns[compared] // width
        sums = bins.bincount(self._columns["disagreement"][compared].double()).tolist()
        totals = enumerate(zip(sums, bins.bincount().tolist(), strict=True))
        means = {number * width: total / count for number, (total, count) in totals if count}
        return PositionKL(list(means), list(means.values()))

    def samples(self, split: str, count: int, tokenizer: Any) -> list[Sample]:
        """Chosen by prompt and not by order of arrival, so that every validation shows the same questions."""
        is_wanted = self._is_answer & (self._is_given == (split == "given"))
        if not is_wanted.any():
            return []
        prompts, responses = (self._data[name].unbind() for name in ("prompts", "responses"))
        # A colocated reward model scores a validation batch only after we have seen it.
        has_rewards = "rm_scores" in self._data and split != "given"
        rewards = self._data["rm_scores"].unbind() if has_rewards else None
        rows = {tuple(prompts[row].tolist()): row for row in is_wanted.nonzero()[:, 0].tolist()}
        samples = []
        for prompt in sorted(rows, key=hash)[:count]:
            row = rows[prompt]
            ids = responses[row].tolist()
            disagreement: list[float | None] = [None] * len(ids)
            mean = None
            if self._spec.teachers:
                values = self._in_response(row, self._columns["disagreement"])
                is_live = self._in_response(row, self._taught)
                scored = zip(values.tolist(), is_live.tolist(), strict=True)
                disagreement = [round(value, 3) if live else None for value, live in scored]
                finite = values[is_live & values.isfinite()]
                mean = float(finite.double().mean()) if len(finite) else None
            gap_at = _HEAD_TOKENS if len(ids) > _HEAD_TOKENS + _TAIL_TOKENS else None
            if gap_at:
                del disagreement[_HEAD_TOKENS:-_TAIL_TOKENS]
            tokens = _head_and_tail_texts(tokenizer, ids) if gap_at else _token_texts(tokenizer, ids)
            text = tokenizer.decode(prompt, skip_special_tokens=True)
            has_no_score = "extra_fields" in self._data and is_unscored(self._data["extra_fields"][row])
            reward = None if rewards is None or has_no_score else float(rewards[row].sum())
            samples.append(Sample(split, text, tokens, disagreement, reward, len(ids), gap_at, mean))
        return samples


def _head_and_tail_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """Each part is decoded with some of its neighbours, since a cut may fall inside a character or before a space."""

    def starts_a_character(index: int) -> bool:
        ends = range(index + 1, index + _CHARACTER_TOKENS + 1)
        return any(not tokenizer.decode(ids[index:end]).startswith("\ufffd") for end in ends)

    before_tail = len(ids) - _TAIL_TOKENS - 1
    start = next(filter(starts_a_character, range(before_tail, before_tail - 4 * _CHARACTER_TOKENS, -1)), before_tail)
    head = _token_texts(tokenizer, ids[: _HEAD_TOKENS + 1])[:_HEAD_TOKENS]
    return head + _token_texts(tokenizer, ids[start:])[-_TAIL_TOKENS:]


def _token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """A character that spans several tokens goes to the last of them."""
    texts, start = [], 0
    for end in range(1, len(ids) + 1):
        context = max(0, start - 1)  # some tokenizers drop the space that starts a text
        text = tokenizer.decode(ids[context:end])[len(tokenizer.decode(ids[context:start])) :]
        is_partial = text.endswith("\ufffd") and end - start < _CHARACTER_TOKENS and end < len(ids)
        texts.append("" if is_partial else text)
        start = start if is_partial else end
    return texts
