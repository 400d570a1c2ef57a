"""The maths of distillation. It needs torch and nothing else. The names in `__all__` are the public API."""

from verl_opd.core.advantages import teacher_advantage
from verl_opd.core.divergences import divergence
from verl_opd.core.heads.linear import head_log_probs

__all__ = ["divergence", "head_log_probs", "teacher_advantage"]
