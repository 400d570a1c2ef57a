# @package _global_
# A base model learns a three-turn memory game, served by OpenEnv on loopback. Needs the `openenv` extra.
defaults:
  - /opd_parts/smollm2@_global_
  - _self_
  - override /algorithm: opd
  - override /hardware: cpu

openenv:
  app: verl_opd.demo.game:app
  max_turns: 3
  max_turn_tokens: 12

data:
  train_files: ${verl_opd.file:demo/game_train.jsonl}
  val_files: ${verl_opd.file:demo/game_val.jsonl}
  max_response_length: 112

trainer:
  experiment_name: demo_openenv
  total_training_steps: 10
