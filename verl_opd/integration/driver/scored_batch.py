"""A whole batch with the workers' token records: the metrics and samples that no micro-batch can give."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.protocol import DataProto
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.utils.debug.metrics import calculate_debug_metrics

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.rollout.scoring import is_unscored
from verl_opd.integration.worker.token_passes import RECORD
from verl_opd.runs.folder import PositionKL, Sample
from verl_opd.selftest.evidence import Answer

INPUT_FIELDS = ["prompts", "responses", "loss_mask", "rm_scores", "rollout_log_probs", "extra_fields"]
INPUT_FIELDS += [batch_layout.TEACHER, batch_layout.GIVEN]
_POSITION_BINS = 32
# What is stored of a longer answer. Its end shows whether it stops or loops.
_HEAD_TOKENS, _TAIL_TOKENS = 1536, 512
_CHARACTER_TOKENS = 4  # the most that one character can span


class ScoredBatch:
    def __init__(self, data: TensorDict, reports: Sequence[Any], spec: RunSpec, padding: Sequence[int] = ()) -> None:
        """`padding` lists the rows that verl has made up."""
        self._data, self._reports, self._spec, self._padding = data, reports, spec, set(padding)
        self._live = self._padded("loss_mask").bool()
        has_teacher = batch_layout.has_teacher(data)
        self._taught = self._live & has_teacher[:, None]
        self._is_given = batch_layout.is_given(data)
        self._own = self._live & ~self._is_given[:, None]
        self._is_answer = self._live.any(dim=1) | ~has_teacher
        self._is_answer[list(padding)] = False
        self._columns: dict[str, Tensor] = {}
        records = {
            report.dp_rank * len(data) // len(reports) + row: record
            for report in reports
            for row, record in report.records.items()
        }
        if records:
            padded = torch.zeros(*self._live.shape, len(RECORD))  # a masked row may have no record
            for row, record in records.items():
                padded[row, : len(record)] = record
            self._columns = dict(zip(RECORD, padded.unbind(dim=-1), strict=True))

    def _padded(self, field: str) -> Tensor:
        return pad_sequence(self._data[field].unbind(), batch_first=True)

    @property
    def tokens(self) -> int:
        return int(self._live.sum())

    @property
    def taught_tokens(self) -> int:
        return int(self._taught.sum())

    def total_teacher_kl(self) -> float:
        return float(self._columns["topk_reverse_kl"][self._taught].sum())

    def answers(self, tags: Sequence[dict[str, Any]]) -> Iterator[Answer]:
        """The rows that were learnt. `tags` are verl's."""
        fields = (self._data[name].unbind() for name in ("prompts", "responses", "rollout_log_probs"))
        top_ids = [ids for report in sorted(self._reports, key=lambda each: each.dp_rank) for ids in report.top_ids]
        for row, (prompt, response, sampler, top) in enumerate(zip(*fields, top_ids, strict=True)):
            if self._live[row].any():
                trainer, disagreement = (self._columns[name][row, : len(response)] for name in RECORD[:2])
                versions = list(range(tags[row]["min_global_steps"], tags[row]["max_global_steps"] + 1))
                log_probs = sampler.tolist(), trainer.tolist(), (trainer - disagreement).tolist()
                yield Answer(prompt.tolist(), response.tolist(), *log_probs, versions, top.tolist())

    def sampler_mismatch_metrics(self) -> dict[str, float]:
        """What verl logs after the old-log-prob pass, from the log-probs of the update instead."""
        if "rollout_log_probs" not in self._data or not self._own.any():
            return {}
        trainer, sampler, mask = self._columns["log_probs"], self._padded("rollout_log_probs"), self._own.long()
        fields = {"old_log_probs": trainer, "rollout_log_probs": sampler, "response_mask": mask, "responses": mask}
        correction = self._spec.rollout_correction
        return {
            **calculate_debug_metrics(DataProto.from_dict(fields)),
            **compute_rollout_correction_and_rejection_mask(trainer, sampler, mask, **correction)[2],
        }

    def metrics_by_teacher(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if len(self._spec.teachers) < 2:
            return metrics
        teacher_of_row = torch.tensor(batch_layout.row_values(self._data, batch_layout.TEACHER))
        for index, teacher in enumerate(self._spec.teachers):
            its, prefix = self._live & (teacher_of_row == index)[:, None], f"teacher/{teacher.name}"
            metrics[f"{prefix}/token_share"] = int(its.sum()) / max(1, self.tokens)
            if (its := its & self._own).any():
                metrics[f"{prefix}/topk_reverse_kl"] = float(self._columns["topk_reverse_kl"][its].mean())
                metrics[f"{prefix}/sampled_reverse_kl"] = float(self._columns["disagreement"][its].mean())
        return metrics

    def alignment_metrics(self) -> dict[str, float]:
        teachers, by_prefix = self._spec.teachers, {"alignment": self._spec.byte_teachers}
        if len(teachers) > 1:
            by_prefix |= {f"teacher/{teachers[index].name}": [index] for index in self._spec.byte_teachers}
        return {
            f"{prefix}/{name}": value for prefix, its in by_prefix.items() for name, value in self._aligned(its).items()
        }

    def _aligned(self, teachers: list[int]) -> dict[str, float]:
        routes = enumerate(batch_layout.row_values(self._data, batch_layout.TEACHER) if teachers else [])
        if not (rows := [row for row, teacher in routes if teacher in teachers and row not in self._padding]):
            return {}
        answers, live = self._data["responses"].unbind(), int(self._live[rows].sum())
        tokens = sum(len(answers[row]) for row in rows)
        tallies = [tally for report in self._reports for teacher in teachers for tally in report.aligned[teacher]]
        metrics = {
            "one_to_one_share": sum(tally.one_to_one for tally in tallies) / tokens,
            "inside_share": sum(tally.inside for tally in tallies) / tokens,
            "masked_share": 1 - live / tokens,
        }
        masses = ("named_mass", "uncertain_mass") if live else ()
        return metrics | {name: sum(getattr(tally, name) for tally in tallies) / live for name in masses}

    def position_kl(self) -> PositionKL | None:
        if not self._spec.teachers or (self._is_given.any() and not self._own.any()):
            return None
        width = -(-self._spec.max_response_length // _POSITION_BINS)
        compared = self._taught & self._own
        bins = zip(self._columns["disagreement"].split(width, dim=1), compared.split(width, dim=1), strict=True)
        means = {number * width: float(kl[live].mean()) for number, (kl, live) in enumerate(bins) if live.any()}
        return PositionKL(list(means), list(means.values()))

    def samples(self, split: str, count: int, tokenizer: Any) -> list[Sample]:
        """Chosen by prompt and not by order of arrival, so that every validation shows the same questions."""
        is_wanted = self._is_answer & (self._is_given == (split == "given"))
        if not is_wanted.any():
            return []
        prompts, responses = (self._data[name].unbind() for name in ("prompts", "responses"))
        # A colocated reward model scores a validation batch only after we have seen it.
        has_rewards = "rm_scores" in self._data and split != "given"
        rewards = self._padded("rm_scores").sum(dim=1).tolist() if has_rewards else [None] * len(prompts)
        rows = {tuple(prompts[row].tolist()): row for row in is_wanted.nonzero()[:, 0].tolist()}
        samples = []
        for prompt in sorted(rows, key=hash)[:count]:
            row = rows[prompt]
            ids = responses[row].tolist()
            disagreement: list[float | None] = [None] * len(ids)
            mean = None
            if self._spec.teachers:
                values, is_live = self._columns["disagreement"][row, : len(ids)], self._taught[row, : len(ids)]
                scored = zip(values.tolist(), is_live.tolist(), strict=True)
                disagreement = [round(value, 3) if live else None for value, live in scored]
                finite = values[is_live & values.isfinite()]
                mean = float(finite.double().mean()) if len(finite) else None
            gap_at = _HEAD_TOKENS if len(ids) > _HEAD_TOKENS + _TAIL_TOKENS else None
            if gap_at:
                del disagreement[_HEAD_TOKENS:-_TAIL_TOKENS]
            tokens = _head_and_tail_texts(tokenizer, ids) if gap_at else _token_texts(tokenizer, ids)
            text = tokenizer.decode(prompt, skip_special_tokens=True)
            reward = (
                None if "extra_fields" in self._data and is_unscored(self._data["extra_fields"][row]) else rewards[row]
            )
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
