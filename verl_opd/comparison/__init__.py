"""`verl-opd compare`: runs as arms of an experiment, with a mean and an interval over their seeds."""
