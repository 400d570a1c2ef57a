"""On-policy distillation for verl. The Python API is `core`, `objectives` and `report.write_report`."""
