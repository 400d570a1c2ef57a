"""verl on a CPU: a platform, an FSDP engine, and a rollout backend on transformers."""
