"""Settings that verl's Megatron engine would ignore, and models that it cannot divide."""

import importlib.util
import math
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.dedicated import section_for
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.lookups import is_megatron, uses_lora
from verl_opd.config.megatron import (
    DROPOUTS,
    UNEVEN_STAGES,
    config_overrides,
    overrides_of,
    stages_divide,
    teacher_overrides,
)
from verl_opd.config.model_files import ModelFiles
from verl_opd.objectives.needs import Input

_MEGATRON = f"{ACTOR}.megatron"
_OVERRIDES = f"{_MEGATRON}.override_transformer_config"
_REF_OVERRIDES = "actor_rollout_ref.ref.megatron.override_transformer_config"
_PER_TOKEN_FAMILIES = ("qwen3_vl", "qwen3_5")
# Of `model.override_config`: keys that have no bearing on what Megatron computes, and keys that surely have.
_HARMLESS = ("attn_implementation", "max_position_embeddings", "use_cache", "moe_config")
_SHAPING = ("rope_", "num_hidden_layers", "num_experts", "tie_word_embeddings", "sliding_window", "rms_norm_eps")


def betas_are_applied(config: DictConfig, facts: Facts) -> Findings:
    if not is_megatron(config):
        return
    optim = config.actor_rollout_ref.actor.optim
    for key, beta, megatrons in zip(("adam_beta1", "adam_beta2"), optim.betas, (0.9, 0.999), strict=False):
        if beta != megatrons and key not in (optim.override_optimizer_config or {}):
            yield Rewrite(f"{ACTOR}.optim.override_optimizer_config.{key}", beta, "verl passes no betas to Megatron")


def model_overrides_are_read(config: DictConfig, facts: Facts) -> Findings:
    if config.actor_rollout_ref.actor.megatron.vanilla_mbridge:
        return
    for key in config_overrides(config):
        if key not in (*_HARMLESS, *DROPOUTS) and not key.endswith("_token_id"):
            yield (Refusal if key.startswith(_SHAPING) else Caution)(
                f"{MODEL}.override_config.{key} does not reach Megatron, whose bridge reads the model's own files. "
                f"Set it in the model's config.json, or under Megatron's name in {_OVERRIDES}."
            )


def engine_can_start(config: DictConfig, facts: Facts) -> Findings:
    actor, model = config.actor_rollout_ref.actor, config.actor_rollout_ref.model
    megatron = actor.megatron
    bridge = "mbridge" if megatron.vanilla_mbridge else "megatron.bridge"
    if not (importlib.util.find_spec(bridge.partition(".")[0]) and importlib.util.find_spec(bridge)):
        yield facts.refusal_at_launch(
            f"model_engine=megatron loads its models through {bridge}, which is not installed here. "
            "Use verl's image, or install it by verl's installation guide; or set model_engine=dp."
        )
    if not megatron.use_mbridge:
        yield Refusal(f"{_MEGATRON}.use_mbridge=false leaves verl no way to load a model. Set it to true.")
    if megatron.vanilla_mbridge and model.lora.rank:
        yield Refusal(f"{MODEL}.lora.rank needs Megatron-Bridge. Set {_MEGATRON}.vanilla_mbridge=false.")
    has_other_buffers = megatron.use_megatron_fsdp or actor.optim.use_layer_wise_distributed_optimizer
    if not (megatron.use_distributed_optimizer or has_other_buffers):
        yield Refusal(
            f"{_MEGATRON}.use_distributed_optimizer=false crashes verl when it sends the weights to the rollouts. "
            "Set it to true."
        )
    family = facts.student.text_config.model_type if facts.student else ""
    turned_on_by_bridge = (
        megatron.context_parallel_size > 1 and family.startswith(_PER_TOKEN_FAMILIES) and not megatron.vanilla_mbridge
    )
    if not model.use_remove_padding and overrides_of(megatron).get("calculate_per_token_loss", turned_on_by_bridge):
        yield Refusal(
            f"{MODEL}.use_remove_padding=false cannot be combined with {_OVERRIDES}.calculate_per_token_loss, which "
            f"{_MEGATRON}.context_parallel_size>1 turns on for some models. Set {MODEL}.use_remove_padding=true."
        )


