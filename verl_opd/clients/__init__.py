"""Clients of outside servers: teachers and OpenEnv environments. Nothing here imports verl."""
