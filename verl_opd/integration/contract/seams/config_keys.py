"""The keys of verl's config that we read, or set for verl to read. Hydra would let us set one that nothing reads."""

from verl_opd.integration.contract.clauses import ON_MEGATRON, Clause
from verl_opd.integration.contract.kinds import FSDP_DEFAULTS, MEGATRON_DEFAULTS, Key

_OF_EVERY_RUN = {
    "actor_rollout_ref.actor": """
        calculate_sum_pi_squared checkpoint.load_contents checkpoint.save_contents clip_ratio clip_ratio_c
        entropy_coeff kl_loss_coef kl_loss_type loss_agg_mode loss_scale_factor optim.betas optim.clip_grad optim.lr
        optim.lr_warmup_steps optim.override_optimizer_config optim.weight_decay policy_loss.loss_mode ppo_epochs
        ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu ppo_mini_batch_size strategy use_dynamic_bsz
        use_kl_loss use_torch_compile
    """,
    "actor_rollout_ref": "hybrid_engine ref.log_prob_max_token_len_per_gpu",
    "actor_rollout_ref.model": """
        custom_chat_template enable_gradient_checkpointing external_lib hf_config_path lora.adapter_path lora.dropout
        lora.merge lora.rank lora_adapter_path lora_alpha lora_rank mtp.enable mtp.enable_train override_config path
        target_modules tokenizer_path trust_remote_code use_fused_kernels use_remove_padding
    """,
    "actor_rollout_ref.rollout": """
        agent.agent_loop_config_path agent.default_agent_loop agent.num_workers
        calculate_log_probs checkpoint_engine.backend data_parallel_size disaggregation.enabled dtype
        enable_rollout_routing_replay expert_parallel_size free_cache_engine gpu_memory_utilization ignore_eos
        load_format logprobs_mode max_model_len max_num_seqs mtp multi_turn.enable n n_gpus_per_node name nnodes
        pipeline_model_parallel_size prompt_length quantization response_length seed temperature
        tensor_model_parallel_size top_k top_p val_kwargs.do_sample val_kwargs.n val_kwargs.temperature
        val_kwargs.top_p
    """,
    "algorithm": """
        adv_estimator gamma kl_ctrl.kl_coef kl_penalty lam rollout_correction.bypass_mode
        rollout_correction.rollout_is rollout_correction.rollout_is_batch_normalize rollout_correction.rollout_rs
        use_kl_in_reward
    """,
    "critic": "checkpoint.load_contents enable",
    "data": """
        apply_chat_template_kwargs audio_key custom_cls.path dataloader_num_workers filter_overlong_prompts
        filter_overlong_prompts_workers gen_batch_size image_key max_prompt_length max_response_length prompt_key
        reward_fn_key seed shuffle train_batch_size train_files train_max_samples val_files val_max_samples video_key
    """,
    "distillation": """
        distillation_loss.distillation_loss_coef distillation_loss.log_prob_min_clamp distillation_loss.loss_max_clamp
        distillation_loss.loss_mode distillation_loss.policy_loss_mode distillation_loss.topk
        distillation_loss.use_policy_gradient distillation_loss.use_task_rewards enabled n_gpus_per_node nnodes
        teacher_key
    """,
    "distillation.teacher_models.teacher_model": """
        inference.max_model_len inference.name inference.prompt_length inference.response_length
        inference.tensor_model_parallel_size model_path
    """,
    "reward": """
        custom_reward_function.name custom_reward_function.path num_workers reward_manager.module.path
        reward_manager.name reward_manager.source reward_model.enable reward_model.enable_resource_pool
        reward_model.model_path sandbox_fusion.url
    """,
    "trainer": """
        default_local_dir device experiment_name logger max_actor_ckpt_to_keep n_gpus_per_node nnodes project_name
        resume_from_path resume_mode save_freq test_freq total_epochs total_training_steps
        v1.sampler.max_off_policy_threshold v1.separate_async.parameter_sync_step v1.trainer_mode val_before_train
        val_only
    """,
    "transfer_queue": "backend.SimpleStorage.num_data_storage_units enable",
    "ray_kwargs": "ray_init.num_cpus",
}
_OF_FSDP = {
    "actor_rollout_ref.actor.fsdp_config": """
        fsdp_size model_dtype offload_policy optimizer_offload param_offload reshard_after_forward seed
        ulysses_sequence_parallel_size use_torch_compile
    """,
    "actor_rollout_ref.actor": "ulysses_sequence_parallel_size",
    "actor_rollout_ref": "ref.fsdp_config.model_dtype ref.fsdp_config.use_torch_compile",
}
_OF_MEGATRON = {
    "actor_rollout_ref.actor.megatron": """
        context_parallel_size override_transformer_config.recompute_granularity
        override_transformer_config.recompute_method override_transformer_config.recompute_num_layers
        pipeline_model_parallel_size router_replay.mode tensor_model_parallel_size use_dist_checkpointing
        vanilla_mbridge virtual_pipeline_model_parallel_size
    """,
    "actor_rollout_ref.actor": """
        optim.lr_decay_steps optim.use_checkpoint_opt_param_scheduler optim.use_layer_wise_distributed_optimizer
    """,
    "actor_rollout_ref": "ref.megatron.param_offload ref.megatron.vanilla_mbridge",
}


def _keys(groups: dict[str, str], file: str) -> list[Key]:
    return [Key(f"{group}.{name}", file) for group, listed in groups.items() for name in listed.split()]


CLAUSES = (
    Clause([*_keys(_OF_EVERY_RUN, FSDP_DEFAULTS), *_keys(_OF_FSDP, FSDP_DEFAULTS)]),
    Clause(_keys(_OF_MEGATRON, MEGATRON_DEFAULTS), ON_MEGATRON),
)
