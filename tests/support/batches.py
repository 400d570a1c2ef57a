"""Small batches in verl's layout, with a table of logits in place of each model."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from omegaconf import OmegaConf
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import Metric
from verl.workers.engine.utils import prepare_micro_batches

from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS
from verl_opd.config.guards import record
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Refusal, Rewrite
from verl_opd.config.guards.tail_rules import tail_is_chosen
from verl_opd.config.objective import describe_objective
from verl_opd.config.spec import ModelSummary, spec_of
from verl_opd.config.teachers import describe_teachers
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.symbols import top_symbols
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import nested
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.batch.score_fields import as_fields
from verl_opd.integration.registries.user_libraries import added_losses
from verl_opd.integration.worker.loss import TrainingLoss
from verl_opd.integration.worker.scoring import Scoring
from verl_opd.training.host import UpdateInfo
from verl_opd.training.scores import ScoreTable

VOCAB, TOPK, LONGEST, STOP = 12, 4, 7, 0


def training_loss(*overrides, vocab_size=VOCAB, progress=0.0, teacher=None):
    sizes = f"{LOSS}.topk={TOPK}", f"data.max_response_length={LONGEST}"
    config = config_with("algorithm=opd", *sizes, f"{ACTOR}.optim.lr=1e-6", *overrides)
    model = {"vocab_size": vocab_size, "stop_ids": [STOP]}
    facts = Facts(inspector=None, launching=False, asked=config)
    facts.registered_loss = added_losses().get(config.distillation.distillation_loss.loss_mode)
    facts.objective = describe_objective(config, facts.registered_loss)
    facts.student = SimpleNamespace(summary=ModelSummary(**model))
    facts.teacher_files = {"teacher_model": SimpleNamespace(summary=ModelSummary(**teacher or model))}
    facts.teachers = describe_teachers(config, {"teacher_model": teacher or model})
    for finding in tail_is_chosen(config, facts):
        assert not isinstance(finding, Refusal), finding
        if isinstance(finding, Rewrite):
            OmegaConf.update(config, finding.key, finding.value)
    record(facts, config)
    sections = (config.actor_rollout_ref.actor, config.distillation)
    return TrainingLoss(
        spec_of(config),
        *map(omega_conf_to_dataclass, sections),
        UpdateInfo(config.algorithm.teacher_advantage.coef, progress),
        ScoreTable(),
        {},
    )


@dataclass
class DenseBatch:
    """Everything is [B, LONGEST, ...], and means nothing where `mask` is false."""

    prompt_lengths: list[int]
    lengths: list[int]
    mask: torch.Tensor
    responses: torch.Tensor
    student_logits: torch.Tensor
    teacher_logits: torch.Tensor
    fields: dict[str, torch.Tensor]

    @classmethod
    def random(cls, seed, rows=8):
        """Unequal lengths, holes in the mask, and one row with no live token."""
        generator = torch.Generator().manual_seed(seed)
        lengths = [LONGEST, *torch.randint(1, LONGEST + 1, (rows - 1,), generator=generator).tolist()]
        mask = (torch.rand(rows, LONGEST, generator=generator) < 0.8) & (
            torch.arange(LONGEST) < torch.tensor(lengths)[:, None]
        )
        mask[0, 0], mask[-1] = True, False
        student, teacher = 1.5 * torch.randn(2, rows, LONGEST, VOCAB, generator=generator)
        responses = torch.randint(VOCAB, (rows, LONGEST), generator=generator)
        log_probs = student.log_softmax(-1).gather(-1, responses[..., None])[..., 0]
        noise = 0.3 * torch.randn(4, rows, LONGEST, generator=generator)
        fields = {
            "advantages": torch.randn(rows, 1, generator=generator).expand(-1, LONGEST),
            "old_log_probs": log_probs + noise[0],
            "ref_log_prob": log_probs + noise[1],
            "rollout_log_probs": log_probs + noise[2],
            "rollout_is_weights": (1 + 4 * noise[3]).clamp(min=0),
        }
        prompts = torch.randint(1, 5, (rows,), generator=generator).tolist()
        return cls(prompts, lengths, mask, responses, student.requires_grad_(), teacher.requires_grad_(), fields)

    def as_nested(self, spec, fields, filler=None):
        """As a server has scored it. With `filler`, every masked position of every field holds it."""

        def rows(values):
            if filler is not None and values.is_floating_point():
                values = values.masked_fill(~self.mask.reshape(*self.mask.shape, *[1] * (values.dim() - 2)), filler)
            return nested([row[:length] for row, length in zip(values, self.lengths, strict=True)])

        prompts = [torch.ones(length, dtype=torch.long) for length in self.prompt_lengths]
        responses = rows(self.responses)
        head = LogitsHead(self.teacher_logits.flatten(0, 1))
        scores = top_symbols(head, spec.objective.topk, self.responses.flatten(), spec.vocabulary, entropy=True)
        dense = {name: values.unflatten(0, self.mask.shape) for name, values in as_fields(scores).items()}
        dense |= {name: self.fields[name] for name in fields} | {
            "response_mask": self.mask.long(),
            "loss_mask": self.mask.long(),
        }
        data = {name: rows(values) for name, values in dense.items()} | {
            "prompts": nested(prompts),
            "responses": responses,
            "input_ids": nested([torch.cat(pair) for pair in zip(prompts, responses.unbind(), strict=True)]),
            batch_layout.ROW_ID: [str(row) for row in range(len(prompts))],
        }
        if "old_log_probs" in fields and spec.objective.teacher_term:
            data[batch_layout.OLD_SYMBOL_LOG_PROBS] = self.as_sequences(self.fields["old_log_probs"])
        if "ref_log_prob" in fields:
            data[batch_layout.REF_SYMBOL_LOG_PROBS] = self.as_sequences(self.fields["ref_log_prob"])
        totals = {
            "batch_num_tokens": int(self.mask.sum()),
            "global_batch_size": int(self.mask.any(1).sum()),
            "dp_size": 1,
        }
        return tensordict_utils.get_tensordict(data, totals)

    def as_sequences(self, values):
        """A model's output: each response token's entry sits one position before it."""
        rows = zip(values, self.prompt_lengths, self.lengths, strict=True)
        padding = [0, 0] * (values.dim() - 2)
        return nested(
            [torch.nn.functional.pad(row[:length], [*padding, prompt - 1, 1]) for row, prompt, length in rows]
        )


def fill_table(loss, data, batch=None):
    """With the scores in `data`. Given the `batch`, its teacher's logits are the hidden states under an identity."""
    scoring = Scoring(loss.spec, {}, None, {})
    scoring.cover(data, is_trained_on=True)
    loss.table.clear()
    for row, teacher, scores in scoring.table:
        hidden = batch and batch.teacher_logits.detach()[int(row), batch.mask[int(row)]]
        loss.table.add(row, teacher, replace(scores, hidden=hidden))
    if batch:
        loss.table.head_weights[0] = torch.eye(batch.teacher_logits.shape[-1])


