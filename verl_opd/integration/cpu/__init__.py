"""verl on a CPU: a platform and an FSDP engine."""
