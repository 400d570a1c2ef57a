"""Fetches the models that are named, so that the demos and the tests can run without a network."""

import argparse

from huggingface_hub import snapshot_download

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="+")
parser.add_argument("--no-weights", action="store_true", help="only the tokenizer and the config")
arguments = parser.parse_args()
weights = [] if arguments.no_weights else ["model.safetensors"]
for name in arguments.names:
    snapshot_download(name, allow_patterns=["*.json", "*.txt", *weights], ignore_patterns=["*/*"])
