"""An estimate of the memory that a run needs, from its config and the shapes of its models."""
