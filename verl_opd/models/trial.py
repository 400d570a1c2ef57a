"""Tries a model's code on a few tokens, to learn which attention is exact and how samples may share a micro-batch."""

import copy
import importlib.util
import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from verl_opd.errors import first_line
from verl_opd.models.lengths import with_lengths_changed
from verl_opd.models.miniature import Miniature
from verl_opd.models.skeleton import quietly

PACKED, PADDED, ALONE = "packed", "padded", "alone"

_FLASH_STAND_IN = "verl_opd_flash_stand_in"
_SAMPLE, _NEIGHBOUR = 5, 11  # tokens
# What a config's lengths shrink to: one that a sample can pass, and one that only a packed row can.
_WITHIN_NEIGHBOUR, _WITHIN_ROW = 7, 12
_TOLERANCE = 1e-3  # of how much the logits vary from token to token
# Arguments of an attention function that it accepts and drops.
_DROPPED = {"sdpa": {"softcap": "cap", "s_aux": "sinks"}, "flash_attention_2": {"s_aux": "sinks"}}


@dataclass(frozen=True)
class Trial:
    attention: str
    why_attention: str | None = None  # if it is not the one that was asked for
    packing: str = PACKED
    why_packing: str | None = None  # if it is not packed
    is_conclusive: bool = True


def try_model(skeleton: Any, attention: str, longest: int, position_rows: int = 1) -> Trial:
    """Uses up the skeleton. `longest` is the most tokens of a sample; vision models have several rows of positions."""
    chosen, why = _supported_attention(skeleton, attention)
    config = copy.deepcopy(skeleton.config)  # the passes change it
    with quietly():
        try:
            passes = [_Passes(skeleton, longest, position_rows)]
            if not _has_custom_kernel(skeleton, chosen) and (dropped := passes[0].dropped_by(chosen)):
                chosen, why = "eager", f"{chosen} drops its attention's {dropped}"
            if shrunk := with_lengths_changed(config, partial(_shrunk, longest=longest)):
                with torch.device("meta"):
                    second = type(skeleton)(shrunk)
                passes.append(_Passes(second, _NEIGHBOUR, position_rows))
            if all(each.packing_is_exact(chosen) for each in passes):
                return Trial(chosen, why)
        except Exception as error:
            # These kernels need a GPU, and keep to the boundaries that they are given.
            has_custom_kernels = takes_boundaries(skeleton) and importlib.util.find_spec("fla")
            return Trial(chosen, why) if has_custom_kernels else untried(chosen, why, error)
        with suppress(Exception):
            if not all(each.padding_is_exact(chosen) for each in passes):
                return Trial(chosen, why, ALONE, "a sample depends on the others of its micro-batch")
    return Trial(chosen, why, PADDED, "a packed sample depends on the one before it")


def _shrunk(length: int, longest: int) -> int:
    """So that the trial's tokens pass it wherever real ones could."""
    return min(length, _WITHIN_NEIGHBOUR if length < longest else _WITHIN_ROW)


def untried(attention: str, why_attention: str | None, error: Exception) -> Trial:
    return Trial(attention, why_attention, PADDED, f"its code cannot be tried on a CPU ({first_line(error)})", False)


def takes_boundaries(model: Any) -> bool:
    """Whether verl tells it where each packed sample ends."""
    return "cu_seqlens" in inspect.signature(model.forward).parameters


def is_flash(attention: str) -> bool:
    return "flash" in attention


def padding_mask_for(attention: str, mask: Tensor) -> Tensor:
    """No token sees the padding after it. Told of none, sdpa runs its causal kernel, with no mask over all pairs."""
    return torch.ones_like(mask) if attention == "sdpa" else mask


def _has_custom_kernel(skeleton: Any, attention: str) -> bool:
    """transformers then fetches the flash attention that the model names, in place of the one that is asked for."""
    named = getattr(skeleton, "_compatible_flash_implementations", None)
    return bool(is_flash(attention) and named and importlib.util.find_spec("kernels"))


def _supported_attention(skeleton: Any, asked: str) -> tuple[str, str | None]:
    has_flash = skeleton._supports_flash_attn or getattr(skeleton, "_supports_flash_attn_2", False)
    if (is_flash(asked) and not has_flash) or (asked == "sdpa" and not skeleton._supports_sdpa):
        return "sdpa" if skeleton._supports_sdpa else "eager", f"its code does not support {asked}"
    return asked, None


