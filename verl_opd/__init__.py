"""On-policy distillation for verl. The Python API is `verl_opd.core`; every other module is internal."""
