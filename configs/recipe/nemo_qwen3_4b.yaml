# @package _global_
# NeMo-RL's recipe: Qwen3-32B teaches Qwen3-4B-Base on 2 × 8 GPUs.
defaults:
  - /opd_parts/deepscaler@_global_
  - _self_
  - override /algorithm: opd

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Base
  actor:
    ppo_max_token_len_per_gpu: 20480
  rollout:
    gpu_memory_utilization: 0.7

distillation:
  merge_stop_tokens: false
  distillation_loss:
    tail: renormalize
  teacher_models:
    teacher_model:
      model_path: Qwen/Qwen3-32B

reward:
  custom_reward_function:
    reward_kwargs:
      # The original needs no box.
      answer_format: anywhere

data:
  train_batch_size: 512
  # 20,480 with the prompt.
  max_response_length: 19456

trainer:
  experiment_name: nemo_qwen3_4b
  nnodes: 2
  total_training_steps: 500
