"""Checks each model's files, and chooses the attention and the layout of micro-batches under which it is exact."""

import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT, attention_of, is_megatron, is_on_cpu, uses_critic
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.passes import sequence_parallel_size
from verl_opd.config.teachers import Teacher
from verl_opd.errors import first_line
from verl_opd.models.inspection import inspect_files
from verl_opd.models.quantization import can_dequantize, quantization_of
from verl_opd.models.trial import PACKED, PADDED, Trial, is_flash
from verl_opd.models.weights import BadFiles, listed, weight_files

_PACKING = f"{MODEL}.use_remove_padding"
_ATTENTION = f"{MODEL}.override_config.attn_implementation"
_NO_FLASH = "flash-attn is not installed"


@dataclass(frozen=True)
class _Model:
    named: str  # the override that chose it
    files: ModelFiles
    unset_adapter_key: str | None
    teacher: Teacher | None = None

    @property
    def on_engine(self) -> bool:
        return self.teacher is None or self.teacher.placement.on_engine


def _loaded_models(config: DictConfig, facts: Facts) -> Iterator[_Model]:
    student = config.actor_rollout_ref.model
    if facts.student:
        adapter_key = None if student.lora_adapter_path else f"{MODEL}.lora_adapter_path"
        yield _Model(f"{MODEL}.path={student.path}", facts.student, adapter_key)
    for teacher in facts.teachers:
        files, placement = facts.teacher_files.get(teacher.name), teacher.placement
        if files and not (placement.is_student or placement.is_external):
            yield _Model(teacher.named, files, teacher.unset_adapter_key, teacher)


def files_fit(config: DictConfig, facts: Facts) -> Findings:
    actor = config.actor_rollout_ref.actor
    for model in _loaded_models(config, facts):
        files, skeleton = model.files, None
        if is_megatron(config) and not model.teacher and actor.megatron.use_dist_checkpointing:
            files.learn(files_are_checked=True)  # its weights come from Megatron's own checkpoint
            continue
        try:
            skeleton = None if quantization_of(files.hf_config) else files.skeleton()
        except Exception as error:
            yield Caution(f"{model.named} cannot be built here ({first_line(error)}), so its tensors are not checked.")
        if skeleton and model.on_engine and actor.strategy == "fsdp2" and not skeleton._no_split_modules:
            side = config.actor_rollout_ref["ref" if model.teacher else "actor"]
            if "transformer_layer_cls_to_wrap" not in side.fsdp_config.wrap_policy:
                yield Refusal(f"{model.named} names no layers for FSDP2 to shard. Give its class _no_split_modules.")
        try:
            found = inspect_files(files.location, skeleton, model.named, model.unset_adapter_key)
        except BadFiles as fault:
            yield Refusal(str(fault))
            continue
        if found is None:
            if os.path.isdir(files.location) and not weight_files(files.location):
                yield facts.refusal_at_launch(
                    f"{model.named} holds no weights (model.safetensors, pytorch_model.bin or an index of shards). "
                    "Set it to a model's folder or its name on the Hugging Face hub."
                )
            continue
        files.learn(files_are_checked=True)
        if found.unused_tensors:
            yield Caution(f"{model.named} holds {listed(found.unused_tensors)}, for which its config has no place.")
        if found.other_adapters:
            yield Caution(
                f"{model.named} has an adapter in {found.other_adapters[0]}, which is not applied. "
                f"To apply it, set {model.unset_adapter_key}."
            )


def quantized_models_can_be_loaded(config: DictConfig, facts: Facts) -> Findings:
    for model in _loaded_models(config, facts):
        method, teacher = quantization_of(model.files.hf_config), model.teacher
        if not method:
            continue
        if teacher is None and not is_megatron(config):
            yield Refusal(f"{model.named} is quantized ({method}), and FSDP cannot train it. Use its bf16 weights.")
        elif (model.on_engine or (teacher and teacher.pool_engine == TRANSFORMERS_ROLLOUT)) and not can_dequantize(
            method
        ):
            served = f", or serve it with vLLM and set {teacher.setting('url')}" if teacher else ""
            yield Refusal(
                f"{model.named} is quantized ({method}), which verl cannot load. Use its bf16 weights{served}."
            )


