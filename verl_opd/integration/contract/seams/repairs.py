"""Where our repairs take hold. None of these is a fault: each holds on a verl that has been fixed too."""

from verl_opd.integration.contract.clauses import ON_MEGATRON, Clause
from verl_opd.integration.contract.kinds import Habit, Seam, habits, names

_FSDP, _MEGATRON = "verl.workers.engine.fsdp.transformer_impl", "verl.workers.engine.megatron.transformer_impl"
_GROUPS, _FORWARD = "verl.single_controller.ray.base", "verl.models.mcore.model_forward"

_OF_EVERY_RUN: list[Seam] = [
    *names(
        _FSDP,
        """apply_fsdp2(model, fsdp_kwargs, config) apply_monkey_patch(*, model)
        enable_activation_offloading(model, strategy)
        get_fsdp_wrap_policy offload_fsdp_model_to_cpu offload_fsdp_optimizer
        prepare_micro_batches(*, data, dp_group, same_micro_num_in_dp)
        postprocess_batch_func(output_lst, indices, data)""",
    ),
    *names(
        f"{_FSDP}:FSDPEngineWithLMHead",
        """checkpoint_manager disable_adapter() engine_config get_per_tensor_param() is_param_offload_enabled
        lr_scheduler model_config module optimizer optimizer_config to(device, model, optimizer, grad)""",
    ),
    *habits(
        _FSDP,
        {
            "from verl.utils.model import get_hf_auto_model_class": "takes our choice of a model's class",
            "apply_monkey_patch(model=_)": "patches a model",
            "get_fsdp_wrap_policy()": "begins to shard a model",
            "apply_fsdp2(_)": "shards a model",
            "enable_activation_offloading(_)": "offloads activations",
            "prepare_micro_batches(data=_)": "splits a batch",
            "postprocess_batch_func(output_lst=_)": "joins the micro-batches",
            "self.checkpoint_manager.save_checkpoint(local_path=_)": "saves the student",
            "self.model_config.lora_rank > 0": "tells that there is an adapter",
        },
    ),
    *names(
        "verl.models.transformers.monkey_patch", "apply_monkey_patch(model, *, use_remove_padding) is_trl_available"
    ),
    *names(
        "verl.utils.checkpoint.checkpoint_manager:BaseCheckpointManager",
        "should_save_hf_model checkpoint_save_contents",
    ),
    Habit(
        "verl.utils.checkpoint.checkpoint_manager",
        "'hf_model' in self.checkpoint_save_contents",
        "leaves the export to us",
    ),
    *names("verl.utils.fsdp_utils", "fully_shard fsdp2_sharded_save_to_cpu(model) fsdp2_sharded_load_from_cpu"),
    Habit("verl.utils.fsdp_utils", "fully_shard(_)", "makes a unit of FSDP2", within="apply_fsdp2"),
    *names("verl.utils.model", "get_hf_auto_model_class(hf_config) convert_weight_keys(state_dict, model)"),
    *names("verl.utils.transformers_compat", "unpack_visual_output(visual_output)"),
    *names("verl.workers.engine.fsdp.utils", "unfuse_moe_params(weights, model_type)"),
    *names(_GROUPS, "get_master_addr_port(master_port_range)"),
    Habit(_GROUPS, "get_master_addr_port.options()", "asks the first rank's node for a port"),
]
_OF_MEGATRON: list[Seam] = [
    *names(
        _MEGATRON,
        """offload_megatron_model_to_cpu offload_megatron_optimizer MegatronEngine.checkpoint_mananager
        MegatronEngineWithLMHead.postprocess_micro_batch_func(output, data, *, forward_only, loss_function)""",
    ),
    *names(_FORWARD, "postprocess_thd_engine"),
    Habit(_FORWARD, "postprocess_thd_engine(_)", "gathers the outputs of the context-parallel ranks"),
    Habit(_MEGATRON, "partial(self.postprocess_micro_batch_func)", "finishes a micro-batch"),
    Habit(
        "verl.utils.checkpoint.megatron_checkpoint_manager",
        "self.use_checkpoint_opt_param_scheduler",
        "decides whether to load the schedule's step",
    ),
]
CLAUSES = (Clause(_OF_EVERY_RUN), Clause(_OF_MEGATRON, ON_MEGATRON))
