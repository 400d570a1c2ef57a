"""Refuses batches and models that cannot be divided among the devices."""

from typing import Any

from verl_opd.guards.facts import Facts
from verl_opd.guards.findings import ACTOR, ROLLOUT, Findings, Refusal
from verl_opd.settings import is_megatron
from verl_opd.settings.passes import data_parallel_size, micro_batch_group, model_parallel_size, trains_on_whole_batches
from verl_opd.settings.teachers import teachers_of

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_UNEVEN_STAGES = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "pipeline_model_parallel_layout",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def rollout_servers_fit(config: Any, facts: Facts) -> Findings:
    rollout, trainer = config.actor_rollout_ref.rollout, config.trainer
    server = rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    pools = {"the trainer's": trainer}
    if trainer.v1.trainer_mode == "separate_async":
        pools = (pools if config.actor_rollout_ref.hybrid_engine else {}) | {"the rollout pool's": rollout}
        if rollout.nnodes < 1:
            yield Refusal(
                f"separate_async needs rollout GPUs of its own. Set {ROLLOUT}.nnodes=1 and {ROLLOUT}.n_gpus_per_node."
            )
    for owner, pool in pools.items():
        if (devices := pool.nnodes * pool.n_gpus_per_node) % server:
            yield Refusal(
                f"{ROLLOUT}.tensor_model_parallel_size makes servers of {server} devices, "
                f"which does not divide {owner} {devices}. Set it to 1."
            )


def batches_divide(config: Any, facts: Facts) -> Findings:
    actor, rollout, trainer = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout, config.trainer
    prompts, mini_batch, ranks = config.data.train_batch_size, actor.ppo_mini_batch_size, data_parallel_size(config)
    devices = trainer.nnodes * trainer.n_gpus_per_node
    if devices % model_parallel_size(config):
        yield Refusal(
            f"trainer.n_gpus_per_node × trainer.nnodes is {devices}, and the parallel sizes under {ACTOR} need a "
            f"multiple of {model_parallel_size(config)}. Lower them, or raise trainer.n_gpus_per_node."
        )
        return
    if not actor.use_dynamic_bsz and not actor.ppo_micro_batch_size_per_gpu:
        yield Refusal(f"{ACTOR}.use_dynamic_bsz=false needs a size. Set {ACTOR}.ppo_micro_batch_size_per_gpu=1.")
    updates = trainer.v1.separate_async.parameter_sync_step
    if trainer.v1.trainer_mode == "separate_async" and prompts != updates * mini_batch:
        remedy = f"{ACTOR}.ppo_mini_batch_size={prompts // updates}"
        yield Refusal(
            f"separate_async needs data.train_batch_size={prompts} to be "
            f"trainer.v1.separate_async.parameter_sync_step={updates} × {ACTOR}.ppo_mini_batch_size={mini_batch}. "
            f"Set {f'data.train_batch_size={updates * mini_batch}' if prompts % updates else remedy}."
        )
    # One update is padded to whatever the ranks need. Several are not: padding would shift rows between them.
    if trains_on_whole_batches(config):
        return
    micro_batch = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu or 1
    share, uneven = divmod(mini_batch * rollout.n, ranks)
    if prompts % mini_batch:
        yield Refusal(
            f"{ACTOR}.ppo_mini_batch_size={mini_batch} does not divide data.train_batch_size={prompts}. "
            f"Set it to {prompts}, or a divisor."
        )
    elif uneven:
        yield Refusal(
            f"{ACTOR}.ppo_mini_batch_size={mini_batch} × {rollout.n} samples cannot be shared by {ranks} ranks. "
            f"Set it to a multiple of {ranks}."
        )
    elif share % micro_batch:
        yield Refusal(
            f"{ACTOR}.ppo_micro_batch_size_per_gpu={micro_batch} does not divide a rank's {share} sequences. "
            f"Set it to a divisor, or {ACTOR}.use_dynamic_bsz=true."
        )
    elif share // micro_batch % (group := micro_batch_group(actor)):
        yield Refusal(
            f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size takes micro-batches in groups of {group}, and a "
            f"rank has {share} sequences. Set {ACTOR}.ppo_mini_batch_size to a multiple of "
            f"{group * micro_batch * ranks}."
        )


def teachers_fit_megatron(config: Any, facts: Facts) -> Findings:
    """A colocated teacher shares the student's process groups."""
    if not is_megatron(config):
        return
    layout = config.actor_rollout_ref.actor.megatron
    for teacher in teachers_of(config):
        if teacher.placement != "colocated" or teacher.name not in facts.teachers:
            continue
        model, remedy = facts.teachers[teacher.name].text_config, f"or set {teacher.setting('placement')}=pool."
        stages = layout.pipeline_model_parallel_size * (layout.virtual_pipeline_model_parallel_size or 1)
        experts = max(getattr(model, name, 0) or 0 for name in _EXPERT_COUNTS)
        splits = [
            ("tensor_model_parallel_size", layout.tensor_model_parallel_size, model.num_attention_heads, "heads"),
            (
                "expert_model_parallel_size",
                layout.expert_model_parallel_size,
                experts or 1,
                "experts" if experts else "MLP",
            ),
        ]
        overrides = config.actor_rollout_ref.ref.megatron.override_transformer_config
        if not any(overrides.get(key) for key in _UNEVEN_STAGES):
            splits.append(("pipeline_model_parallel_size", stages, model.num_hidden_layers, "layers"))
        elif facts.student and facts.student.text_config.num_hidden_layers != model.num_hidden_layers:
            yield Refusal(
                f"{ACTOR}.megatron.override_transformer_config divides the student's layers among the stages, and "
                f"{teacher.model_path} has {model.num_hidden_layers}. Split them evenly, {remedy}"
            )
        for key, parts, count, what in splits:
            if count % parts:
                yield Refusal(
                    f"{ACTOR}.megatron.{key} splits the teacher {teacher.model_path} too, but {parts} does not divide "
                    f"its {count} {what}. Lower it, {remedy}"
                )


RULES = (rollout_servers_fit, batches_divide, teachers_fit_megatron)