class _Passes:
    """Calls the model as verl's FSDP engine does. A sample that comes first and alone is the standard."""

    def __init__(self, skeleton: Any, longest: int, position_rows: int) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_FLASH_STAND_IN, _attend_as_flash)
        self._model, self._miniature, self._position_rows = skeleton, Miniature(skeleton), position_rows
        ids = torch.arange(3, 3 + _SAMPLE + _NEIGHBOUR) % skeleton.config.get_text_config().vocab_size
        # The neighbour stands for the end of the longest sample, since some RoPEs follow the largest position.
        self._sample, self._neighbour = ids[:_SAMPLE], ids[_SAMPLE:]
        self._early, self._late = torch.arange(_SAMPLE), torch.arange(longest - _NEIGHBOUR, longest).clamp(min=0)

    def dropped_by(self, attention: str) -> str:
        droppable = _DROPPED.get(attention, {})
        if droppable:
            self._use_attention(_FLASH_STAND_IN)
            with suppress(Exception):  # older code has attention classes of its own, which need their mask
                self._alone()
        return " and ".join(what for name, what in droppable.items() if name in self._given_arguments())

    def _given_arguments(self) -> set[str]:
        return {name for module in self._model.modules() for name in getattr(module, "given_arguments", ())}

    def _use_attention(self, name: str) -> None:
        from transformers import PreTrainedConfig

        for module in self._model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = name

    def _alone(self) -> Tensor:
        return self._logits(self._sample[None], self._early[None])[0]

    @cached_property
    def _eagerly_alone(self) -> Tensor:
        """Asked for before any long row, since a RoPE that has switched may not switch back."""
        self._use_attention("eager")
        return self._alone()

    def packing_is_exact(self, attention: str) -> bool:
        """flash-attn finds the samples by their positions. All the others are given a mask, as eager is."""
        alone = self._eagerly_alone
        if is_flash(attention):
            self._use_attention(_FLASH_STAND_IN)
            alone = self._alone()
            if not self._given_arguments():
                raise NotImplementedError("it calls flash-attn itself")
        ids, positions = torch.cat([self._neighbour, self._sample]), torch.cat([self._late, self._early])
        options = {}
        if takes_boundaries(self._model):
            options = dict.fromkeys(("cu_seqlens", "cu_seqlens_cpu"), torch.tensor([0, _NEIGHBOUR, len(ids)]))
        return _is_unchanged(self._logits(ids[None], positions[None], **options)[0, _NEIGHBOUR:], alone)

    def padding_is_exact(self, attention: str) -> bool:
        alone = self._eagerly_alone
        self._use_attention("eager")
        rows = (self._neighbour, self._sample), (self._late, self._early)
        ids, positions = (pad_sequence(list(pair), batch_first=True) for pair in rows)
        mask = (torch.arange(_NEIGHBOUR) < torch.tensor([[_NEIGHBOUR], [_SAMPLE]])).long()
        mask = padding_mask_for(attention, mask)
        return _is_unchanged(self._logits(ids, positions, mask)[1, :_SAMPLE], alone)

    def _logits(self, ids: Tensor, positions: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
        if self._position_rows > 1:
            positions = positions.expand(self._position_rows, -1, -1)
        return self._miniature.logits(input_ids=ids, position_ids=positions, attention_mask=mask, **options)


def _is_unchanged(logits: Tensor, alone: Tensor) -> bool:
    variation = (alone - alone.mean(dim=0)).norm()
    if not (logits.isfinite().all() and variation > 10 * _TOLERANCE * alone.norm()):
        raise ValueError("on made-up weights, its output says too little of its input")
    return bool((logits - alone).norm() <= _TOLERANCE * variation)


def _attend_as_flash(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, None]:
    """Without a mask, transformers' flash attention keeps samples apart only if the layer hands it their positions."""
    module.given_arguments = [name for name, argument in arguments.items() if argument is not None]
    positions, length = arguments.get("position_ids"), query.shape[2]
    visible = torch.ones(length, length, dtype=torch.bool)
    if getattr(module, "is_causal", True):
        visible = visible.tril()
    if positions is not None and positions.shape == (1, length):
        samples = (positions[0] == 0).cumsum(dim=0)
        visible &= samples[:, None] == samples
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    return attended.transpose(1, 2).contiguous(), None
