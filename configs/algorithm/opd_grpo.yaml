# @package _global_
# GRPO's group advantage plus the teacher term, under one policy loss.
defaults:
  - /opd_parts/base@_global_
  - _self_

verl_opd:
  preset: opd_grpo

algorithm:
  adv_estimator: opd_grpo

distillation:
  enabled: true

actor_rollout_ref:
  rollout:
    n: 8
