# @package _global_
# GPT-2 learns the memory game from a teacher with another tokenizer and another chat template.
defaults:
  - demo_openenv
  - _self_

actor_rollout_ref:
  model:
    path: openai-community/gpt2
    custom_chat_template: "{% for m in messages %}{{ 'A:\n\n' ~ m.content ~ eos_token if m.role == 'assistant' else 'Q: ' ~ m.content ~ '\n' }}{% endfor %}{{ 'A:\n\n' if add_generation_prompt }}"

distillation:
  teacher_requests:
    # An answer may hold a byte that the teacher lacks.
    max_failed_share: 0.25

trainer:
  experiment_name: demo_openenv_cross_tokenizer
  total_training_steps: 15
