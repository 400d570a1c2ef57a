"""The `verl-opd` command."""
