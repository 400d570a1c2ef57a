"""On-policy distillation for verl. The Python API is `core`, `objectives`, `testing` and `report.write_report`."""
