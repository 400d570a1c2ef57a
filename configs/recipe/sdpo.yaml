# @package _global_
# SDPO (arXiv:2601.20802): the teacher is the student's moving average, shown a right answer from the same group.
defaults:
  - /opd_parts/deepscaler@_global_
  - _self_
  - override /algorithm: opd

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B
  actor:
    optim:
      lr: 1.0e-5
  rollout:
    n: 8

distillation:
  distillation_loss:
    loss_mode: jsd
    support: student_topk
    topk: 100
    tail: bucket
  teacher_models:
    teacher_model:
      placement: self
      ema: 0.05
      prompt_fn: successful_sibling

data:
  train_batch_size: 32
  max_response_length: 8192
  apply_chat_template_kwargs:
    enable_thinking: false

trainer:
  experiment_name: sdpo
  total_training_steps: 200