def exact_attention_and_packing_are_found(config: DictConfig, facts: Facts) -> Findings:
    section = config.actor_rollout_ref
    asked = section.model.use_remove_padding
    if is_megatron(config):  # its own layers are told where each sample ends
        return
    attention, longest = attention_of(section.model), section.rollout.prompt_length + section.rollout.response_length
    falls_back = _falls_back_to_sdpa(config, facts)
    models = [model for model in _loaded_models(config, facts) if model.on_engine]
    for model in models:
        trial = _tried(model.files, "sdpa" if falls_back else attention, longest, facts)
        if falls_back:
            trial = replace(trial, why_attention=" and ".join(filter(None, [_NO_FLASH, trial.why_attention])))
        packing, why = trial.packing, trial.why_packing
        if packing != PACKED:
            yield from _packing_is_not_required(model, trial, asked, config)
        elif asked is False:
            packing, why = PADDED, f"{_PACKING}=false"
        elif asked is not True and not (is_flash(trial.attention) or is_on_cpu(config)):
            packing, why = PADDED, f"{trial.attention} would work on all pairs of tokens in a packed row"
        model.files.learn(
            attention=trial.attention, why_attention=trial.why_attention, packing=packing, why_packing=why
        )
    if not _has_flash_attn():
        yield from _flash_attn_is_not_required(config, facts, {model.files.summary.attention for model in models})


def _has_flash_attn() -> bool:
    """By the distribution, as transformers tells: flash-attn 4 also has a package `flash_attn`."""
    return any(importlib.metadata.distributions(name="flash-attn"))


def _needs_flash_attn(config: DictConfig) -> tuple[str, str] | None:
    """The setting that rules out any other attention, and the override that lifts it."""
    if "attn_implementation" in config.actor_rollout_ref.model.override_config:
        return f"{_ATTENTION}={attention_of(config.actor_rollout_ref.model)}", f"++{_ATTENTION}=sdpa"
    if (size := sequence_parallel_size(config)) > 1:
        return f"{ACTOR}.ulysses_sequence_parallel_size={size}", f"{ACTOR}.ulysses_sequence_parallel_size=1"
    return None


def _falls_back_to_sdpa(config: DictConfig, facts: Facts) -> bool:
    """On a machine with no GPU, `check` describes the run on a cluster that has flash-attn."""
    return not (_has_flash_attn() or _needs_flash_attn(config)) and (facts.launching or torch.cuda.is_available())


def _flash_attn_is_not_required(config: DictConfig, facts: Facts, attentions: set[str | None]) -> Findings:
    if "flash_attention_2" in attentions:
        if need := _needs_flash_attn(config):
            yield facts.refusal_at_launch(
                f"{need[0]} needs flash-attn, which is not installed here. Install it, or set {need[1]}."
            )
        else:
            yield Caution(f"{_NO_FLASH} here. This plan is for a cluster that has it; a launch without it uses sdpa.")
    if uses_critic(config) and not is_on_cpu(config):
        yield facts.refusal_at_launch(
            "critic.enable: verl loads a critic only with flash-attn, which is not installed here. "
            "Install it, or set algorithm.adv_estimator=grpo critic.enable=false."
        )


def attention_and_packing_are_set(config: DictConfig, facts: Facts) -> Findings:
    asked = config.actor_rollout_ref.model.use_remove_padding
    if is_megatron(config):
        yield Rewrite(_PACKING, bool(asked), None)
    elif facts.student:
        student = facts.student.summary
        if student.why_attention:
            yield Rewrite(_ATTENTION, student.attention, None)
        yield Rewrite(_PACKING, student.packing == PACKED, student.why_packing if asked is True else None)


def _tried(files: ModelFiles, attention: str, longest: int, facts: Facts) -> Trial:
    trial = facts.inspector.try_model(files, attention, min(longest, files.context_length or longest))
    if trial.packing == PACKED and files.processor and not is_flash(trial.attention):
        why = "verl packs vision models only for flash attention"
        return Trial(trial.attention, trial.why_attention, PADDED, why, is_conclusive=False)
    return trial


def _packing_is_not_required(model: _Model, trial: Trial, asked: Any, config: DictConfig) -> Findings:
    if sequence_parallel_size(config) > 1 and not (model.teacher and model.teacher.placement.is_dedicated):
        elsewhere = f", or {model.teacher.setting('placement')}=pool" if model.teacher else ""
        yield Refusal(
            f"{ACTOR}.ulysses_sequence_parallel_size>1 needs packed samples, but with {model.named} "
            f"{trial.why_packing}. Set {ACTOR}.ulysses_sequence_parallel_size=1{elsewhere}."
        )
    elif asked is True and trial.is_conclusive:
        yield Refusal(
            f"{_PACKING}=true packs several samples into one row, but with {model.named} {trial.why_packing}. "
            f"Set {_PACKING}=auto."
        )
