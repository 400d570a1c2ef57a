"""How verl lays out a batch, which every process reads."""
