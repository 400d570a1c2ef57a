#!/bin/sh
# Put the oldest releases that verl's images hold into DIR, to go before an environment's own on PYTHONPATH.
# PYTHON names that environment's interpreter. The lowest torch and vLLM are those of install-stack.sh.
set -eu

[ $# -eq 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }

# The stable image has this transformers, and this numpy, since it installs the dependencies of an older verl last.
# The others are those of verl's uv.lock, except that its TransferQueue, filelock and peft are too old.
"${PYTHON:-python3}" -m pip install --no-deps --upgrade --target "$1" \
    transformers==5.3.0 numpy==1.26.4 TransferQueue==0.1.10 filelock==3.30.0 \
    accelerate==1.14.0 aiohttp==3.14.1 datasets==5.0.0 huggingface-hub==1.19.0 hydra-core==1.3.3 msgspec==0.21.1 \
    pandas==3.0.3 peft==0.20.0 pyarrow==24.0.0 pydantic==2.13.4 pydantic-core==2.46.4 ray==2.55.1 wrapt==2.2.1

# vLLM needs a later transformers, so its tests put this folder before the other.
"${PYTHON:-python3}" -m pip install --no-deps --upgrade --target "$1/with-vllm" transformers==5.5.3

# TransferQueue's wheel has folders of these names at its top, which would hide ours.
rm -rf "$1/tests" "$1/scripts"
