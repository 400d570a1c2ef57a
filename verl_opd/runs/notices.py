"""What the trainer and the console agree on about a run's notices."""

WARNING = "Warning: "  # a notice that begins so is repeated in the summary
