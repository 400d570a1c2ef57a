"""The process that runs verl's training loop."""
