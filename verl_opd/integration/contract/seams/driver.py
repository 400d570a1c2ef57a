"""What our trainers lean on."""

from verl_opd.config.lookups import TRAINER_MODES
from verl_opd.integration.contract.clauses import ASYNC, Clause
from verl_opd.integration.contract.kinds import Either, Habit, Seam, habits, names

_TRAINER, _BUFFER = "verl.trainer.ppo.v1.trainer_base", "verl.trainer.ppo.v1.replay_buffer"
_SEPARATE = "verl.trainer.ppo.v1.trainer_separate_async"

# We override each of these, so verl must also go on calling it.
_EVENTS = names(
    f"{_TRAINER}:PPOTrainer",
    """_init_resource_pool_mgr() _add_batch_to_generate() _balance_batch(batch, metrics)
    _compute_old_log_prob(batch, metrics) _compute_advantage(batch, metrics) _update_actor(batch, metrics)
    _save_checkpoint() _validate() _val_metrics_update(data_sources, sample_uids, reward_extra_infos_dict, sample_turns)
    on_init_end() on_train_begin() on_step_begin() step(metrics, timing_raw) on_sample_end() on_step_end()""",
)
_LOOP: list[Seam] = [
    *_EVENTS,
    *(Habit(_TRAINER, f"self.{event.name.partition('.')[2]}()", "tells the run of that event") for event in _EVENTS),
    *names(
        _TRAINER,
        """get_trainer_cls(name) register_trainer(name) RewardLoopManager upsample_batch_to_divisible_size
        need_reference_policy(config)""",
    ),
    *names(
        f"{_TRAINER}:PPOTrainer",
        """__init__(config) init() fit(agent_loop_manager) actor_rollout_wg agent_loop_manager checkpoint_manager
        critic_wg distillation_config global_steps kl_ctrl_in_reward local_trigger_step logger replay_buffer
        reward_loop_manager role_worker_mapping steps_per_epoch timing_raw tokenizer total_training_steps
        train_dataloader train_dataset trainer_mode use_critic use_reference_policy use_teacher_policy val_dataset""",
    ),
    *habits(
        _TRAINER,
        {
            "self.reward_loop_manager = RewardLoopManager()": "starts the reward workers",
            "self.reward_loop_manager.compute_rm_score(_)": "asks a colocated reward model",
            "self.agent_loop_manager.generate_sequences(_)": "sends prompts",
            "self.replay_buffer.sample()": "takes finished rows",
            "upsample_batch_to_divisible_size(_, _, _)": "fills a batch up",
            "_.get('is_padding', False)": "leaves padding out of its metrics",
            "_.get('bypass_mode', False)": "reads at each step whether to recompute the old policy",
            "if self.use_reference_policy: ...": "reads at each step whether to run the reference",
            "need_reference_policy(_)": "makes room for a reference",
            "self.global_steps >= self.total_training_steps": "finds its last step",
            "{'training/global_step': _}": "marks a step's metrics",
            "self.logger.log(data=_)": "logs a step",
            "Tracking(config=_)": "hands the config to the loggers, whose secrets we hide",
        },
    ),
    *names(
        "verl.utils.tracking", "Tracking.__init__(*, project_name, experiment_name, config) Tracking.log(data, step)"
    ),
    *names(
        f"{_BUFFER}:ReplayBuffer",
        """sample(global_steps, partition_id, batch_size) poll_interval
        _wait_for_next_poll(partition_id, last_debug_time)""",
    ),
    Habit(_BUFFER, "self._wait_for_next_poll()", "lets us look for failures and signals while it waits"),
    *names(
        "verl.checkpoint_engine.base:CheckpointEngineManager",
        "update_weights(global_steps) abort_replicas() sleep_replicas() resume_generation_replicas()",
    ),
]
# The guards read what verl saves, and the run loads it.
_CHECKPOINTS: list[Seam] = [
    *habits(
        _TRAINER,
        {
            "self.config.trainer.resume_mode == 'disable'": "leaves the loading to us",
            "f'global_step_{self.global_steps}'": "names a checkpoint",
            "'actor'": "names the student's folder",
            "'data.pt'": "names the place in the data",
            "torch.save(self.train_dataloader.state_dict(), _)": "saves the place in the data",
            "'latest_checkpointed_iteration.txt'": "names the last checkpoint",
            "_.get('max_actor_ckpt_to_keep')": "reads at each save what to delete",
        },
    ),
    *habits(
        "verl.utils.checkpoint.fsdp_checkpoint_manager",
        {
            "'fsdp_config.json'": "stores the count of ranks",
            **{
                f"f'{part}_world_size_{{_}}_rank_{{_}}.pt'": "names a shard"
                for part in ("model", "optim", "extra_state")
            },
        },
    ),
]
_ADVANTAGES = "compute_advantage(data, adv_estimator, gamma, lam, *, config)"
_BATCHES: list[Seam] = [
    *names("verl.protocol", "DataProto.from_dict(tensors)"),
    *map(Either, *(names(f"verl.trainer.ppo.{module}", _ADVANTAGES) for module in ("ray_trainer", "trainer_utils"))),
    *names("verl.trainer.ppo.core_algos:AdaptiveKLController", "value update(current_kl, n_steps)"),
    *names("verl.trainer.ppo.padding_utils", "upsample_batch_to_divisible_size(batch, batch_multiple, eos_token_id)"),
    *names(
        "verl.trainer.ppo.rollout_corr_helper",
        """SAFETY_BOUND compute_offpolicy_metrics(old_log_prob, rollout_log_prob, response_mask)
        compute_rollout_correction_weights(log_ratio, response_mask, rollout_is, rollout_is_threshold,
        rollout_is_batch_normalize) compute_is_metrics(rollout_is_weights, raw_rollout_is_weights,
        log_ratio_for_metrics, response_mask, rollout_is, rollout_is_threshold, rollout_is_threshold_lower)
        compute_rollout_rejection_mask(log_ratio, response_mask, rollout_rs, rollout_rs_threshold)
        compute_rs_metrics(option_name, rs_statistic, response_mask, seq_valid_mask, *, level, per_sequence_values,
        rollout_rs_threshold, rollout_rs_threshold_lower, apply_lower_threshold)""",
    ),
    *names("verl.trainer.ppo.utils", "Role.Critic"),
    *names("verl.utils.debug", "marked_timer(name, timing_raw)"),
    *names("verl.utils.debug.metrics", "calculate_debug_metrics(data)"),
    Habit("verl.single_controller.base.decorator", "BatchData(_).chunk()", "splits a batch and its rows' ids alike"),
]
# We subclass all three in every run.
_MODES: list[Seam] = [
    Habit(f"verl.trainer.ppo.v1.trainer_{mode}", f"register_trainer('{mode}')", "offers that trainer")
    for mode in TRAINER_MODES
]
_PROMPTS_IN_FLIGHT: list[Seam] = [
    *names(
        f"{_BUFFER}:ReplayBuffer",
        "_sampleable_terminal_keys(partition_id, eviction_reasons) pending_keys running_keys prompt_global_steps",
    ),
    Habit(_BUFFER, "self._sampleable_terminal_keys(_, _)", "lets us keep given answers in their step"),
    *habits(
        _TRAINER,
        {
            "tq.save_checkpoint(os.path.join(_, 'transfer_queue'))": "saves the prompts in flight",
            "{'is_prompt': True, 'status': 'pending'}": "marks a prompt that is not yet answered",
            "_.get('status') in ('pending', 'running')": "sends such prompts again after a resume",
        },
    ),
    Habit("verl.trainer.ppo.v1.trainer_colocate_async", "_.num_warmup_batches", "leaves the first prompts to us"),
    Habit(_SEPARATE, "_.num_warmup_batches", "leaves the first prompts to us"),
    *names(f"{_SEPARATE}:PPOTrainerSeparateAsync", "standalone_checkpoint_manager current_mode switch_to_trainer()"),
    *names("verl.experimental.separation.engine_workers", "DetachActorWorker.save_model_to_cpu(n)"),
    Habit(
        "verl.experimental.separation.engine_workers",
        "from verl.utils.fsdp_utils import fsdp2_sharded_save_to_cpu, fsdp2_sharded_load_from_cpu",
        "takes our repaired snapshots",
    ),
]
CLAUSES = (Clause([*_LOOP, *_MODES, *_CHECKPOINTS, *_BATCHES]), Clause(_PROMPTS_IN_FLIGHT, ASYNC))
