# @package _global_
# `qwen3_1p7b` on Megatron.
defaults:
  - qwen3_1p7b
  - _self_
  - override /model_engine: megatron

actor_rollout_ref:
  # Megatron does not read model.enable_gradient_checkpointing.
  actor:
    megatron:
      override_transformer_config:
        recompute_granularity: full
        recompute_method: uniform
        recompute_num_layers: 1
  # The teacher is built from this section, and leaves the GPU while vLLM needs it.
  ref:
    megatron:
      param_offload: true

trainer:
  experiment_name: qwen3_1p7b_megatron
