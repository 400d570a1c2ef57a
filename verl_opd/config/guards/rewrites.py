"""Settings that the guards change, because the result is the same or the intent is plain. The plan lists each."""

import json

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, ROLLOUT, Findings, Refusal, Rewrite
from verl_opd.config.lookups import OPENENV_LOOP, is_on_cpu, uses_openenv
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.objective import objective_of
from verl_opd.config.passes import corrects_rollouts, sequence_shards
from verl_opd.config.teachers import is_filled_in, teachers_of
from verl_opd.objectives.needs import Input


def no_reference_at_zero_kl(config: DictConfig, facts: Facts) -> Findings:
    if config.actor_rollout_ref.actor.kl_loss_coef == 0:
        yield Rewrite(f"{ACTOR}.use_kl_loss", False, "its coefficient is 0")
    if config.algorithm.kl_ctrl.kl_coef == 0:
        yield Rewrite("algorithm.use_kl_in_reward", False, "its coefficient is 0")


def needed_teacher_is_turned_on(config: DictConfig, facts: Facts) -> Findings:
    """`dr_grpo` is the one preset that leaves it off."""
    distillation, need = config.distillation, objective_of(config).need_of(Input.TEACHER_SCORES)
    if config.verl_opd.preset == "dr_grpo" and need and any(map(is_filled_in, distillation.teacher_models.values())):
        yield Rewrite("distillation.enabled", True, str(need))


def task_rewards_get_an_estimator(config: DictConfig, facts: Facts) -> Findings:
    if config.algorithm.adv_estimator == "opd" and config.distillation.distillation_loss.use_task_rewards:
        estimator = "opd_grpo" if objective_of(config).teacher_term else "grpo"
        yield Rewrite("algorithm.adv_estimator", estimator, "opd reads no rewards, and use_task_rewards=true")


def unread_loss_settings(config: DictConfig, facts: Facts) -> Findings:
    objective = objective_of(config)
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
    if not any(teacher.placement.in_pool for teacher in teachers_of(config)):
        yield Rewrite("distillation.nnodes", 0, "no teacher runs in the pool")
    elif config.distillation.nnodes == 0:
        # `auto` would turn into `pool` with it.
        for teacher in teachers_of(config):
            yield Rewrite(teacher.setting("placement"), teacher.placement.name, None)
        yield Rewrite("distillation.nnodes", 1, "placement=pool needs devices")


def standalone_rollouts(config: DictConfig, facts: Facts) -> Findings:
    rollout = config.actor_rollout_ref.rollout
    if config.trainer.v1.trainer_mode != "separate_async":
        return
    updates, rest = divmod(config.data.train_batch_size, config.actor_rollout_ref.actor.ppo_mini_batch_size)
    if config.trainer.v1.separate_async.parameter_sync_step == 1 and updates and not rest:
        yield Rewrite("trainer.v1.separate_async.parameter_sync_step", updates, "one update for each mini-batch")
    if is_on_cpu(config) and rollout.nnodes == 0:
        yield Rewrite(f"{ROLLOUT}.nnodes", 1, "separate_async needs rollout servers of their own")
    if not is_on_cpu(config) and rollout.checkpoint_engine.backend == "naive":
        yield Rewrite(f"{ROLLOUT}.checkpoint_engine.backend", "nccl", "weights must reach other GPUs")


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
    if data.shuffle and data.seed is None and (data.train_max_samples or 0) > 0:
        yield Rewrite("data.seed", 0, "a resume must draw the same data.train_max_samples prompts")


def val_only_validates(config: DictConfig, facts: Facts) -> Findings:
    if config.trainer.val_only:
        yield Rewrite("trainer.val_before_train", True, "verl would ignore trainer.val_only, and train")


BEFORE_READING = (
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
    no_validation_without_data,
    best_checkpoints_are_saved,
    saves_are_whole,
    sampled_prompts_stay_the_same,
    val_only_validates,
)


def student_gets_a_chat_template(config: DictConfig, facts: Facts) -> Findings:
    student, template = facts.student, config.actor_rollout_ref.model.custom_chat_template
    if not student:
        return
    lenders = [each for each in teachers_of(config) if getattr(facts.teachers.get(each.name), "chat_template", None)]
    lender = min(lenders, key=lambda teacher: teacher.by_bytes, default=None)
    if not (template or student.chat_template):
        if lender is None:
            if len(facts.teachers) == len(teachers_of(config)):
                yield Refusal(
                    f"{MODEL}.path has no chat template, and no teacher can lend one. "
                    f"Set {MODEL}.custom_chat_template, or {MODEL}.tokenizer_path to an instruct model."
                )
            return
        template = _with_lenders_tokens(facts.teachers[lender.name], student)
        why = "the student has no chat template, so it uses the teacher's"
        # In a config, "${" would start an interpolation.
        key, value = (
            ("tokenizer_path", lender.model_path) if "${" in str(template) else ("custom_chat_template", template)
        )
        if key == "tokenizer_path" and lender.by_bytes:
            yield Refusal(
                f"{MODEL}.path has no chat template, and its teacher's cannot be lent. "
                f"Set {MODEL}.custom_chat_template."
            )
            return
        yield Rewrite(f"{MODEL}.{key}", value, why)
    if template:
        (student.processor or student.tokenizer).chat_template = student.tokenizer.chat_template = template


def _with_lenders_tokens(lender: ModelFiles, student: ModelFiles) -> str:
    """A template's `eos_token` and the like are those of whichever tokenizer renders it."""
    template, own = str(lender.chat_template), student.tokenizer.special_tokens_map
    theirs = dict.fromkeys(own, "") | lender.tokenizer.special_tokens_map
    differing = {name: token for name, token in theirs.items() if name in template and token != own.get(name)}
    settings = (f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}" for name, token in differing.items())
    # Jinja drops a line break that follows a tag, and the template may begin with one.
    return "".join(f"{setting}\n" for setting in settings) + template


def no_idle_reward_workers(config: DictConfig, facts: Facts) -> Findings:
    reward = config.reward
    own_scorer = reward.custom_reward_function.path or reward.reward_model.enable
    unanswered = len(facts.tables) == 2 and not any(
        "reward_model" in table.column_names for table in facts.tables.values()
    )
    if unanswered and not own_scorer and (uses_openenv(config) or not objective_of(config).task_rewards):
        yield Rewrite("reward.num_workers", 0, "there are no answers to check")
