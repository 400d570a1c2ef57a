# @package _global_
# What the Dr. GRPO recipes share (sail-sg/understand-r1-zero).
data:
  train_batch_size: 128
  max_prompt_length: 1024
  max_response_length: 3000

reward:
  custom_reward_function:
    path: pkg://verl_opd.rewards.math
    reward_kwargs:
      answer_format: box
      zero_if_truncated: true

actor_rollout_ref:
  actor:
    # verl counts prompts: 8 gradient steps of 128 sequences.
    ppo_mini_batch_size: 16
    clip_ratio: 0.2
    # Out of reach, since the original has no dual clip.
    clip_ratio_c: 1.0e+9
    optim:
      lr: 1.0e-6
      betas: [0.9, 0.95]
      weight_decay: 0.0

trainer:
  total_epochs: 20
  test_freq: 16
