"""The private names and habits of verl that the plugin relies on. A failure here names what a new verl has changed."""

import importlib.util
import inspect
import pkgutil
from pathlib import Path

import pytest

from verl_opd.integration import plugin

TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
AGENT = "verl.trainer.ppo.v1.agent_loop_tq:AgentLoopWorkerTQ.__ray_actor_class__"
FSDP = "verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead"
TEACHER = "verl.workers.config.distillation"
PARAMETERS = {
    "verl.utils.config:validate_config": "config use_reference_policy use_critic",
    "verl.trainer.main_ppo:run_ppo": "config task_runner_class",
    "verl.utils.distributed:initialize_global_process_group_ray": "timeout_second backend",
    "verl.single_controller.ray.base:RayWorkerGroup._get_master_addr_port": "self pg bundle_index master_port_range",
    **{
        f"{TRAINER}.{name}": "self"
        for name in ("_setup", "_init_resource_pool_mgr", "_validate", "_load_checkpoint", "_save_checkpoint")
    },
    **{f"{TRAINER}.{name}": "self" for name in ("_init_dataloader", "_add_batch_to_generate")},
    f"{TRAINER}._add_async_warmup_batches": "self num_warmup_batches",
    f"{TRAINER}._add_prompts_to_generate": "self num_prompts",
    "ray.experimental.internal_kv:_internal_kv_put": "key value overwrite namespace",
    **{f"ray.experimental.internal_kv:_internal_kv_{name}": "key namespace" for name in ("get", "exists")},
    **{
        f"{TRAINER}.{name}": "self batch metrics"
        for name in ("_compute_old_log_prob", "_compute_ref_log_prob", "_compute_advantage", "_update_actor")
    },
    f"{TRAINER}._val_metrics_update": "self data_sources sample_uids reward_extra_infos_dict sample_turns "
    "expected_acc_counts",
    "verl.experimental.reward_loop.reward_loop:RewardLoopWorker.compute_score": "self data",
    "verl.experimental.reward_loop.reward_loop:RewardLoopManager._init_reward_loop_workers": "self",
    f"{TRAINER}._compute_reward_colocate": "self batch metrics",
    "verl.trainer.ppo.reward:_call_with_kwargs": "raw_fn extra_kwargs args kwargs",
    f"{TRAINER}._step_once": "self metrics timing_raw sample_batch_size",
    f"{TRAINER}._compute_metrics": "self batch metrics timing_raw global_steps epoch",
    f"{TRAINER}._reissue_inflight_prompts": "self partition_id",
    f"{TRAINER}._balance_batch": "self batch metrics logging_prefix keep_minibatch",
    f"{TRAINER}._get_required_batch_multiple": "self dp_size",
    "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer._wait_for_next_poll": "self partition_id last_debug_time",
    "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer._sampleable_terminal_keys": "self partition_id eviction_reasons",
    f"{TRAINER}._stop_rollout_profiling": "self",
    f"{AGENT}._run_prompt": "self prompt sampling_params trajectory trace",
    "verl.experimental.agent_loop.agent_loop:AgentLoopBase._assert_mm_supported": "self has_multi_modal",
    "verl.experimental.agent_loop.agent_loop:AgentLoopBase._get_mm_processor_kwargs": "self audio_data",
    "verl.experimental.agent_loop.agent_loop:AgentLoopBase._cap_text_prompt_length": "self prompt_ids",
    "verl.utils.dataset.rl_dataset:RLHFDataset.maybe_filter_out_long_prompts": "self dataframe",
    "verl.trainer.ppo.v1.trainer_base:create_rl_dataset": "data_paths data_config tokenizer processor is_train "
    "max_samples",
    f"{AGENT}._run_agent_loop": "self sampling_params trajectory agent_name trace kwargs",
    f"{AGENT}._agent_loop_postprocess": "self output validate kwargs",
    f"{AGENT}._compute_score": "self outputs kwargs",
    f"{FSDP}._build_fsdp_module": "self module",
    f"{FSDP}._merged_lora_per_tensor_param": "self",
    "verl.utils.fsdp_utils:_select_fsdp2_wrap_targets": "model fsdp_transformer_layer_cls_to_wrap",
    "verl.workers.engine.utils:postprocess_batch_func": "output_lst indices data",
    f"{FSDP}._gather_and_unpad_packed": "self tensor pad_size",
    f"{FSDP}.prepare_model_inputs": "self micro_batch",
    f"{FSDP}.prepare_model_outputs": "self output output_args micro_batch logits_processor_func",
    "verl.workers.engine.megatron.transformer_impl:MegatronEngine._get_context_parallel_layout": "unwrapped_model",
    f"{TEACHER}:DistillationConfig._resolve_teacher_models": "self",
    f"{TEACHER}:DistillationTeacherModelConfig._validate_topk_logprobs": "self use_topk topk",
}
# Read as text, since importing the servers needs vLLM and SGLang.
SOURCE = {
    "trainer/main_ppo.py": [
        "from verl.utils.config import validate_config",
        "run_ppo(config, task_runner_class=TaskRunnerV1)",
        "from verl.trainer.ppo.v1 import get_trainer_cls",
        "        ray.init(**",
    ],
    "trainer/ppo/v1/trainer_base.py": [
        "self.replay_buffer.sample(",
        "            config=OmegaConf.to_container(self.config, resolve=True),",
        "self.reward_loop_manager = RewardLoopManager(",
        '"latest_checkpointed_iteration.txt"',
        '"data.pt"',
        "self.train_dataloader.load_state_dict(dataloader_state_dict)",
        "torch.save(self.train_dataloader.state_dict(), dataloader_local_path)",
        'if self.trainer_mode != "sync":\n            tq_ckpt_path =',
        "is_last_step = self.global_steps >= self.total_training_steps",
        "self._restored_tq_prompt_count = _count_tq_prompt_groups()",
        "self.use_reference_policy = need_reference_policy(self.config)",
        "self.local_trigger_step = trigger_idx",
        "self.agent_loop_manager.generate_sequences(batch)",
        'non_padding_mask = np.array([not tag.get("is_padding", False) for tag in batch.tags]',
        'rollout_corr_config.get("bypass_mode", False)',
    ],
    "trainer/ppo/v1/agent_loop_tq.py": ['f"{uid}_{session_id}_{i}"', "output.as_dict()", 'pop("__rollout_n__"'],
    "experimental/reward_loop/reward_loop.py": [").remote(self.config, self.reward_router_address)"],
    "experimental/reward_loop/reward_manager/limited.py": ['reward_extra_info["timeout"]', 'extra_info["error"] = str'],
    "models/transformers/monkey_patch.py": ["    if is_trl_available():\n        try:"],
    "workers/engine/fsdp/transformer_impl.py": [
        "module.to(torch_dtype)",
        "        from verl.utils.model import get_hf_auto_model_class",
        "apply_monkey_patch(\n                model=module,",
        "micro_batches, indices = prepare_micro_batches(\n            data=data, dp_group=",
        "self.checkpoint_manager.save_checkpoint(\n            local_path=local_path,",
        "self._is_lora = self.model_config.lora_rank > 0",
        '"cu_seqlens" in signature(module.forward).parameters',
    ],
    "utils/checkpoint/checkpoint_manager.py": ['return "hf_model" in self.checkpoint_save_contents'],
    "experimental/separation/engine_workers.py": [
        "            from verl.utils.fsdp_utils import (\n                fsdp2_"
    ],
    "trainer/ppo/utils.py": ["False) or config.actor_rollout_ref.actor.use_kl_loss"],
    "workers/engine/base.py": [
        "outputs = self.forward_backward_batch(data, loss_function, forward_only=False)",
        "grad_norm = self.optimizer_step()",
    ],
    "workers/engine/megatron/transformer_impl.py": [
        "self.checkpoint_mananager.load_checkpoint(",
        "logits_processor_func(student_logits=logits_bak, data=batch, data_format=data_format)",
        "assert logits.shape[:2] == label.shape[:2]",
    ],
    "utils/checkpoint/megatron_checkpoint_manager.py": [
        "if self.use_checkpoint_opt_param_scheduler:",
        '"world_size": self.world_size',
        'contents["rng_state"]',
    ],
    "utils/checkpoint/fsdp_checkpoint_manager.py": [
        '"fsdp_config.json"',
        "extra_state_world_size_{self.world_size}_rank_{self.rank}.pt",
    ],
    "single_controller/ray/base.py": ["elif self._master_addr is not None and self._master_port is not None:"],
    "experimental/agent_loop/single_turn_agent_loop.py": ["await self.ct_build_initial_tokens(\n            messages,"],
    "workers/rollout/base.py": ["_ROLLOUT_REGISTRY = {"],
    "workers/rollout/vllm_rollout/utils.py": ["def extract_prompt_logprobs(output: RequestOutput, num_prompt_logprobs"],
    "workers/rollout/sglang_rollout/async_sglang_server.py": [
        "_extract_prompt_logprobs_sglang(\n                meta_info=meta_info,"
    ],
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_signature(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert [each for each in parameters if not each.startswith("_ray")] == PARAMETERS[name].split()


def test_ray_starts_its_processes_through_one_class():
    from ray._private import services

    assert "process = ConsolePopen(" in inspect.getsource(services.start_ray_process)


def verl_file(name):
    return Path(importlib.util.find_spec("verl").origin).parent / name


@pytest.mark.parametrize("file", SOURCE)
def test_source(file):
    assert [text for text in SOURCE[file] if text not in verl_file(file).read_text()] == []


@pytest.mark.parametrize(("module", "target"), (plugin._HOOKS | plugin._PRESET_HOOKS | plugin._CPU_HOOKS).items())
def test_each_hook_has_both_its_ends(module, target):
    package, *inner = module.split(".")
    path = Path(importlib.util.find_spec(package).origin).parent.joinpath(*inner)
    assert path.is_dir() or path.with_suffix(".py").exists()
    assert callable(pkgutil.resolve_name(f"verl_opd.integration.{target}"))
