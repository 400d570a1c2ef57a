# @package _global_
# What the Qwen3 recipes share: DeepScaleR's problems, validated on AIME 2024 as pass@1 over 16 samples.
data:
  train_files: data/deepscaler.parquet
  val_files: data/aime24.parquet
  max_prompt_length: 1024

reward:
  custom_reward_function:
    path: pkg://verl_opd.rewards.math

actor_rollout_ref:
  actor:
    optim:
      lr: 2.0e-5
      betas: [0.9, 0.999]
      weight_decay: 0.01
      clip_grad: 1.0
      lr_warmup_steps: 10
  rollout:
    seed: 42
    val_kwargs:
      do_sample: true
      temperature: 0.6
      top_p: 1.0
      n: 16

trainer:
  test_freq: 20
  save_freq: 20
  keep_best:
    count: 3
    metric: val-core/aime24/acc/mean@${actor_rollout_ref.rollout.val_kwargs.n}
