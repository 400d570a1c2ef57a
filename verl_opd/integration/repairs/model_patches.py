"""verl's patches of a transformers model: counts of heads (patch 0021), TRL (patch 0041), and vision towers."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PretrainedConfig
from verl.models.transformers import monkey_patch
from verl.utils.transformers_compat import unpack_visual_output

from verl_opd.integration.repairs.faults import fails, found
from verl_opd.integration.replacing import replaced

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
_VISION_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "glm4v")


def apply_verls_patches(model: Any, **options: Any) -> None:
    with _without_trl(model), _with_head_counts(model.config.get_text_config()):
        monkey_patch.apply_monkey_patch(model, **options)
    if model.config.model_type in _VISION_FAMILIES:
        _unpack_image_features(model.model)


def _patch_a_stand_in(counts: dict[str, int | None]) -> None:
    """Of no family and not packed, so that verl changes none of transformers' classes."""
    stand_in: Any = torch.nn.Module()
    stand_in.config = PretrainedConfig()
    vars(stand_in.config).update(counts)
    monkey_patch.apply_monkey_patch(stand_in, use_remove_padding=False)


@contextmanager
def _without_trl(model: Any) -> Iterator[None]:
    """Wherever TRL is installed, verl imports its value head, which TRL 1.20 lacks. Only a critic can have one."""
    is_faulty = fails(lambda: _patch_a_stand_in(dict.fromkeys(_HEAD_COUNTS, 1)))
    if hasattr(model, "v_head") or not found("an import of TRL's value head", is_faulty):
        yield
        return
    with replaced(monkey_patch, "is_trl_available", lambda: False):
        yield


@contextmanager
def _with_head_counts(config: PretrainedConfig) -> Iterator[None]:
    """verl reads both counts, to divide them among Ulysses ranks."""
    stated = {name: getattr(config, name) for name in _HEAD_COUNTS if hasattr(config, name)}
    absent = [name for name in _HEAD_COUNTS if stated.get(name) is None]
    if not absent or not found("a need for counts of heads", fails(lambda: _patch_a_stand_in(stated))):
        yield
        return
    before = dict(vars(config))
    vars(config).update(dict.fromkeys(absent, getattr(config, "num_attention_heads", 1)))
    try:
        yield
    finally:
        for name in absent:
            vars(config).pop(name)
            vars(config).update({name: None} if name in before else {})


def _unpack_image_features(body: Any) -> None:
    """verl takes the vision tower's output for a tensor, also for the made-up image of a micro-batch of text."""
    if found("a vision tower's output as a tensor", fails(lambda: _embed_text_and_an_image(body))):
        body.visual.register_forward_hook(lambda _, __, output: unpack_visual_output(output)[0])


def _embed_text_and_an_image(body: Any) -> None:
    """By verl's forward for the model's body, on stand-ins for its parts."""
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    features: Any = torch.zeros(1, 1)

    def tower(*_: Any, **__: Any) -> BaseModelOutputWithPooling:
        return BaseModelOutputWithPooling(last_hidden_state=features, pooler_output=features)

    vars(tower)["dtype"] = features.dtype
    stand_in = SimpleNamespace(
        config=body.config,
        visual=tower,
        get_input_embeddings=lambda: lambda ids: features[None],
        language_model=lambda **_: None,
    )
    ids = torch.tensor([[body.config.image_token_id]])
    for pixels in (None, features):
        type(body).forward(stand_in, input_ids=ids, pixel_values=pixels)
