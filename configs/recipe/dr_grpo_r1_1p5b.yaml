# @package _global_
# Dr. GRPO for plain Qwen2.5-1.5B with the R1 template, as in figure 5 of the paper.
defaults:
  - /opd_parts/dr_grpo@_global_
  - _self_
  - override /algorithm: dr_grpo

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B
    # The prepared prompt is the whole text.
    custom_chat_template: "{% for message in messages %}{{ message['content'] }}{% endfor %}"

data:
  train_files: data/math_12k_r1.parquet
  val_files: data/math500_r1.parquet

reward:
  custom_reward_function:
    reward_kwargs:
      answer_format: r1
      # The original stops sampling at </answer>, so what follows a closed answer must not cost its reward.
      zero_if_truncated: false

trainer:
  experiment_name: dr_grpo_r1_1p5b
