"""Fetches the models that are named, so that the demos and the slow tests can run without a network."""

import sys

from huggingface_hub import snapshot_download

for name in sys.argv[1:]:
    snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
