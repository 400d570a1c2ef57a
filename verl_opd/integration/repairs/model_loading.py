"""Has verl's FSDP engine load any causal model, with any LoRA adapter."""

import functools
from typing import Any

from verl.utils import fsdp_utils
from verl.utils import model as verl_model
from verl.utils.transformers_compat import unpack_visual_output
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.integration.repairs.model_patches import apply_verls_patches
from verl_opd.models.adapters import adapted_layers
from verl_opd.models.quantization import dequantize_on_load
from verl_opd.models.skeleton import auto_class_of

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
# verl takes the output of their vision towers for a tensor, also for the made-up image of a micro-batch of text.
_WANT_BARE_IMAGE_FEATURES = ("qwen2_vl", "qwen2_5_vl", "glm4v")


@functools.cache
def load_any_causal_model() -> None:
    choose_class = verl_model.get_hf_auto_model_class
    select_units = fsdp_utils._select_fsdp2_wrap_targets

    def choose_class_with_head(hf_config: Any) -> Any:
        """verl goes by the architecture's name, and gives `GPT2LMHeadModel` no head."""
        from transformers import AutoModel

        dequantize_on_load(hf_config)
        chosen = choose_class(hf_config=hf_config)
        return auto_class_of(hf_config) if chosen is AutoModel else chosen

    def patch_whatever_its_heads(model: Any, **options: Any) -> None:
        """verl reads both counts, to divide them among Ulysses ranks."""
        config = model.config.get_text_config()
        absent = [name for name in _HEAD_COUNTS if getattr(config, name, None) is None]
        before = dict(vars(config))
        vars(config).update(dict.fromkeys(absent, getattr(config, "num_attention_heads", 1)))
        apply_verls_patches(model, **options)
        for name in absent:
            vars(config).pop(name)
            vars(config).update({name: None} if name in before else {})
        if model.config.model_type in _WANT_BARE_IMAGE_FEATURES:
            model.model.visual.register_forward_hook(lambda _, __, output: unpack_visual_output(output)[0])

    def select_around_adapters(model: Any, layer_names: Any) -> list[Any]:
        """FSDP2 cannot take peft's wrapper of an embedding or a head as a unit. It joins the root, as tied ones do."""
        adapted = {module for _, layer in adapted_layers(model) for module in layer.modules()}
        return [module for module in select_units(model, layer_names) if module not in adapted]

    fsdp_utils._select_fsdp2_wrap_targets = select_around_adapters
    verl_model.get_hf_auto_model_class = choose_class_with_head
    transformer_impl.apply_monkey_patch = patch_whatever_its_heads
