"""What the processes of a run ask of Ray, and tell each other through it."""