def models_can_be_divided(config: DictConfig, facts: Facts) -> Findings:
    """Megatron's process groups are global, so the student's layout divides every model of its process."""
    section, student = config.actor_rollout_ref, facts.student
    if not student:
        return
    megatron, students = section.actor.megatron, overrides_of(section.actor.megatron)
    for key, problem in _misfits(student, megatron, students, _OVERRIDES):
        yield Refusal(f"{key} cannot divide {MODEL}.path: {problem}. Change it.")
    ids = student.summary.vocab_size
    if students.get("should_pad_vocab") and ids % (math.gcd(ids, 128) * megatron.tensor_model_parallel_size):
        yield Refusal(
            f"{_OVERRIDES}.should_pad_vocab adds rows to the student's {ids} ids, and transformers could not load its "
            f"export. Remove it, with a {_MEGATRON}.tensor_model_parallel_size that divides them."
        )
    if not student.summary.experts and megatron.expert_model_parallel_size > 1:
        yield Refusal(f"{_MEGATRON}.expert_model_parallel_size needs a student with experts. Set it to 1.")
    references = overrides_of(section.ref.megatron)
    has_reference = facts.objective.need_of(Input.REFERENCE) and not uses_lora(config)
    if has_reference and references != students and not stages_divide(student.summary.layers, megatron, references):
        yield Refusal(
            f"{_REF_OVERRIDES} also splits the reference model, and does not fit its {student.summary.layers} layers. "
            "Give it the student's split, and run a teacher of another depth with placement=pool."
        )
    for teacher in facts.teachers:
        files = facts.teacher_files.get(teacher.name)
        if not (files and teacher.placement.on_engine) or (teacher.placement.is_student and references == students):
            continue
        teachers = section_for(teacher, section)
        overrides = teacher_overrides(teachers, files.summary, student.summary)
        for key, problem in _misfits(files, teachers.actor.megatron, overrides, _REF_OVERRIDES):
            if teacher.placement.is_dedicated:
                key = key.replace(ACTOR, "actor_rollout_ref.ref")
                yield Refusal(f"{key} splits the teacher {teacher.model_path}, but {problem}. Change it.")
            else:
                yield Refusal(
                    f"{key} splits the teacher {teacher.model_path} too, but {problem}. "
                    f"Change it, or set {teacher.setting('placement')}=pool or dedicated."
                )


def _misfits(files: ModelFiles, megatron: Any, overrides: dict[str, Any], where: str) -> Iterator[tuple[str, str]]:
    """The key at fault, and why. `where` is the key of `overrides`."""
    model, summary, width = files.text_config, files.summary, megatron.tensor_model_parallel_size
    kv_heads = getattr(model, "num_key_value_heads", None) or model.num_attention_heads
    counts = {"heads": model.num_attention_heads}
    if not overrides.get("should_pad_vocab"):
        counts["token ids"] = summary.vocab_size
    if width % kv_heads:  # otherwise several ranks share a KV head
        counts["KV heads"] = kv_heads
    for what, count in counts.items():
        if count % width:
            yield f"{_MEGATRON}.tensor_model_parallel_size", f"{width} does not divide its {count} {what}"
    if summary.experts % (parts := megatron.expert_model_parallel_size):
        yield f"{_MEGATRON}.expert_model_parallel_size", f"{parts} does not divide its {summary.experts} experts"
    if stages_divide(summary.layers, megatron, overrides):
        return
    if any(overrides.get(key) for key in UNEVEN_STAGES):
        yield where, f"its stages do not add up to {summary.layers} layers"
    else:
        stages = megatron.pipeline_model_parallel_size * (megatron.virtual_pipeline_model_parallel_size or 1)
        yield (
            f"{_MEGATRON}.pipeline_model_parallel_size",
            f"{stages} does not divide its {summary.layers} layers, and {where} has no uneven split for them",
        )


def warm_up_ends(config: DictConfig, facts: Facts) -> Findings:
    trainer, optim = config.trainer, config.actor_rollout_ref.actor.optim
    updates = trainer.v1.separate_async.parameter_sync_step if trainer.v1.trainer_mode == "separate_async" else 1
    length = optim.lr_decay_steps or (trainer.total_training_steps or 0) * updates
    if length and (optim.lr_warmup_steps or 0) >= length:
        yield Refusal(
            f"{ACTOR}.optim.lr_warmup_steps={optim.lr_warmup_steps} must be shorter than Megatron's whole schedule of "
            f"{length} steps. Lower it, or set {ACTOR}.optim.lr_decay_steps above it."
        )


def megatron_can_run_it(config: DictConfig, facts: Facts) -> Findings:
    if is_megatron(config):
        for rule in (
            engine_can_start,
            warm_up_ends,
            model_overrides_are_read,
            models_can_be_divided,
        ):
            yield from rule(config, facts)


RULES = (megatron_can_run_it,)
