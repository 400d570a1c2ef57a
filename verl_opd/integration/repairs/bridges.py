"""Faults of Megatron's two bridges to transformers, with tied heads. On a fixed bridge, these change nothing.

mbridge shares its table of names between student and teacher. Megatron-Bridge's copy of a tied head misses that of an
interleaved pipeline.
"""

import functools
from typing import Any

import wrapt

_HEAD, _EMBEDDING = "output_layer.weight", "embedding.word_embeddings.weight"


@functools.cache
def repair_bridges() -> None:
    wrapt.register_post_import_hook(_give_each_mbridge_its_names, "mbridge.core.bridge")
    wrapt.register_post_import_hook(_tie_across_virtual_stages, "megatron.bridge.models.conversion.model_bridge")


def _give_each_mbridge_its_names(module: Any) -> None:
    """For a tied model, mbridge renames the head in a table that the whole family shares; for Llama, not at all."""
    initialize = module.Bridge.__init__

    @functools.wraps(initialize)
    def initialize_with_a_copy(bridge: Any, *arguments: Any, **options: Any) -> None:
        names = bridge._DIRECT_MAPPING = dict(bridge._DIRECT_MAPPING)
        initialize(bridge, *arguments, **options)
        if getattr(bridge.hf_config, "tie_word_embeddings", False) and {_HEAD, _EMBEDDING} <= names.keys():
            names[_HEAD] = names[_EMBEDDING]

    module.Bridge.__init__ = initialize_with_a_copy


def _tie_across_virtual_stages(module: Any) -> None:
    """Megatron-Bridge looks for a tied head in a rank's first chunk, but interleaving puts it in the last."""
    broadcast = getattr(module.MegatronModelBridge, "_broadcast_shared_embeddings", None)

    def broadcast_to_the_head(bridge: Any, chunks: Any) -> None:
        ends_in_head = getattr(module.unwrap_model(chunks)[-1], "post_process", False)
        broadcast(bridge, chunks[-1:] if ends_in_head else chunks)  # type: ignore[misc]

    if broadcast:
        module.MegatronModelBridge._broadcast_shared_embeddings = broadcast_to_the_head