def micro_batch_loss(loss, batch, data):
    index = ResponseIndex(data)
    live_logits = batch.student_logits[torch.tensor([int(row) for row in index.row_ids])[index.rows], index.columns]
    outputs = loss.at_tokens(LogitsHead(live_logits), index, torch.arange(len(live_logits)))
    model_output = {name: index.to_sequences(values) for name, values in outputs.items()}
    return loss(model_output=model_output, data=data)


def run_loss(loss, batch, data, ranks=1, micro_batch_size=None):
    """The loss, its gradient and its metrics, split and put together again by verl's own functions."""
    total, metrics = 0, {}
    fill_table(loss, data, batch if any(map(loss.spec.objective.reads_states_of, loss.spec.teachers)) else None)
    for share in tensordict_utils.chunk_tensordict(data, ranks):
        sizes = {"dp_size": ranks, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": micro_batch_size or len(share)}
        tensordict_utils.assign_non_tensor(share, **sizes)
        of_rank = {}
        for micro_batch in prepare_micro_batches(share)[0]:
            value, found = micro_batch_loss(loss, batch, micro_batch)
            total = total + value / ranks
            assert not of_rank or found.keys() == of_rank.keys()
            for name, metric in found.items():
                of_rank.setdefault(name, metric.init_list()).append(metric)
        assert not metrics or of_rank.keys() == metrics.keys()
        for name, metric in of_rank.items():
            metrics.setdefault(name, []).append(metric)
    gradient, teachers = torch.autograd.grad(total, (batch.student_logits, batch.teacher_logits), allow_unused=True)
    assert teachers is None
    return total.detach(), gradient, {name: Metric.aggregate_dp(each) for name, each in metrics.items()}
