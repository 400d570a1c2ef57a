# @package _global_
# A divergence on the teacher's top k, with its direct gradient.
defaults:
  - /opd_parts/base@_global_
  - _self_

verl_opd:
  preset: opd

algorithm:
  adv_estimator: opd

distillation:
  enabled: true
  distillation_loss:
    loss_mode: reverse_kl

actor_rollout_ref:
  actor:
    optim:
      # 1e-5 for a divergence alone, and otherwise verl's 1e-6. The plan says which.
      lr: auto
