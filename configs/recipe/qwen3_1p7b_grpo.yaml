# @package _global_
# The one-GPU pair, learning from the answers' rewards and the teacher together.
defaults:
  - /opd_parts/deepscaler@_global_
  - /opd_parts/qwen3_1p7b@_global_
  - _self_
  - override /algorithm: opd_grpo

actor_rollout_ref:
  actor:
    optim:
      # A sampled token gives a noisier gradient than a top k.
      lr: 2.0e-6

data:
  train_batch_size: 32

trainer:
  experiment_name: qwen3_1p7b_grpo
