"""Where a teacher runs, what it reads, and the client for its server. Nothing here imports verl."""
