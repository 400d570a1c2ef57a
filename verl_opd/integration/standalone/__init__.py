"""One model on verl's rollout engines with no trainer, for `generate` and `eval`."""
