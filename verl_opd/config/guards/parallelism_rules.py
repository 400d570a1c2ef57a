"""Refuses batches and rollout servers that cannot be divided among the devices."""

from omegaconf import DictConfig

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, ROLLOUT, Findings, Refusal
from verl_opd.config.passes import data_parallel_size, micro_batch_group, model_parallel_size, trains_on_whole_batches


def rollout_servers_fit(config: DictConfig, facts: Facts) -> Findings:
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


def batches_divide(config: DictConfig, facts: Facts) -> Findings:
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


RULES = (rollout_servers_fit, batches_divide)
