"""Puts the memory estimate in the plan, and warns where it exceeds the card. An estimate never refuses a run."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.contexts import reserved_tokens
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, ROLLOUT, Caution, Findings, Note
from verl_opd.config.lookups import adapter_rank, is_megatron, is_on_cpu
from verl_opd.config.memory.cards import GIB, card_of, usable, usable_in_share
from verl_opd.config.memory.estimate import Estimate, Server, estimate
from verl_opd.config.memory.shapes import shape_of
from verl_opd.config.passes import sequence_shards
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import shown

Overrides = dict[str, Any]


def memory_is_estimated(config: DictConfig, facts: Facts) -> Findings:
    assert facts.student
    try:
        student = shape_of(facts.student.skeleton()), facts.student.summary
        teachers = {
            each.name: (shape_of(facts.teacher_files[each.name].skeleton()), facts.teacher_files[each.name].summary)
            for each in facts.teachers
            if not each.url
        }
    except Exception:  # a model's own code may not build without weights
        yield Note("memory", "not estimated, since a model's sizes cannot be read")
        return
    yield from findings_on_memory(
        config, facts.teachers, lambda changed: estimate(changed, facts.objective, facts.teachers, student, teachers)
    )


def findings_on_memory(
    config: DictConfig, teachers: Sequence[Teacher], estimate_for: Callable[[DictConfig], Estimate]
) -> Findings:
    found, card = estimate_for(config), card_of(config)
    yield Note("memory", _described(found, card, is_on_cpu(config)))
    if not card or (worst := _worst(found, card))[1] <= 1:
        return
    tried = [
        (_worst(estimate_for(_with(config, each)), card)[1], each) for each in _remedies(config, teachers, found, card)
    ]
    # The remedies come cheapest first, so of those that suffice the first is named.
    load, best = min(tried, key=lambda each: max(1, each[0]), default=(math.inf, {}))
    overrides = " ".join(f"{key}={shown(value)}" for key, value in best.items())
    remedy = f"Set {overrides}." if load <= 1 else "Use more or larger GPUs, or shorter answers."
    if 1 < load < worst[1]:
        remedy = f"{overrides} helps most, but is not enough alone."
    yield Caution(f"By the estimate, {worst[0]} does not fit a card of {card / GIB:.0f} GiB. {remedy}")


def _worst(found: Estimate, card: float) -> tuple[str, float]:
    """The fullest phase, and its need as a share of what it can have."""

    def load(server: Server) -> float:
        whole = (server.beside + server.serving(card)) / usable(card)
        if server.most is not None:
            return whole
        return max(server.least / usable_in_share(card, server.share), whole if server.beside else 0)

    loads = {"the rollout": load(found.rollout), "the update": (found.update + found.kept(card)) / usable(card)}
    loads |= {f"the server of the teacher {name}": load(server) for name, server in found.pools.items()}
    loads["the teacher's pass"] = ((found.teacher or 0) + found.kept(card)) / usable(card)
    loads["the dedicated teacher's pass"] = (found.dedicated or 0) / usable(card)
    return max(loads.items(), key=lambda each: each[1])


def _described(found: Estimate, card: float | None, on_cpu: bool) -> str:
    def gib(amount: float) -> str:
        return f"{amount / GIB:,.1f}"

    def served(server: Server) -> str:
        if on_cpu:
            return gib(server.beside + server.least)
        if card:
            return gib(server.beside + server.serving(card))
        bound = "" if server.most is None else "up to "
        return f"{gib(server.beside)} + {bound}{server.share:.0%} of the card (at least {gib(server.least)})"

    def trained(amount: float) -> str:
        if found.is_rollout_kept and found.rollout.most is None and not card:
            return f"{gib(amount)} + {found.rollout.share:.0%} of the card"
        return gib(amount + found.kept(card or 0))

    phases = [f"{served(found.rollout)} in rollout"]
    phases += [f"{served(server)} for the teacher {name}" for name, server in found.pools.items()]
    phases += [f"{gib(found.dedicated)} for a dedicated teacher"] if found.dedicated else []
    for name, amount in found.passes.items():
        is_alone = len(found.passes) + len(found.pools) == 1
        phases.append(f"{trained(amount)} in the " + ("teacher's pass" if is_alone else f"pass of the teacher {name}"))
    phases += [f"{trained(found.update)} in the update"]
    text = f"estimated GiB for each {'rank' if on_cpu else 'GPU'}: {', '.join(phases)}"
    if on_cpu:
        return text
    against = f"a card has {card / GIB:.0f}" if card else "set trainer.gpu_memory_gb to check it against a card"
    return f"{text}; {gib(found.host)} for each host; {against}"


def _remedies(config: DictConfig, teachers: Sequence[Teacher], found: Estimate, card: float) -> Iterator[Overrides]:
    """None of them changes what is learnt, except the last two."""
    section = config.actor_rollout_ref
    actor, engine = section.actor, f"{ACTOR}.{'megatron' if is_megatron(config) else 'fsdp_config'}"
    one_sequence = -(-(section.rollout.prompt_length + section.rollout.response_length) // sequence_shards(actor))
    devices = {ROLLOUT: config.trainer.n_gpus_per_node}
    if found.is_rollout_kept:
        switches = ("free_cache_engine", "enable_sleep_mode")
        yield {f"{ROLLOUT}.{key}": True for key in switches if not section.rollout.get(key, True)}
    for server in (found.rollout, *found.pools.values()):
        is_kept = server is found.rollout and found.is_rollout_kept and server.most is None
        beside = max(found.update, found.teacher or 0) if is_kept else server.beside
        if (share := min(0.9, math.floor(20 * (usable(card) - beside) / card) / 20)) > 0:
            yield {f"{server.key}.gpu_memory_utilization": share}
        if server.most is None:
            width = 2 * OmegaConf.select(config, key := f"{server.key}.tensor_model_parallel_size")
            if devices.get(server.key, config.distillation.n_gpus_per_node) % width == 0:
                yield {key: width}
    yield {f"{LOSS}.logit_free": "auto"}
    for teacher in teachers:
        if teacher.placement.on_engine:
            yield {teacher.setting("max_token_len_per_gpu"): one_sequence}
    if found.dedicated:
        yield {"distillation.nnodes": 2 * config.distillation.nnodes}
    if actor.use_dynamic_bsz:
        yield {f"{ACTOR}.ppo_max_token_len_per_gpu": one_sequence}
    else:
        yield {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 1}
    if is_megatron(config):
        yield {"actor_rollout_ref.ref.megatron.param_offload": True}
        recompute = {"granularity": "full", "method": "uniform", "num_layers": 1}
        yield {f"{engine}.override_transformer_config.recompute_{name}": value for name, value in recompute.items()}
    else:
        yield {f"{MODEL}.enable_gradient_checkpointing": True}
    yield {f"{engine}.optimizer_offload": True}
    yield {f"{engine}.optimizer_offload": True, f"{engine}.param_offload": True}
    if actor.strategy == "fsdp2":
        yield {f"{engine}.offload_policy": True}
    for server in (found.rollout, *found.pools.values()):
        longest = section.rollout.prompt_length + section.rollout.response_length
        yield {f"{server.key}.max_model_len": longest + reserved_tokens(OmegaConf.select(config, f"{server.key}.name"))}
    if not adapter_rank(section.model):
        yield {f"{MODEL}.{'lora.rank' if is_megatron(config) else 'lora_rank'}": 32}


def _with(config: DictConfig, overrides: Overrides) -> DictConfig:
    changed = copy.deepcopy(config)
    OmegaConf.set_readonly(changed, False)
    for key, value in overrides.items():
        OmegaConf.update(changed, key, value)
    return changed
