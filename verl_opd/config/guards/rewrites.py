"""Settings that the guards change, because the result is the same or the intent is plain. The plan lists each."""

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, ROLLOUT, Findings, Refusal, Rewrite
from verl_opd.config.lookups import OPENENV_LOOP, RAY_WEIGHT_TRANSPORT, TRANSFORMERS_ROLLOUT, is_on_cpu, uses_openenv
from verl_opd.config.objective import Objective, describe_objective
from verl_opd.config.passes import corrects_rollouts, sequence_shards
from verl_opd.config.teachers import entries_in_use, is_filled_in, placement_of, setting_of
from verl_opd.config.wording import as_literal
from verl_opd.objectives.needs import Input


def _objective_so_far(config: DictConfig, facts: Facts) -> Objective:
    return describe_objective(config, facts.registered_loss)


def trial_gets_a_folder(config: DictConfig, facts: Facts) -> Findings:
    if trial := config.verl_opd.trial:
        yield Rewrite("trainer.default_local_dir", as_literal(f"{config.trainer.default_local_dir}/{trial}"), None)
        yield Rewrite("trainer.experiment_name", as_literal(f"{config.trainer.experiment_name}_{trial}"), None)


def no_reference_at_zero_kl(config: DictConfig, facts: Facts) -> Findings:
    if config.actor_rollout_ref.actor.kl_loss_coef == 0:
        yield Rewrite(f"{ACTOR}.use_kl_loss", False, "its coefficient is 0")
    if config.algorithm.kl_ctrl.kl_coef == 0:
        yield Rewrite("algorithm.use_kl_in_reward", False, "its coefficient is 0")


def needed_teacher_is_turned_on(config: DictConfig, facts: Facts) -> Findings:
    """`dr_grpo` is the one preset that leaves it off."""
    distillation, need = config.distillation, _objective_so_far(config, facts).need_of(Input.TEACHER_SCORES)
    if config.verl_opd.preset == "dr_grpo" and need and any(map(is_filled_in, distillation.teacher_models.values())):
        yield Rewrite("distillation.enabled", True, str(need))


def task_rewards_get_an_estimator(config: DictConfig, facts: Facts) -> Findings:
    if config.algorithm.adv_estimator == "opd" and config.distillation.distillation_loss.use_task_rewards:
        estimator = "opd_grpo" if _objective_so_far(config, facts).teacher_term else "grpo"
        yield Rewrite("algorithm.adv_estimator", estimator, "opd reads no rewards, and use_task_rewards=true")


def unread_loss_settings(config: DictConfig, facts: Facts) -> Findings:
    objective = _objective_so_far(config, facts)
    if objective.divergence:
        yield Rewrite(f"{LOSS}.log_prob_min_clamp", None, f"{objective.loss_mode} does not read it")
    if objective.follows_verl and not (objective.has_policy_loss or objective.token_loss):
        yield Rewrite(f"{LOSS}.distillation_loss_coef", 1.0, "verl's modes apply it only beside a policy loss")


def no_fused_kernels(config: DictConfig, facts: Facts) -> Findings:
    yield Rewrite(f"{MODEL}.use_fused_kernels", False, "they give no top k, and logit_free saves the same memory")


def sampler_log_probs_when_read(config: DictConfig, facts: Facts) -> Findings:
    if corrects_rollouts(config) or config.algorithm.rollout_correction.bypass_mode:
        yield Rewrite(f"{ROLLOUT}.calculate_log_probs", True, "the rollout correction reads them")


