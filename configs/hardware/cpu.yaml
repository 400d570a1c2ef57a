# @package _global_
# The same trainer, Ray workers and FSDP2 on one machine without a GPU: fp32, gloo, rollouts by transformers.
# Its FSDP keys are in opd_parts/engine/cpu_dp.yaml.

trainer:
  device: cpu
  # The number of ranks.
  n_gpus_per_node: 1

# Every Ray actor spends seconds importing verl, so there is one of each kind.
data:
  dataloader_num_workers: 0
  filter_overlong_prompts_workers: null
reward:
  num_workers: 1
transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1

actor_rollout_ref:
  model:
    override_config:
      attn_implementation: sdpa
    enable_gradient_checkpointing: false
  actor:
    use_torch_compile: false
    use_dynamic_bsz: true
    # sdpa attends over a whole packed micro-batch, so short ones are faster.
    ppo_max_token_len_per_gpu: 1024
  rollout:
    name: transformers
    dtype: float32
    load_format: auto
    tensor_model_parallel_size: 1
    max_num_seqs: 32
    agent:
      num_workers: 1

distillation:
  n_gpus_per_node: 1
  teacher_models:
    teacher_model:
      inference:
        tensor_model_parallel_size: 1

ray_kwargs:
  ray_init:
    address: local
    include_dashboard: false
    runtime_env:
      env_vars:
        VERL_PLATFORM: cpu
        TQ_NUM_THREADS: "1"
