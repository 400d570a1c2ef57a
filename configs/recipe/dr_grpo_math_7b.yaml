# @package _global_
# Dr. GRPO for Qwen2.5-Math-7B.
defaults:
  - /opd_parts/dr_grpo@_global_
  - _self_
  - override /algorithm: dr_grpo

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-Math-7B

data:
  train_files: data/math_lvl3to5_8k.parquet
  val_files: data/math500.parquet

trainer:
  experiment_name: dr_grpo_math_7b
