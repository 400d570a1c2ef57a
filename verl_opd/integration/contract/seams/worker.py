"""What the student's ranks, and our repairs of their engines, lean on."""

from verl_opd.integration.contract.clauses import ON_MEGATRON, Clause
from verl_opd.integration.contract.kinds import Habit, Seam, habits, names

_WORKERS = "verl.workers.engine_workers"
_FSDP, _MEGATRON = "verl.workers.engine.fsdp.transformer_impl", "verl.workers.engine.megatron.transformer_impl"
_FSDP_ENGINE, _MEGATRON_ENGINE = f"{_FSDP}:FSDPEngineWithLMHead", f"{_MEGATRON}:MegatronEngineWithLMHead"

_ACTOR: list[Seam] = [
    *names(
        "verl.single_controller.base.decorator",
        "Dispatch register(*, dispatch_mode) make_nd_compute_dataproto_dispatch_fn(*, mesh_name)",
    ),
    Habit("verl.single_controller.base.decorator", "Dispatch.register('ONE_TO_ALL')", "calls every rank"),
    *names(_WORKERS, "TrainingWorkerConfig"),
    *names(
        f"{_WORKERS}:ActorRolloutRefWorker",
        """actor_worker_cls actor ref distillation_config init_model() compute_log_prob(data) compute_ref_log_prob(data)
        update_actor(data) save_checkpoint(local_path) load_checkpoint(local_path)""",
    ),
    *names(f"{_WORKERS}:TrainingWorker", "engine reset() set_loss_fn(loss_fn) train_batch(data) infer_batch(data)"),
    *habits(
        _WORKERS,
        {
            "self.actor_worker_cls()": "builds the student's worker",
            "self.train_batch(_)": "makes each update",
        },
    ),
    *names(
        "verl.workers.engine.base:BaseEngine",
        """forward_backward_batch(data, loss_function, forward_only) optimizer_step() optimizer_zero_grad() eval_mode()
        get_data_parallel_group() get_data_parallel_rank() get_data_parallel_size() is_mp_src_rank_with_outputs()""",
    ),
    *habits(
        "verl.workers.engine.base",
        {
            "self.forward_backward_batch(_, _, forward_only=False)": "computes a gradient, which we then check",
            "self.optimizer_step()": "applies a gradient",
        },
    ),
]
_LOSSES: list[Seam] = [
    *names(
        "verl.trainer.ppo.core_algos",
        """get_adv_estimator_fn(name_or_enum) get_policy_loss_fn(name) kl_penalty(logprob, ref_logprob, kl_penalty)
        agg_loss(loss_mat, loss_mask, loss_agg_mode, *, dp_size, batch_num_tokens, global_batch_size,
        loss_scale_factor)""",
    ),
    *names("verl.trainer.distillation.losses", "DISTILLATION_LOSS_REGISTRY get_distillation_loss_fn(loss_name)"),
    *names(
        "verl.trainer.ppo.rollout_corr_helper",
        """compute_rollout_correction_and_rejection_mask(old_log_prob, rollout_log_prob, response_mask, *, rollout_is,
        rollout_is_threshold, rollout_is_batch_normalize, rollout_rs, rollout_rs_threshold)""",
    ),
    *names(
        "verl.utils.metric",
        "Metric AggregationType.SUM AggregationType.MIN AggregationType.MAX AggregationType.MEAN",
    ),
]
_UTILITIES: list[Seam] = [
    *names(
        "verl.utils.tensordict_utils",
        """assign_non_tensor(tensor_dict) get(tensordict, key, *, default) pop(tensordict, key, *, default)
        get_non_tensor_data(data, key, default) get_tensordict(tensor_dict) index_select_tensor_dict(batch, indices)
        maybe_fix_3d_position_ids(data) nested_tensor_from_tensor_list(tensors)
        list_of_dict_to_tensordict(list_of_dicts)""",
    ),
    *names("verl.utils.device", "get_device_id() get_torch_device()"),
    *names("verl.utils.memory_utils", "aggressive_empty_cache(*, force_sync)"),
    *names("verl.utils.torch_dtypes", "PrecisionType.to_dtype(precision)"),
    *names("verl.utils.ulysses", "slice_input_tensor(x, *, dim, padding) gather_outputs_and_unpad(x, *, gather_dim)"),
]
_FSDP_HEAD: list[Seam] = [
    *names(
        _FSDP_ENGINE,
        """prepare_model_inputs(micro_batch) prepare_model_outputs(*, output, output_args, micro_batch,
        logits_processor_func) use_ulysses_sp""",
    ),
    *habits(
        _FSDP,
        {
            "self.prepare_model_inputs()": "prepares a micro-batch",
            "self.prepare_model_outputs(output=_, output_args=_)": "reads the model's output",
            "_['pad_size'] = _": "says how it has padded packed samples",
            "'cu_seqlens' in signature(_.forward).parameters": "tells a model where packed samples end",
        },
    ),
]
_ON_MEGATRON: list[Seam] = [
    *names(_MEGATRON_ENGINE, "_get_context_parallel_layout(unwrapped_model)"),
    *names(
        "verl.models.mcore.util",
        """preprocess_bshd_engine(input_ids, *, forced_max_seqlen, use_fp8_padding)
        preprocess_thd_engine(input_ids, *, cp_layout, use_fp8_padding)""",
    ),
    *habits(
        _MEGATRON,
        {
            "logits_processor_func(student_logits=_, data=_, data_format=_)": "shows a loss the logits",
            "_.shape[:2] == label.shape[:2]": "takes any width for the logits",
        },
    ),
    *habits(
        "verl.utils.checkpoint.megatron_checkpoint_manager",
        {"{'world_size': self.world_size}": "stores the count of ranks", "_['rng_state']": "stores the random state"},
    ),
]
# The driver imports these in every run.
_DEDICATED: list[Seam] = [
    *names("verl.single_controller.base.worker", "Worker"),
    *names(
        "verl.single_controller.ray.base",
        """RayClassWithInitArgs.__init__(cls) ResourcePoolManager.get_resource_pool(role)
        RayWorkerGroup.__init__(*, resource_pool, ray_cls_with_init)""",
    ),
    *names("verl.trainer.ppo.utils", "Role.TeacherModel"),
    *names("verl.trainer.ppo.v1.trainer_base:PPOTrainer", "resource_pool_manager"),
    *names(_FSDP, "CPUOffloadPolicy"),
    Habit("verl.single_controller.base.decorator", "Dispatch.register('ALL_TO_ALL')", "gives each rank its own share"),
]
CLAUSES = (Clause([*_ACTOR, *_LOSSES, *_UTILITIES, *_FSDP_HEAD, *_DEDICATED]), Clause(_ON_MEGATRON, ON_MEGATRON))
