# @package _global_
# The models and sizes of the one-GPU recipes.
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B-Base
  actor:
    ppo_max_token_len_per_gpu: 8192
  rollout:
    gpu_memory_utilization: 0.4

distillation:
  teacher_models:
    teacher_model:
      model_path: Qwen/Qwen3-4B

data:
  max_response_length: 7168

trainer:
  n_gpus_per_node: 1
  total_training_steps: 200
