"""`verl-opd selftest`: tiny models, a reference in plain transformers, and the checks of a real run against it."""
