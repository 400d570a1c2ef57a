# @package _global_
actor_rollout_ref:
  actor:
    strategy: fsdp2
    fsdp_config: &fp32
      use_torch_compile: false
      mixed_precision:
        param_dtype: fp32
  ref:
    fsdp_config: *fp32
