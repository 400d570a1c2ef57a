"""A transformers model reads a text, and gives its output layer at a few positions at a time."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.heads.protocol import Head

_POSITIONS_AT_ONCE = 1024


def spread(model: Any, rooms: Mapping[int | str, int], **options: Any) -> Any:
    """Fills the devices in turn, each up to its room in bytes. Layers left on the host are fetched for each text."""
    from accelerate import dispatch_model, infer_auto_device_map

    whole_layers = list(getattr(model, "_no_split_modules", None) or ())
    places = infer_auto_device_map(model, max_memory=dict(rooms), no_split_module_classes=whole_layers)
    return dispatch_model(model, places, **options)


class Reader:
    """`is_plain` says that the logits are just the hidden states times the head's weight. Use it in one thread."""

    def __init__(self, model: Any, processor: Any, is_plain: bool, device: torch.device, kernel: str) -> None:
        from accelerate.utils import align_module_device

        self.model, self._processor, self._device, self._kernel = model, processor, device, kernel
        self._layer, self._weight = model.get_output_embeddings(), None
        if is_plain and type(self._layer) is torch.nn.Linear:
            with align_module_device(self._layer):
                self._weight = self._layer.weight.detach().to(device)

    @torch.no_grad()
    def heads(self, ids: Tensor, places: Tensor, media: Mapping[str, Any]) -> Iterator[tuple[Tensor, Head]]:
        """For each part of `places`, its index into them, and the distributions of the tokens there."""
        hidden = self._through_the_layer(ids, None, self._images(ids, media))[0].to(self._device)[0, places - 1]
        for part in torch.arange(len(places), device=self._device).split(_POSITIONS_AT_ONCE):
            if self._weight is not None:
                yield part, LinearHead(hidden[part].to(self._weight.dtype), self._weight, self._kernel)
            else:  # the model's own code then applies its bias, cap or scale
                logits = self._through_the_layer(ids[-1:], hidden[None, part], {})[1]
                yield part, LogitsHead(logits[0].to(self._device))

    def _through_the_layer(self, ids: Tensor, instead: Tensor | None, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """What the output layer was to get, and the logits of what it gets `instead`, or else of one position."""
        given: list[Tensor] = []

        def swap(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            given.append(arguments[0])
            return (arguments[0][:, :1] if instead is None else instead.to(arguments[0].device),)

        with self._layer.register_forward_pre_hook(swap):
            logits = self.model(input_ids=ids[None].to(self._device), use_cache=False, **inputs).logits
        if [each.shape[:2] for each in given] != [(1, len(ids))]:
            raise ValueError("its code does not call its output layer once on the whole text")
        return given[0], logits

    def _images(self, ids: Tensor, media: Mapping[str, Any]) -> dict[str, Tensor]:
        if not (images := media.get("image_data")):
            return {}
        options = media.get("mm_processor_kwargs") or {}
        inputs = dict(self._processor.image_processor(images=images, return_tensors="pt", **options))
        bare = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        # The processor gives these for the prompt alone.
        for name in {"mm_token_type_ids", "token_type_ids"} & inspect.signature(bare.forward).parameters.keys():
            inputs[name] = (ids[None] == self._processor.image_token_id).long()
        return {name: value.to(self._device) for name, value in inputs.items()}
