"""The served model: loading it, moving it, and giving it the trainer's weights or adapter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from verl.utils.fsdp_utils import normalize_peft_param_name

from verl_opd.models.inspection import require_sound_files
from verl_opd.models.quantization import dequantize_on_load
from verl_opd.models.skeleton import auto_class_of, build_skeleton
from verl_opd.models.trial import try_model


def load_model(model_config: Any, dtype: torch.dtype) -> Any:
    """On the host."""
    hf_config, trust_remote_code = model_config.hf_config, model_config.trust_remote_code
    require_sound_files(model_config, f"The model {model_config.path}", None)
    attention = try_model(build_skeleton(hf_config, trust_remote_code), "sdpa", longest=0).attention
    dequantize_on_load(hf_config)
    model = auto_class_of(hf_config).from_pretrained(
        model_config.local_path,
        config=hf_config,
        dtype=dtype,
        attn_implementation=attention,
        trust_remote_code=trust_remote_code,
    )
    return model.eval().requires_grad_(False)


class Weights:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._by_name: dict[str, Tensor] = {}
        self._adapter: dict[str, tuple[Tensor, Tensor]] = {}  # by layer
        self._hooks: list[Any] = []

    def move_to(self, device: torch.device) -> None:
        self._by_name = {}  # they would keep the old place's memory
        self._model.to(device)
        self._adapter = {path: (down.to(device), up.to(device)) for path, (down, up) in self._adapter.items()}

    def load(self, weights: dict[str, Tensor]) -> None:
        if not self._by_name:
            self._by_name = self._model.state_dict()
            self._by_name |= _single_experts(self._by_name)
        for name, weight in normalize_peft_param_name(weights).items():
            self._by_name[name].copy_(weight.to(self._model.device))  # a cast during the copy would be the host's work

    def load_adapter(self, weights: dict[str, Tensor], scale: float) -> None:
        """Replaces the one before it. It stays beside the weights, since bf16 would round most of it away in them."""
        copied = partial(Tensor.to, device=self._model.device, dtype=self._model.dtype, copy=True)
        self._adapter = {
            name.removeprefix("base_model.model.").split(".lora_A.")[0]: (
                copied(down),
                copied(weights[name.replace(".lora_A.", ".lora_B.")]),
            )
            for name, down in weights.items()
            if ".lora_A." in name
        }
        for hook in self._hooks:
            hook.remove()
        self._hooks = [
            self._model.get_submodule(path).register_forward_hook(partial(self._adapted, path, scale))
            for path in self._adapter
        ]

    def _adapted(self, path: str, scale: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        down, up = self._adapter[path]
        return output + scale * linear(linear(inputs[0].to(down.dtype), down), up)


def _single_experts(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """verl sends experts one by one, and transformers stacks them. These are views into the stacks."""
    views: dict[str, Tensor] = {}
    for name, stack in weights.items():
        experts, _, matrix = name.rpartition(".")
        if experts.endswith(".experts") and matrix in ("gate_up_proj", "down_proj"):
            parts = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else ("down_proj",)
            for part, halves in zip(parts, stack.chunk(len(parts), dim=1), strict=True):
                views |= {f"{experts}.{index}.{part}.weight": view for index, view in enumerate(halves)}
    return views