def micro_batches_fit(config: DictConfig, facts: Facts) -> Findings:
    section = config.actor_rollout_ref
    actor, longest = section.actor, section.rollout.prompt_length + section.rollout.response_length
    if actor.use_dynamic_bsz:
        width = sequence_shards(actor)
        for name, key in (("actor", "ppo"), ("rollout", "log_prob"), ("ref", "log_prob")):
            if section[name][f"{key}_max_token_len_per_gpu"] * width < longest:
                why = "the longest sequence must fit one micro-batch"
                yield Rewrite(f"actor_rollout_ref.{name}.{key}_max_token_len_per_gpu", -(-longest // width), why)
    elif size := actor.ppo_micro_batch_size_per_gpu:
        for name in ("rollout", "ref"):
            if section[name].log_prob_micro_batch_size_per_gpu is None:
                yield Rewrite(f"actor_rollout_ref.{name}.log_prob_micro_batch_size_per_gpu", size, "as in the update")


def pool_matches_teachers(config: DictConfig, facts: Facts) -> Findings:
    entries, nodes = entries_in_use(config), config.distillation.nnodes
    is_taken = any(placement_of(entry, nodes).is_dedicated for entry in entries.values())
    placements = {name: placement_of(entry, 0 if is_taken else nodes) for name, entry in entries.items()}
    if not (owner := next((each for each in placements.values() if each.has_devices), None)):
        yield Rewrite("distillation.nnodes", 0, "no teacher runs in the pool")
        return
    if is_taken or not nodes:  # `auto` would be taken for `pool`
        for name, placement in placements.items():
            yield Rewrite(setting_of(name, "placement"), placement.name, None)
    if not nodes:
        yield Rewrite("distillation.nnodes", 1, f"placement={owner.name} needs devices")


def standalone_rollouts(config: DictConfig, facts: Facts) -> Findings:
    rollout = config.actor_rollout_ref.rollout
    if config.trainer.v1.trainer_mode != "separate_async":
        return
    updates, rest = divmod(config.data.train_batch_size, config.actor_rollout_ref.actor.ppo_mini_batch_size)
    if config.trainer.v1.separate_async.parameter_sync_step == 1 and updates and not rest:
        yield Rewrite("trainer.v1.separate_async.parameter_sync_step", updates, "one update for each mini-batch")
    if is_on_cpu(config) and rollout.nnodes == 0:
        yield Rewrite(f"{ROLLOUT}.nnodes", 1, "separate_async needs rollout servers of their own")
    transport, is_unset = f"{ROLLOUT}.checkpoint_engine.backend", rollout.checkpoint_engine.backend == "naive"
    if is_on_cpu(config) or (is_unset and rollout.name == TRANSFORMERS_ROLLOUT):
        yield Rewrite(transport, RAY_WEIGHT_TRANSPORT, None)
    elif is_unset:
        yield Rewrite(transport, "nccl", "weights must reach other GPUs")


def environment_loop(config: DictConfig, facts: Facts) -> Findings:
    if uses_openenv(config):
        yield Rewrite(f"{ROLLOUT}.agent.default_agent_loop", OPENENV_LOOP, None)
        if config.actor_rollout_ref.rollout.agent.num_workers > config.openenv.max_sessions:
            yield Rewrite(f"{ROLLOUT}.agent.num_workers", config.openenv.max_sessions, "each worker needs a session")


def deadline_outlasts_time_outs(config: DictConfig, facts: Facts) -> Findings:
    """Whoever allows one request longer than the default deadline expects it to take that long."""
    longest = max(config.distillation.teacher_requests.timeout, config.openenv.timeout)
    if config.trainer.max_outage_seconds == base_defaults()["trainer"]["max_outage_seconds"] < 2 * longest:
        yield Rewrite("trainer.max_outage_seconds", 2 * longest, "twice the time-out of one request")


def no_validation_without_data(config: DictConfig, facts: Facts) -> Findings:
    trainer = config.trainer
    if config.data.val_files or not config.data.train_files:
        return
    if trainer.test_freq > 0 or trainer.val_only:
        yield Refusal(
            "trainer.test_freq or trainer.val_only asks for validation, but data.val_files is not set. Set it."
        )
    yield Rewrite("trainer.val_before_train", False, "data.val_files is not set")
    # verl builds a validation set whether it validates or not.
    yield Rewrite("data.val_files", config.data.train_files, None)
    yield Rewrite("data.val_max_samples", config.data.train_batch_size, None)


def best_checkpoints_are_saved(config: DictConfig, facts: Facts) -> Findings:
    trainer = config.trainer
    if (
        trainer.keep_best.count
        and trainer.test_freq > 0
        and (trainer.save_freq <= 0 or trainer.test_freq % trainer.save_freq)
    ):
        yield Rewrite("trainer.save_freq", trainer.test_freq, "keep_best chooses among validated checkpoints")


def saves_are_whole(config: DictConfig, facts: Facts) -> Findings:
    for role in (ACTOR, "critic"):
        if OmegaConf.select(config, f"{role}.checkpoint.async_save"):
            yield Rewrite(f"{role}.checkpoint.async_save", False, "verl never completes such a save")


def sampled_prompts_stay_the_same(config: DictConfig, facts: Facts) -> Findings:
    data = config.data
    drawn = [f"data.{key}" for key in ("train_max_samples", "val_max_samples") if (data[key] or 0) > 0]
    if data.shuffle and data.seed is None and drawn:
        yield Rewrite("data.seed", 0, f"every launch must draw the same {' and '.join(drawn)} prompts")


def val_only_validates(config: DictConfig, facts: Facts) -> Findings:
    if config.trainer.val_only:
        yield Rewrite("trainer.val_before_train", True, "verl would ignore trainer.val_only, and train")


FROM_THE_CONFIG_ALONE = (
    trial_gets_a_folder,
    no_reference_at_zero_kl,
    needed_teacher_is_turned_on,
    task_rewards_get_an_estimator,
    unread_loss_settings,
    no_fused_kernels,
    sampler_log_probs_when_read,
    micro_batches_fit,
    pool_matches_teachers,
    standalone_rollouts,
    environment_loop,
    deadline_outlasts_time_outs,
    sampled_prompts_stay_the_same,
    no_validation_without_data,
    best_checkpoints_are_saved,
    saves_are_whole,
    val_only_validates,
)


def no_idle_reward_workers(config: DictConfig, facts: Facts) -> Findings:
    reward = config.reward
    custom_scorer = reward.custom_reward_function.path or reward.reward_model.enable
    unanswered = len(facts.tables) == 2 and not any(
        "reward_model" in table.column_names for table in facts.tables.values()
    )
    if unanswered and not custom_scorer and (uses_openenv(config) or not facts.objective.uses_rewards):
        yield Rewrite("reward.num_workers", 0, "there are no answers to check")
