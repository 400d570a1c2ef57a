"""Adds the models of a run up, for each phase of a step. Every answer is taken to reach its length limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.dedicated import dedicated_devices, section_for
from verl_opd.config.lookups import (
    TRANSFORMERS_ROLLOUT,
    adapter_rank,
    attention_of,
    frees_memory,
    is_megatron,
    is_on_cpu,
)
from verl_opd.config.memory.cards import GIB
from verl_opd.config.memory.engines import Load, OnFsdp, OnMegatron, bytes_of
from verl_opd.config.memory.padding import MOST_PADDED, SPARE_NUMBERS
from verl_opd.config.memory.serving import SCORED_PER_BATCH, batch_on_transformers, on_each_card
from verl_opd.config.memory.shapes import FP32, Shape
from verl_opd.config.objective import Objective
from verl_opd.config.passes import data_parallel_size, sequence_shards
from verl_opd.config.spec import ModelSummary
from verl_opd.config.teachers import Teacher, replica_width, token_budget
from verl_opd.models.trial import PACKED
from verl_opd.objectives.fields import DISTRIBUTIONS
from verl_opd.objectives.needs import Input

MIB = 2**20
_TRITON_TILES, _TORCH_TILES = 800 * MIB, 100 * MIB
_LOGIT_COPIES = 3  # in fp32, between the head and its gradient
_DISTRIBUTION_COPIES = 8  # in fp32: both sides, a plain function's results, and their gradients
_SCORE_BYTES = FP32 + 8  # a log-prob and its id
_BOUND_BYTES = FP32 + 1  # of a teacher by bytes: a ceiling, and what folds
_PROCESS = GIB  # one that has imported torch and verl

Model = tuple[Shape, ModelSummary]


@dataclass(frozen=True)
class Server:
    """An inference engine. vLLM and SGLang take their share of the card whatever they need."""

    key: str  # of its settings
    share: float
    weights: float
    least: float  # with one sequence
    most: float | None  # with a full batch, if it takes only what it needs
    beside: float  # what the trainer leaves on that card

    def serving(self, card: float) -> float:
        return self.share * card if self.most is None else max(self.least, min(self.share * card, self.most))

    def idle(self, card: float) -> float:
        return self.share * card if self.most is None else self.weights


@dataclass(frozen=True)
class Estimate:
    """Bytes of tensors on the fullest GPU, and of all that runs on the fullest host."""

    rollout: Server
    pools: dict[str, Server]  # by teacher
    passes: dict[str, float]  # by teacher, of those in the trainer
    dedicated: float | None  # in the fullest pass on the dedicated teachers' cards
    update: float
    host: float
    is_rollout_kept: bool  # on the trainer's cards, on top of `teacher` and `update`

    @property
    def teacher(self) -> float | None:
        return max(self.passes.values(), default=None)

    def kept(self, card: float) -> float:
        return self.rollout.idle(card) if self.is_rollout_kept else 0


class _Run:
    def __init__(self, config: DictConfig, objective: Objective, teachers: Sequence[Teacher]) -> None:
        self.config, self.section, self.objective, self.teachers = config, config.actor_rollout_ref, objective, teachers
        self.actor, rollout = self.section.actor, self.section.rollout
        self.ranks = config.trainer.nnodes * config.trainer.n_gpus_per_node
        self.longest = rollout.prompt_length + rollout.response_length
        self.rows = -(-config.data.train_batch_size * rollout.n // data_parallel_size(config))  # of one rank
        self.with_states = [each for each in teachers if objective.reads_states_of(each)]
        self.seats = len({each.seat for each in teachers})

    def engine(self, shape: Shape, side: Any, trained: int = 0) -> OnFsdp | OnMegatron:
        if is_megatron(self.config):
            return OnMegatron(shape, side.megatron, self.actor.megatron, self.ranks, trained)
        recomputes = self.section.model.enable_gradient_checkpointing
        return OnFsdp(shape, side.fsdp_config, self.ranks, trained, recomputes, is_on_cpu(self.config))

    def is_logit_free(self, summary: ModelSummary) -> bool:
        return self.config.distillation.distillation_loss.logit_free is not False and not summary.logit_free_blocker

    def load(self, model: Model, budget: int | None, rows: int, shards: int) -> Load:
        shape, summary = model
        wanted = (
            max(budget * shards, self.longest) if budget else self.actor.ppo_micro_batch_size_per_gpu * self.longest
        )
        tokens = min(wanted, rows * self.longest) // shards
        logits = tokens * shape.vocab * FP32
        has_triton = not is_on_cpu(self.config) and self.config.distillation.distillation_loss.head_kernel != "torch"
        tiles = min(2 * logits, _TRITON_TILES if has_triton else _TORCH_TILES)
        head = tiles if self.is_logit_free(summary) else _LOGIT_COPIES * logits
        attention = summary.attention or attention_of(self.section.model)
        return Load(tokens, attention, tokens if summary.packing in (PACKED, None) else self.longest, head)

    def teachers_load(self, teacher: Teacher, model: Model) -> Load:
        streams = self.is_logit_free(model[1]) and not (is_megatron(self.config) or teacher.is_adapter_off)
        budget = token_budget(self._as_configured(teacher), self.section, streams, model[1].packing in (PACKED, None))
        rows = self.rows * data_parallel_size(self.config) if teacher.placement.is_dedicated else self.rows
        return self.load(model, budget, rows, sequence_shards(section_for(teacher, self.section).actor))

    def dedicated_engine(self, teacher: Teacher, shape: Shape) -> OnFsdp | OnMegatron:
        section, ranks = section_for(teacher, self.section), dedicated_devices(self.config)
        if is_megatron(self.config):
            return OnMegatron(shape, section.ref.megatron, section.actor.megatron, ranks)
        return OnFsdp(shape, section.ref.fsdp_config, ranks, stays=True)

    def _as_configured(self, teacher: Teacher) -> Teacher:
        """The guards estimate again under each override that might make the run fit."""
        budget = self.config.distillation.teacher_models[teacher.name].max_token_len_per_gpu
        return teacher if budget == teacher.max_token_len_per_gpu else replace(teacher, max_token_len_per_gpu=budget)

    def server(self, key: str, settings: Any, model: Model, beside: float, scores: bool = False) -> Server:
        (shape, summary), share = model, settings.gpu_memory_utilization
        size = bytes_of(settings.get("dtype", "bfloat16"))
        if settings.name != TRANSFORMERS_ROLLOUT:
            width, context = replica_width(settings) // settings.data_parallel_size, settings.max_model_len
            weights, sequence = on_each_card(shape, size, width, context or shape.positions or self.longest)
            return Server(key, share, weights, weights + sequence, None, beside)
        weights, prompt = shape.parameters * size, self.longest if scores else self.section.rollout.prompt_length
        answers = -(-self.config.data.train_batch_size * self.section.rollout.n // self.ranks)
        is_eager = summary.attention == "eager"
        least, most = (
            weights + batch_on_transformers(shape, size, rows, prompt, self.longest, scores, is_eager)
            for rows in (1, min(settings.max_num_seqs, -(-SCORED_PER_BATCH // prompt) if scores else answers))
        )
        return Server(key, share, weights, least, most, beside)


def estimate(
    config: DictConfig, objective: Objective, teachers: Sequence[Teacher], student: Model, models: Mapping[str, Model]
) -> Estimate:
    """`models` are the teachers', by name."""
    run, shape = _Run(config, objective, teachers), student[0]
    section, actor, rank = run.section, run.actor, adapter_rank(config.actor_rollout_ref.model)
    trainee = run.engine(shape, actor, max(1, rank * shape.adapter_per_rank) if rank else shape.parameters)
    local = [each for each in run.teachers if each.placement.beside_student]
    engines = {
        each.name: trainee
        if each.is_adapter_off
        else run.engine(models[each.name][0], section.ref if each.ema is None else actor)
        for each in local
    }
    others = [engine for engine in engines.values() if engine is not trainee]
    if run.objective.need_of(Input.REFERENCE) and not rank:
        others.append(run.engine(shape, section.ref))
    at_rest = sum(engine.at_rest for engine in (trainee, *others))

    passes = {each.name: engines[each.name].in_pass(run.teachers_load(each, models[each.name])) for each in local}
    heads = sum(models[each.name][0].head for each in run.with_states) * trainee.size
    if run.with_states and is_megatron(config) and actor.megatron.tensor_model_parallel_size > 1:
        heads += 2 * shape.head * trainee.size
    rows = -(-actor.ppo_mini_batch_size * section.rollout.n // data_parallel_size(config))
    budget = actor.ppo_max_token_len_per_gpu if actor.use_dynamic_bsz else None
    load = run.load(student, budget, min(rows, run.rows), sequence_shards(actor))
    # A function sees whole rows, so every shard of a sequence holds all of its tokens.
    distributions = distributions_bytes(objective, load.tokens * sequence_shards(actor))
    # The tiles of one seat are gone before the next, but each one's logits leave a gradient.
    further = 0 if run.is_logit_free(student[1]) else max(0, run.seats - 1) * load.head / _LOGIT_COPIES
    load = replace(load, head=load.head + further + distributions)

    # Beside separate engines, verl keeps others on the trainer's cards, for the start and for validation.
    shares_cards = config.trainer.v1.trainer_mode != "separate_async" or section.get("hybrid_engine", True)
    rollout = run.server("actor_rollout_ref.rollout", section.rollout, student, at_rest if shares_cards else 0)
    sleeps = shares_cards and frees_memory(section.rollout)
    # vLLM and SGLang drop their weights, unless the trainer sends only an adapter.
    sleeps_on_host = sleeps and (rollout.most is not None or bool(rank and not section.model.lora.merge))
    asleep = sleeps_on_host * config.trainer.n_gpus_per_node * rollout.weights
    pools = {
        each.name: run.server(
            each.setting("inference"),
            config.distillation.teacher_models[each.name].inference,
            models[each.name],
            0,
            scores=True,
        )
        for each in run.teachers
        if each.placement.in_pool
    }
    return Estimate(
        rollout=rollout,
        pools=pools,
        passes={name: at_rest + amount + heads for name, amount in passes.items()},
        dedicated=_on_dedicated_cards(run, models),
        update=at_rest + trainee.in_update(load) + heads,
        host=_on_host(run, [trainee, *others], models) + asleep,
        is_rollout_kept=shares_cards and not sleeps,
    )


def _on_dedicated_cards(run: _Run, models: Mapping[str, Model]) -> float | None:
    at_rest, passes = 0.0, []
    for teacher in (each for each in run.teachers if each.placement.is_dedicated):
        engine = run.dedicated_engine(teacher, models[teacher.name][0])
        at_rest += engine.at_rest
        passes.append(engine.in_pass(run.teachers_load(teacher, models[teacher.name])))
    return at_rest + max(passes) if passes else None


def distributions_bytes(objective: Objective, tokens: int) -> float:
    """What a user's functions add to a micro-batch by reading both sides' top k, however long its rows are."""
    fields = (function.fields.values() for function in objective.functions)
    readers = sum(len({field.teacher for field in some if field.kind in DISTRIBUTIONS}) for some in fields)
    readers += objective.registered_loss == "topk"
    return readers * _DISTRIBUTION_COPIES * FP32 * (MOST_PADDED * tokens * (objective.topk + 1) + SPARE_NUMBERS)


def _on_host(run: _Run, engines: list[OnFsdp | OnMegatron], models: Mapping[str, Model]) -> float:
    config, ranks = run.config, run.config.trainer.n_gpus_per_node
    by_seat = dict.fromkeys((teacher.seat for teacher in run.teachers), 0.0)
    for teacher in run.teachers:
        size: float = (_SCORE_BYTES + _BOUND_BYTES * teacher.by_bytes) * run.objective.topk
        size += engines[0].size * models[teacher.name][0].width if teacher in run.with_states else 0
        size += _SCORE_BYTES * run.objective.topk * run.objective.asks_for_chosen_ids(teacher)
        by_seat[teacher.seat] = max(by_seat[teacher.seat], size)
    per_token = sum(by_seat.values())
    batch = ranks * run.rows * run.section.rollout.response_length * per_token
    # On FSDP a model is first loaded whole: by one rank, or by every rank if its embeddings are tied.
    loading = max(
        engine.shape.parameters * bytes_of(engine.settings.model_dtype) * (ranks if engine.shape.is_tied else 1)
        if isinstance(engine, OnFsdp)
        else 0
        for engine in engines
    )
    shared = run.section.rollout.agent.num_workers + config.reward.num_workers
    processes = 2 * ranks + 2 + shared / config.trainer.nnodes
    return float(ranks * sum(engine.on_host for engine in engines) + max(batch, loading) + processes * _PROCESS)
