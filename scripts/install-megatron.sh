#!/bin/sh
# Install the Megatron of the stand-ins into the environment DIR, in a folder that only they put on Python's path:
# these releases cannot be imported without a GPU or a stand-in.
set -eu

[ $# -eq 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }

# They ask for Python 3.12 for the sake of typing.override, which the stand-ins supply.
"$1/bin/python" -m pip install --upgrade --no-deps --ignore-requires-python --target "$1/stand-ins" \
    --requirement "$(dirname "$0")/../tests/simulation/requirements.txt"
