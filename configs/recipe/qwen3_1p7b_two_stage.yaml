# @package _global_
# `qwen3_1p7b`, with the teacher's own answers in the first quarter. `verl-opd generate` writes them.
defaults:
  - /opd_parts/deepscaler@_global_
  - /opd_parts/qwen3_1p7b@_global_
  - _self_
  - override /algorithm: opd

data:
  train_files: data/deepscaler_answered.parquet

distillation:
  distillation_loss:
    loss_mode: mixed_kl
  off_policy:
    share: 1.0
    steps: 50

trainer:
  experiment_name: qwen3_1p7b_two_stage
