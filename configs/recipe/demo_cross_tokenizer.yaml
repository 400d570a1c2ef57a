# @package _global_
# GPT-2 learns to answer with a number from a teacher that spells numbers otherwise. Minutes on a CPU.
defaults:
  - /opd_parts/smollm2@_global_
  - _self_
  - override /algorithm: opd
  - override /hardware: cpu

actor_rollout_ref:
  model:
    path: openai-community/gpt2
    # It has none, and would read its teacher's markers as a row of odd words.
    custom_chat_template: "{% for message in messages %}Q: {{ message['content'] }}\n{% endfor %}A:\n\n"

distillation:
  teacher_models:
    teacher_model:
      system_prompt: Answer briefly.
  teacher_requests:
    # One answer of the eight may hold a byte that the teacher lacks.
    max_failed_share: 0.25

data:
  train_files: ${verl_opd.file:demo/numbers_train.jsonl}
  val_files: ${verl_opd.file:demo/numbers_val.jsonl}
  max_response_length: 12

# For validation only: the student learns from the teacher alone.
reward:
  custom_reward_function:
    path: pkg://verl_opd.demo.numbers

trainer:
  experiment_name: demo_cross_tokenizer
  total_training_steps: 24
  test_freq: 8
