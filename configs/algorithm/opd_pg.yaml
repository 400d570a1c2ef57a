# @package _global_
# The teacher's log-prob of each sampled token, as an advantage under a policy loss.
defaults:
  - /opd_parts/base@_global_
  - _self_

verl_opd:
  preset: opd_pg

algorithm:
  adv_estimator: opd

distillation:
  enabled: true
  distillation_loss:
    use_policy_gradient: true
