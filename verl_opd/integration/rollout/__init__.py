"""The agent workers and the inference servers."""
