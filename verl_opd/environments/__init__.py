"""OpenEnv's sessions and server. Nothing here imports verl."""
