# @package _global_
# Qwen3-4B teaches Qwen3-1.7B-Base on one 80 GB GPU.
defaults:
  - /opd_parts/deepscaler@_global_
  - /opd_parts/qwen3_1p7b@_global_
  - _self_
  - override /algorithm: opd

distillation:
  distillation_loss:
    # The forward half teaches a base student to stop.
    loss_mode: mixed_kl

trainer:
  experiment_name: qwen3_1p7b
