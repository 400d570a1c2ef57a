# @package _global_
actor_rollout_ref:
  ref:
    fsdp_config:
      # Frozen weights need no fp32 master copy, and cross to the GPU in every pass.
      model_dtype: ${oc.select:.mixed_precision.param_dtype,bf16}
