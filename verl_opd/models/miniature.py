"""Runs a skeleton on made-up weights that take neither memory nor time, however large the model is."""

import functools
import math
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_POOL_SIZE = 1 << 22  # above the sum of any weight's dimensions
_PERIOD = 16
_LONGEST_CHUNK = 16  # a recurrent layer pads its input to a whole chunk, and squares that
_FIRST_LAYERS = 4
_BIAS_SCALE = 0.01  # larger ones would drown the tokens
_MOST_ELEMENTS = 1 << 25
_aten = torch.ops.aten


class Miniature(TorchDispatchMode):
    """Each weight is a view of one small random pool, with strides of 1. The model's own code does all the rest."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, generator = model, torch.Generator().manual_seed(0)
        self._pool = torch.randn(_POOL_SIZE, generator=generator)
        _skip_repeated_layers(model)
        for module in model.modules():
            for owner in (module, getattr(module, "config", None)):
                if type(size := getattr(owner, "chunk_size", None)) is int and size > _LONGEST_CHUNK:
                    owner.chunk_size = _LONGEST_CHUNK  # type: ignore[union-attr]
        _compute_buffers(model)
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                start = int(torch.randint(_POOL_SIZE - sum(weight.shape), (), generator=generator))
                view = self._pool.as_strided(weight.shape, [1] * weight.dim(), start)
                if "bias" in name:
                    view = view * _BIAS_SCALE
                setattr(module, name, torch.nn.Parameter(view, requires_grad=False))
        model.eval()

    def logits(self, **inputs: Any) -> Tensor:
        with torch.no_grad(), self:
            return self._model(**inputs, use_cache=False).logits

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is _aten.embedding.default:
            return args[0][args[1]] / args[0].shape[1] ** 0.5
        if operation in (_aten.mm.default, _aten.bmm.default) and self._is_weight(args[1]):
            return _product(*args)
        if operation is _aten.addmm.default and self._is_weight(args[2]):
            return args[0] + _product(args[1], args[2])
        if torch.Tag.pointwise in operation.tags:
            shapes = [argument.shape for argument in args if isinstance(argument, Tensor)]
            if math.prod(numpy.broadcast_shapes(*shapes)) > _MOST_ELEMENTS:
                raise MemoryError("it needs too much memory without its kernels")
        return operation(*args, **(kwargs or {}))

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self._pool.data_ptr()


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    """As if the weight's rows repeated, so that every input counts and only a few rows are read."""
    width = inputs.shape[-1]
    period = min(_PERIOD, width)
    folded = torch.nn.functional.pad(inputs, (0, -width % period)).unflatten(-1, (-1, period)).sum(dim=-2)
    return folded @ weight[..., :period, :] / width**0.5


def _compute_buffers(model: Any) -> None:
    """As loading does, for RoPE's frequencies and the like. One that stays 0 could hide a whole branch."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.ones_like(buffer, device="cpu"))
    for weight in model.parameters():
        weight._is_hf_initialized = True
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def _skip_repeated_layers(model: Any) -> None:
    """The first few layers, the last, and one of each other kind show all that the rest would."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    for stack in [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]:
        firsts: dict[Any, Any] = {}
        for index, layer in enumerate(stack):
            if type(layer).__name__ in (model._no_split_modules or ()):
                first = firsts.setdefault((str(layer_types[index : index + 1]), _settings_of(layer)), layer)
                if first is layer or index < _FIRST_LAYERS or index == len(stack) - 1:
                    layer.register_forward_hook(lambda module, inputs, output: setattr(module, "last_output", output))
                else:
                    layer.forward = functools.partial(_pass_through, first)


def _settings_of(layer: torch.nn.Module) -> tuple[Any, ...]:
    return tuple(
        (path, type(module), name, value)
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | int | float | str) and name not in ("layer_idx", "layer_id", "layer_number")
    )


def _pass_through(like: Any, *inputs: Any, **named: Any) -> Any:
    hidden = inputs[0] if inputs else named["hidden_states"]
    return (hidden, *like.last_output[1:]) if isinstance(like.last_output, tuple) else hidden
