"""Fetches the demos' models, so that the demos themselves can run without a network."""

from huggingface_hub import snapshot_download

for name in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"):
    snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
