"""What Megatron needs before it is imported, in every process: its checkpoint writers never import verl."""

import sys
import typing
from unittest.mock import MagicMock

import typing_extensions

# Stands for Triton, which only this module imports without asking. It serves CUDA graphs.
sys.modules["megatron.core.transformer.moe.paged_stash"] = MagicMock()
# Stands for Python 3.12.
typing.override = typing_extensions.override  # type: ignore[attr-defined]
