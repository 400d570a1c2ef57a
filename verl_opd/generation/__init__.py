"""`verl-opd generate`: the teachers answer the training prompts."""
