"""verl writes the tokenizer's pad token into the model's config, which freezes that token's input embedding."""

from typing import Any

import torch

from verl_opd.integration.repairs.faults import found


def restore_padding_index(engine: Any) -> None:
    from transformers import AutoConfig

    model, embedding = engine.model_config, engine.module.get_input_embeddings()
    published = AutoConfig.from_pretrained(model.local_hf_config_path, trust_remote_code=model.trust_remote_code)
    index = getattr(published.get_text_config(), "pad_token_id", None)
    for table in embedding.modules():  # FSDP and peft may have wrapped it
        is_table = isinstance(table, torch.nn.Embedding)
        if is_table and found("a frozen pad token", index != table.padding_idx == model.tokenizer.pad_token_id):
            table.padding_idx = index
