# @package _global_
# Dr. GRPO for Qwen2.5-Math-1.5B.
defaults:
  - /opd_parts/dr_grpo@_global_
  - _self_
  - override /algorithm: dr_grpo

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-Math-1.5B

data:
  train_files: data/math_12k.parquet
  val_files: data/math500.parquet

trainer:
  experiment_name: dr_grpo_math_1p5b
