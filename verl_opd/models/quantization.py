"""verl's engines cast every weight, so a quantized model is right only if transformers dequantizes it first."""

import inspect
from typing import Any


def quantization_of(hf_config: Any) -> str | None:
    settings = getattr(hf_config, "quantization_config", None)
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def can_dequantize(method: str) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    settings_class = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    return settings_class is not None and "dequantize" in inspect.signature(settings_class.__init__).parameters


def dequantize_on_load(hf_config: Any) -> None:
    if quantization_of(hf_config):
        hf_config.quantization_config["dequantize"] = True
