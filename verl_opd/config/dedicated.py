"""How a dedicated teacher's engine is laid out on its devices."""

import copy

from omegaconf import DictConfig, open_dict

from verl_opd.config.teachers import Teacher

MEGATRON_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


def section_for(teacher: Teacher, section: DictConfig) -> DictConfig:
    """`actor_rollout_ref` as the teacher's process sees it. A teacher is laid out like the `actor` beside it."""
    if not teacher.placement.is_dedicated:
        return section
    section = copy.deepcopy(section)
    with open_dict(section):
        actor, ref = section.actor, section.ref
        if "megatron" in actor:
            actor.megatron.update({key: ref.megatron[key] for key in MEGATRON_SIZES})
            actor.megatron.virtual_pipeline_model_parallel_size = None  # it only evens out a backward pass
            ref.megatron.param_offload = False
        else:
            actor.ulysses_sequence_parallel_size = actor.fsdp_config.ulysses_sequence_parallel_size = 1
    return section


def dedicated_devices(config: DictConfig) -> int:
    return int(config.distillation.nnodes * config.distillation.n_gpus_per_node)
