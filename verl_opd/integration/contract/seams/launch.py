"""What the launch, the guards, our entries in verl's registries and the CPU platform lean on."""

from verl_opd.integration.contract.clauses import ON_CPU, ON_VLLM, Clause
from verl_opd.integration.contract.kinds import Habit, Seam, habits, names

_LOADS_PLUGINS = Habit("verl", "'verl.plugins'", "loads plugins")
_HOOKS: list[Seam] = [
    _LOADS_PLUGINS,
    *names("verl.trainer.main_ppo", "run_ppo(config, task_runner_class) validate_config"),
    *habits(
        "verl.trainer.main_ppo",
        {
            "validate_config()": "lets the guards run before Ray",
            "run_ppo(_)": "starts the run",
            "ray.init()": "starts Ray",
            "from verl.trainer.ppo.v1 import get_trainer_cls": "asks for a trainer once we have offered ours",
            "get_trainer_cls(_.trainer.v1.trainer_mode)": "chooses the trainer",
            "_.get('agent_loop_manager_class')": "chooses the manager of the agent workers",
        },
    ),
    *names("verl.utils.config", "validate_config(config, use_reference_policy, use_critic)"),
    *names("verl.trainer.ppo.v1", "get_trainer_cls(name)"),
]
_REGISTRIES: list[Seam] = [
    *names(
        "verl.trainer.ppo.core_algos",
        """ADV_ESTIMATOR_REGISTRY POLICY_LOSS_REGISTRY register_adv_est(name_or_enum)
        compute_grpo_outcome_advantage(token_level_rewards, response_mask, index, *, norm_adv_by_std_in_grpo)""",
    ),
    *names(
        "verl.trainer.distillation.losses",
        """DISTILLATION_SETTINGS_REGISTRY register_distillation_loss(loss_settings)
        DistillationLossSettings.names DistillationLossSettings.use_topk""",
    ),
    *names("verl.utils.import_utils", "import_external_libs(external_libs)"),
]
_CONFIG_CLASSES: list[Seam] = [
    *names("verl.trainer.config", "AlgoConfig"),
    *names("verl.utils.config", "omega_conf_to_dataclass(config)"),
    *names("verl.workers.config", "HFModelConfig AgentLoopConfig.agent_loop_manager_class"),
    *names(
        "verl.workers.config.distillation",
        "DistillationConfig.__post_init__() DistillationConfig.teacher_models DistillationLossConfig.loss_settings",
    ),
    *names(
        "verl.workers.config.distillation:DistillationTeacherModelConfig",
        """inference key num_replicas per_replica_world_size world_size
        validate_and_prepare_for_distillation(use_topk, topk)""",
    ),
]
_GUARDS: list[Seam] = [
    *names(
        "verl.trainer.ppo.utils",
        "need_critic(config) create_rl_dataset(data_paths, data_config, tokenizer, processor, is_train, max_samples)",
    ),
    *names("verl.trainer.ppo.reward", "get_custom_reward_fn(config)"),
    Habit("verl.trainer.ppo.reward", "partial(_, _, _)", "binds a reward function and its options, which we read back"),
    *names("verl.utils.fs", "copy_to_local(src)"),
    *names("verl.utils.reward_score", "default_compute_score(data_source, solution_str, ground_truth)"),
    *names("verl.utils.tracking", "Tracking.supported_backend"),
]
_CLUSTER: list[Seam] = [
    *names("verl.plugin.platform", "get_platform()"),
    *names("verl.trainer.constants_ppo", "get_ppo_ray_runtime_env(config)"),
    *names("verl.single_controller.ray.base", "placement_group RayResourcePool.get_placement_groups(*, device_name)"),
    *names("verl.utils.device", "get_device_name()"),
    *names(
        "verl.single_controller.ray.base:ResourcePoolManager",
        "create_resource_pool() resource_pool_dict resource_pool_spec",
    ),
    *habits(
        "verl.single_controller.ray.base",
        {
            "{'CPU': self.max_colocate_count}": "counts the CPUs for a device",
            "placement_group(bundles=_)": "reserves devices",
        },
    ),
]
_CPU_PLATFORM: list[Seam] = [
    _LOADS_PLUGINS,
    *names("verl.plugin.platform.platform_base", "PlatformBase"),
    *names("verl.plugin.platform.platform_manager", "PlatformRegistry.register(*, platform)"),
    *names("verl.utils.distributed", "initialize_global_process_group_ray(timeout_second, backend)"),
    *names("verl.workers.engine.base", "EngineRegistry.register(*, model_type, backend, device)"),
    *names("verl.workers.engine.fsdp.transformer_impl", "CPUOffloadPolicy FSDPEngineWithLMHead.initialize()"),
]
_VLLM_CONTEXT = Habit(
    "verl.workers.rollout.vllm_rollout.vllm_async_server",
    "self.config.max_model_len > _",
    "refuses a context beyond the model's, as the guards expect",
)
CLAUSES = (
    Clause([*_HOOKS, *_REGISTRIES, *_CONFIG_CLASSES, *_GUARDS, *_CLUSTER]),
    Clause(_CPU_PLATFORM, ON_CPU),
    Clause([_VLLM_CONTEXT], ON_VLLM),
)
