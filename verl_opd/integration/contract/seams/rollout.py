"""What the agent workers, the rewards, the engines and the transformers rollout lean on."""

from verl_opd.integration.contract.clauses import ON_SGLANG, ON_TRANSFORMERS, ON_VLLM, Clause
from verl_opd.integration.contract.kinds import Either, Habit, Name, Seam, habits, names

_LOOPS, _QUEUED = "verl.experimental.agent_loop.agent_loop", "verl.trainer.ppo.v1.agent_loop_tq"
_SINGLE_TURN = "verl.experimental.agent_loop.single_turn_agent_loop"
_TOOL_LOOP = "verl.experimental.agent_loop.tool_agent_loop"
_REWARDS = "verl.experimental.reward_loop.reward_loop"
_SGLANG = "verl.workers.rollout.sglang_rollout.async_sglang_server"

_AGENT_WORKERS: list[Seam] = [
    *names(_LOOPS, "DictConfigWrap register(agent_name)"),
    *names(
        f"{_LOOPS}:AgentLoopWorker",
        """__init__(config, llm_client, teacher_client, reward_loop_worker_handles)
        _run_agent_loop(sampling_params, trajectory, *, agent_name, trace) _agent_loop_postprocess(output, validate)
        _compute_score(outputs, kwargs) _compute_position_ids(input_ids, attention_mask, multi_modal_inputs)
        dataset_cls distillation_enabled llm_client processor
        reward_loop_worker_handles rollout_config tokenizer tools""",
    ),
    *names(
        f"{_LOOPS}:AgentLoopOutput",
        """as_dict() prompt_ids response_ids response_mask response_logprobs routed_experts multi_modal_data
        mm_processor_kwargs reward_score num_turns metrics extra_fields""",
    ),
    *habits(
        _LOOPS,
        {
            "self._agent_loop_postprocess(_, _)": "hands over an episode's outputs",
            "_.reward_score is None and _": "leaves a scored episode as it is",
            "self.distillation_enabled and _": "asks no teacher once we have turned that off",
            "{'prompt_len': _}": "tells a reward worker where a prompt ends",
        },
    ),
    *names(
        _QUEUED,
        """AgentLoopWorkerTQ._agent_loop_postprocess(output, validate)
        AgentLoopManagerTQ.agent_loop_workers_class AgentLoopManagerTQ.agent_loop_workers""",
    ),
    *habits(
        _QUEUED,
        {
            "asyncio.create_task(self._run_agent_loop(_, session_id=_))": "starts a prompt's episodes together",
            "f'{_}_{session_id}_{_}'": "names a row by its prompt, episode and output",
            "_.as_dict()": "stores an output's fields",
        },
    ),
]
_AGENT_LOOPS: list[Seam] = [
    *names(
        f"{_LOOPS}:AgentLoopBase",
        """__init__(*, trainer_config, server_manager, tokenizer, processor, dataset_cls, data_config, hf_model_type)
        run(sampling_params) ct_build_initial_tokens(messages, tools) process_multi_modal_info(messages)
        apply_chat_template_kwargs continuous_token_builder mm_processor_kwargs rollout_config server_manager""",
    ),
    *names(_SINGLE_TURN, "SingleTurnAgentLoop"),
    Habit(_SINGLE_TURN, "self.ct_build_initial_tokens(_)", "makes its prompt"),
    Either(
        Name("verl.utils.tokenizer.continuous_token", "ContinuousTokenBuilder.supports_multimodal", ()),
        Name(_LOOPS, "AgentLoopBase.apply_chat_template", ("messages", "tools", "*", "images", "videos", "audios")),
    ),
    *names("verl.utils.tokenizer.continuous_token", "ContinuousTokenBuilder.build_initial_tokens(messages)"),
    *names("verl.utils", "hf_tokenizer(name_or_path, *, trust_remote_code) hf_processor(name_or_path)"),
    *names(f"{_TOOL_LOOP}:ToolAgentLoop", "_handle_processing_tools_state(agent_data) max_parallel_calls"),
    *names(f"{_TOOL_LOOP}:AgentData", "messages tool_calls"),
    *habits(
        _TOOL_LOOP,
        {
            "self._handle_processing_tools_state(_)": "calls the tools of a turn",
            "agent_data.messages.extend(_)": "keeps their results",
            "_.get('tool_selection')": "shows a row only some of the tools",
        },
    ),
]
_DATA: list[Seam] = [
    *names(
        "verl.utils.dataset.rl_dataset:RLHFDataset",
        """maybe_filter_out_long_prompts(dataframe) dataframe filter_overlong_prompts max_prompt_length num_workers
        tool_schemas prompt_key image_key video_key audio_key
        process_multi_modal_info(messages, image_patch_size, config)""",
    ),
    Habit("verl.utils.dataset.rl_dataset", "self.maybe_filter_out_long_prompts(_)", "drops long prompts"),
    Habit("verl.utils.dataset.rl_dataset", "dataframe.filter(_)", "tests each prompt's length"),
    Habit("verl.utils.dataset.rl_dataset", "traceback.print_exc()", "passes over a row that it cannot read"),
    *names("verl.utils.dataset.rl_dataset", "traceback get_dataset_class(data_config)"),
    *names(
        "verl.trainer.ppo.v1.trainer_base",
        "create_rl_dataset(data_paths, data_config, tokenizer, processor, *, is_train)",
    ),
    Habit("verl.trainer.ppo.v1.trainer_base", "create_rl_dataset(is_train=_)", "makes its data sets"),
]
_REWARD_WORKERS: list[Seam] = [
    *names(
        f"{_REWARDS}:RewardLoopWorker",
        "__init__(config, reward_router_address) compute_score(data) compute_score_batch(data) input_tokenizer "
        "reward_manager",
    ),
    *names(
        f"{_REWARDS}:RewardLoopManager",
        "__init__(config) compute_rm_score(data) reward_loop_workers reward_router_address",
    ),
    Habit(_REWARDS, "self.config.reward.num_workers", "starts none of its own workers when we ask for none"),
    *habits(
        "verl.experimental.reward_loop.reward_manager.limited",
        {"_['timeout'] = _": "marks a reward that took too long", "_['error'] = _": "marks a reward that failed"},
    ),
]
_ENGINES: list[Seam] = [
    *names(
        "verl.workers.rollout.llm_server",
        """LLMServerManager.create() LLMServerManager.get_client() LLMServerManager.get_replicas()
        LLMServerManager.global_load_balancer
        LLMServerClient.generate(request_id, *, prompt_ids, sampling_params, image_data, video_data, audio_data)""",
    ),
    *names(
        "verl.workers.rollout.replica",
        """TokenOutput.token_ids TokenOutput.log_probs TokenOutput.extra_fields
        RolloutReplica.servers RolloutReplica.workers RolloutReplica.resource_pool""",
    ),
]
# These are registered in every run, so a miss would fail a hook.
_BACKEND_REGISTRIES: list[Seam] = [
    *names("verl.workers.rollout.replica", "RolloutReplicaRegistry.register(name, loader)"),
    *names("verl.workers.rollout.utils", "ensure_async_iterator(iterable)"),
    *names("verl.workers.engine_workers", "get_rollout_class(rollout_name)"),
    *names(
        "verl.checkpoint_engine.base",
        """get_rollout_class(rollout_name) CheckpointEngineRegistry.register(backend)
        CheckpointEngine.prepare() CheckpointEngine.finalize() CheckpointEngine.init_process_group
        CheckpointEngine.build_topology(actor_wg_world_size, rollout_world_size, metadata)
        CheckpointEngine.send_weights(weights) CheckpointEngine.receive_weights()""",
    ),
]
_TRANSFORMERS_ROLLOUT: list[Seam] = [
    *names("verl.workers.rollout.replica", "RolloutMode.COLOCATED"),
    *names(
        "verl.workers.rollout.replica:RolloutReplica",
        "_server_handle _server_address launch_servers() init_colocated(resource_pool) name_suffix replica_rank",
    ),
    *names(
        "verl.workers.rollout.base:BaseRollout",
        "__init__(config, model_config, device_mesh) update_weights(weights) resume(tags) release()",
    ),
    *names("verl.utils.device", "set_expandable_segments(enable)"),
    *names("verl.utils.fsdp_utils", "normalize_peft_param_name(params)"),
    *habits(
        "verl.workers.engine_workers",
        {
            "self.rollout.resume(tags=['weights'])": "wakes an engine for its new weights",
            "self.rollout.resume(tags=['kv_cache'])": "wakes an engine for its work",
            "_(_, is_master=_, bucket_size=_)": "tells the trainer's ranks which one sends the weights",
        },
    ),
    Habit("verl.single_controller.ray.base", "_.start_bundle_index // _", "finds a part of a pool on its node"),
]
CLAUSES = (
    Clause([*_AGENT_WORKERS, *_AGENT_LOOPS, *_DATA, *_REWARD_WORKERS, *_ENGINES, *_BACKEND_REGISTRIES]),
    Clause(_TRANSFORMERS_ROLLOUT, ON_TRANSFORMERS),
    Clause(
        names(
            "verl.workers.rollout.vllm_rollout.utils",
            "extract_prompt_logprobs(output, num_prompt_logprobs, result_dict)",
        ),
        ON_VLLM,
    ),
    Clause(
        [
            Name(
                _SGLANG,
                "_extract_prompt_logprobs_sglang",
                ("*", "meta_info", "num_prompt_logprobs", "sequence_length", "result_dict"),
            ),
            Habit(_SGLANG, "_extract_prompt_logprobs_sglang(meta_info=_, result_dict=_)", "returns a teacher's scores"),
        ],
        ON_SGLANG,
    ),
)
