"""Loaded into a run through `model.external_lib`: the head takes Triton's interpreter for a GPU."""

from verl_opd.core.heads import kernel_choice

kernel_choice._is_gpu = lambda device: True
