"""The data and the environment of the demo recipes."""
