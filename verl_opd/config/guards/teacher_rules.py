"""Refuses teachers that cannot give what the objective needs, or would not see what the student saw."""

import math

from omegaconf import DictConfig

from verl_opd.config.dedicated import dedicated_devices
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, Caution, Findings, Refusal
from verl_opd.config.lookups import is_megatron
from verl_opd.config.objective import Objective
from verl_opd.config.teachers import Teacher, replica_width
from verl_opd.core.divergences import as_kl_blend


def placement_is_complete(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        placement = f"{teacher.setting('placement')}={teacher.placement.name}"
        if bool(teacher.url) != teacher.placement.is_external:
            state = "is set" if teacher.url else "is not set"
            yield Refusal(
                f"{teacher.setting('url')} {state}, but {placement}. Set both, or {teacher.setting('placement')}=auto."
            )
        if teacher.ema is not None and not teacher.placement.is_student:
            yield Refusal(
                f"{teacher.setting('ema')} averages the student's weights, but {placement}. "
                f"Set {teacher.setting('placement')}=self, or {teacher.setting('ema')}=null."
            )
        if teacher.ema is not None and is_megatron(config):
            yield Refusal(
                f"{teacher.setting('ema')} needs fp32 weights, which Megatron's lack. Set it to null, or use FSDP."
            )
        elif teacher.ema is not None and config.actor_rollout_ref.actor.strategy != "fsdp2":
            yield Refusal(f"{teacher.setting('ema')} averages FSDP2's shards. Set {ACTOR}.strategy=fsdp2.")
        named = config.distillation.teacher_models[teacher.name].model_path
        if teacher.placement.is_student and named and named != teacher.model_path:
            yield Refusal(
                f"{placement} is the student itself, but {teacher.setting('model_path')}={named}. Set that to null."
            )


def self_teachers_know_more(config: DictConfig, facts: Facts) -> Findings:
    for teacher in facts.teachers:
        is_the_student = teacher.placement.is_student and not teacher.prompt_spec.keys_in_use
        is_alone = all(other.seat == teacher.seat for other in facts.teachers)  # or it holds the student back
        if is_the_student and is_alone and not facts.objective.task_rewards:
            yield Caution(
                f"A self-teacher with no {teacher.setting('prompt_key')}, system_prompt or prompt_fn has nothing to "
                "teach: the loss starts at 0."
            )


def pool_is_filled(config: DictConfig, facts: Facts) -> Findings:
    distillation = config.distillation
    pool = [teacher for teacher in facts.teachers if teacher.placement.in_pool]
    devices, wanted = distillation.nnodes * distillation.n_gpus_per_node, 0
    for teacher in pool:
        entry = distillation.teacher_models[teacher.name]
        wanted += replica_width(entry.inference) * teacher.pool_replicas
        if len(pool) > 1 and entry.num_replicas < 1:
            yield Refusal(f"{teacher.setting('num_replicas')}=0 gives this teacher no server. Set it to 1 or more.")
    if pool and wanted != devices:
        yield Refusal(
            f"The pool's teachers take {wanted} devices, but distillation.nnodes × distillation.n_gpus_per_node is "
            f"{devices}. Change those, or {pool[0].setting('inference.tensor_model_parallel_size')} or num_replicas."
        )


def dedicated_devices_fit(config: DictConfig, facts: Facts) -> Findings:
    if not (teacher := next((each for each in facts.teachers if each.placement.is_dedicated), None)):
        return
    named, devices = f"{teacher.setting('placement')}=dedicated", dedicated_devices(config)
    for pooled in (each for each in facts.teachers if each.placement.in_pool):
        yield Refusal(
            f"{named} and {pooled.setting('placement')}=pool would both take the devices of distillation.nnodes. "
            "Give both the same placement, or serve one behind a url."
        )
    ref = config.actor_rollout_ref.ref
    if is_megatron(config):
        sizes, key = ref.megatron, "the parallel sizes under actor_rollout_ref.ref.megatron"
        tensor, stages = sizes.tensor_model_parallel_size, sizes.pipeline_model_parallel_size
        experts = sizes.expert_model_parallel_size * (sizes.expert_tensor_parallel_size or tensor)
        multiple = stages * math.lcm(tensor * sizes.context_parallel_size, experts)
    else:
        multiple, key = min(devices, max(1, ref.fsdp_config.fsdp_size)), "actor_rollout_ref.ref.fsdp_config.fsdp_size"
    if not devices or devices % multiple:
        yield Refusal(
            f"With {named}, distillation.nnodes × distillation.n_gpus_per_node is {devices}, and by {key} it must be "
            f"a multiple of {max(1, multiple)}. Change one or the other."
        )


def top_k_fits(config: DictConfig, facts: Facts) -> Findings:
    for _, teacher_files, student in facts.teachers_with_files():
        shared = min(teacher_files.summary.vocab_size, student.summary.vocab_size)
        if config.distillation.distillation_loss.topk > shared:
            yield Refusal(f"{LOSS}.topk exceeds the vocabulary of {shared} tokens. Set {LOSS}.topk={shared} or less.")


def stop_tokens_agree(config: DictConfig, facts: Facts) -> Findings:
    objective = facts.objective
    for teacher, teacher_files, student in facts.teachers_with_files():
        if teacher.by_bytes:
            continue
        if (teachers_stops := teacher_files.summary.stop_ids) != student.summary.stop_ids:
            stops = f"The student stops at ids {student.summary.stop_ids} and its teacher at {teachers_stops}"
            if not config.distillation.merge_stop_tokens:
                yield Caution(
                    f"{stops}, so the student is punished for stopping. Set distillation.merge_stop_tokens=true."
                )
            elif _seeks_modes(objective, teacher):
                yield Caution(
                    f"{stops}. Pure reverse KL barely teaches a student to stop; {LOSS}.loss_mode=mixed_kl does."
                )
        shared = min(teacher_files.summary.vocab_size, student.summary.vocab_size)
        last_stop = max([0, *teacher_files.summary.stop_ids, *student.summary.stop_ids])
        is_full = objective.divergence and objective.divergence.support == "full"
        if last_stop >= shared and is_full and objective.has_divergence_to(teacher):
            yield Refusal(
                f"{LOSS}.support=full compares the same ids on both sides, and only one of the student and "
                f"{teacher.model_path} has the stop id {last_stop}. Set {LOSS}.support=teacher_topk."
            )


def _seeks_modes(objective: Objective, teacher: Teacher) -> bool:
    if not objective.divergence:
        return not (objective.truncated_kl or objective.registered_loss)
    blend = as_kl_blend(objective.divergence.function_of(teacher).load())
    return blend is not None and blend.weight == 1


RULES = (
    placement_is_complete,
    self_teachers_know_more,
    pool_is_filled,
    dedicated_devices_fit,
    top_k_fits,
    stop_tokens_agree,
)
