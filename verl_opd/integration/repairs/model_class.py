"""verl chooses a model's class by its architecture's name, and gives `GPT2LMHeadModel` no head. Patch 0022."""

import functools
from typing import Any

from verl.utils import model as verl_model

from verl_opd.integration.repairs.faults import found
from verl_opd.models.quantization import dequantize_on_load
from verl_opd.models.skeleton import auto_class_of


@functools.cache
def load_any_causal_model() -> None:
    choose_class = verl_model.get_hf_auto_model_class

    def choose_class_with_head(hf_config: Any) -> Any:
        from transformers import AutoModel

        dequantize_on_load(hf_config)  # this is the last call before the weights are read
        chosen = choose_class(hf_config=hf_config)
        return auto_class_of(hf_config) if found("a model class without a head", chosen is AutoModel) else chosen

    verl_model.get_hf_auto_model_class = choose_class_with_head
