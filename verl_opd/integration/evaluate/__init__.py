"""`verl-opd eval`: verl's validation of several models in turn, with no trainer."""
