# @package _global_
# What the demos share: a small base model learns from SmolLM2-360M-Instruct.
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M
  actor:
    optim:
      lr: 1.0e-4
      # On a CPU, torch's default makes several passes over each weight.
      override_optimizer_config: {fused: true}
    checkpoint:
      save_contents: [hf_model]

distillation:
  distillation_loss:
    # The forward half teaches the student to stop, which reverse KL alone does not.
    loss_mode: mixed_kl
    # An update has too few tokens to average out the sampled tail's noise.
    tail: bucket
  teacher_models:
    teacher_model:
      model_path: HuggingFaceTB/SmolLM2-360M-Instruct
      # On a CPU its weights stay where they are, and short micro-batches are faster.
      max_token_len_per_gpu: 1024

# Tells trainer.seed that this data.seed is no choice of the user's.
verl_opd:
  recipes_data_seed: 0

data:
  train_batch_size: 8
  max_prompt_length: 64
  seed: 0

# Said outright, or verl warns that it has turned the critic off.
critic:
  enable: false

trainer:
  resume_mode: disable
  test_freq: 5
  quiet: true
