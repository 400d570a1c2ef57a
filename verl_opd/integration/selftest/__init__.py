"""The parts of `verl-opd selftest` that need verl."""
