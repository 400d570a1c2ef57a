"""verl's own keys and defaults, without composing a config: Hydra is busy while they are needed."""

import functools
from pathlib import Path
from typing import Any

import verl
import yaml


@functools.cache
def verls_defaults(for_megatron: bool) -> dict[str, Any]:
    name = f"_generated_ppo_{'megatron_' if for_megatron else ''}trainer.yaml"
    return dict(yaml.safe_load((Path(verl.__file__).parent / "trainer" / "config" / name).read_bytes()))
