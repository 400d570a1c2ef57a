"""The input embedding of the pad token."""

from typing import Any

import torch


def restore_padding_index(engine: Any) -> None:
    """verl writes the tokenizer's pad token into the model's config, which freezes that token's input embedding."""
    from transformers import AutoConfig

    model, embedding = engine.model_config, engine.module.get_input_embeddings()
    own = AutoConfig.from_pretrained(model.local_hf_config_path, trust_remote_code=model.trust_remote_code)
    for table in embedding.modules():  # FSDP and peft may have wrapped it
        if isinstance(table, torch.nn.Embedding) and table.padding_idx == model.tokenizer.pad_token_id:
            table.padding_idx = getattr(own.get_text_config(), "pad_token_id", None)
