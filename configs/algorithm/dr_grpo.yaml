# @package _global_
# Dr. GRPO (Liu et al., arXiv:2503.20783): rewards alone, with no division by a deviation or a length.
defaults:
  - /opd_parts/base@_global_
  - _self_

verl_opd:
  preset: dr_grpo

algorithm:
  adv_estimator: dr_grpo

actor_rollout_ref:
  actor:
    loss_agg_mode: seq-mean-token-sum-norm
    loss_scale_factor: ${data.max_response_length}
  rollout:
    n: 8
