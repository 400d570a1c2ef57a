"""Adapters as peft saves them, far enough from 0 to matter."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.tiny_models import load_model


def save_adapter(folder, base, **options):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(load_model(base), LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def load_adapted(base, adapter):
    return PeftModel.from_pretrained(load_model(base), adapter, is_trainable=True).eval()
