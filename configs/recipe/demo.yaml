# @package _global_
# A base model learns to answer a question and stop. Minutes on a CPU.
defaults:
  - /opd_parts/smollm2@_global_
  - _self_
  - override /algorithm: opd
  - override /hardware: cpu

actor_rollout_ref:
  actor:
    # On a CPU an update is half of a step, so more would not pay.
    ppo_epochs: 2
    optim:
      lr: 7.0e-5

data:
  train_files: ${verl_opd.file:demo/capitals_train.jsonl}
  val_files: ${verl_opd.file:demo/capitals_val.jsonl}
  max_response_length: 14

# For validation only: the student learns from the teacher alone.
reward:
  custom_reward_function:
    path: pkg://verl_opd.demo.capitals

trainer:
  experiment_name: demo
  total_training_steps: 6
  test_freq: 6
