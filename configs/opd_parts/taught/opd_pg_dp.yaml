# @package _global_
defaults:
  - opd_dp@_global_
