"""Stands for a GPU. Its tensors are plain CPU tensors whose storage is labelled `cpu:1`.

As on a GPU, an operation on tensors of both devices raises, and so does reading a device tensor as a NumPy array or
pickling it. `counts` holds the launches, the syncs and the bytes moved, and `memory` the bytes on the device.
A copy to the host with `non_blocking` holds garbage until something waits for the device.
"""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")
# Made by a factory inside C++, which loses the device's index. It goes with whatever it meets.
_EITHER = "either"
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.is_nonzero}
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default}
_FACTORIES = ("tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "eye", "rand", "randn", "randint")
_LIKE_FACTORIES = ("zeros_like", "ones_like", "full_like", "empty_like")
_NEW_FACTORIES = ("new_tensor", "new_zeros", "new_ones", "new_full", "new_empty")

COUNTED = ("launches", "syncs", "bytes_to_device", "bytes_to_host")
counts: Counter[str] = Counter()
memory = {"in_use": 0, "peak": 0}
_thread = threading.local()
_on_the_way: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by host storage, what it will hold
_real_device, _real_to, _real_resize = Tensor.device, Tensor.to, torch.UntypedStorage.resize_


def _storage(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():
        # Nested tensors, DTensors and the results of collectives wrap the tensor that has the data.
        for name in ("_values", "_local_tensor", "elem"):
            if isinstance(wrapped := getattr(tensor, name, None), Tensor):
                return _storage(wrapped)
        return tensor.untyped_storage()


def _place(tensor: Tensor) -> Any:
    return getattr(_storage(tensor), "place", HOST)


def _label(tensor: Tensor, place: Any) -> Tensor:
    storage = _storage(tensor)
    storage.place = place
    if place == HOST or tensor.is_meta:
        storage.allocation = None
    elif getattr(storage, "allocation", None) is None:
        storage.allocation = _Allocation(storage.nbytes())
    return tensor


class _Allocation:
    """Counts a storage's bytes for as long as it lives."""

    def __init__(self, size: int) -> None:
        self._size, self._memory = 0, memory  # at exit, the module's names go first
        self.resize(size)

    def resize(self, size: int) -> None:
        self._memory["in_use"] += size - self._size
        self._memory["peak"], self._size = max(self._memory["peak"], self._memory["in_use"]), size

    def __del__(self) -> None:
        self._memory["in_use"] -= self._size


def _resize(storage: Any, size: int) -> Any:
    """FSDP frees and restores its gathered weights this way."""
    if allocation := getattr(storage, "allocation", None):
        allocation.resize(size)
    return _real_resize(storage, size)


def _count_copy(tensor: Tensor, target: torch.device) -> None:
    counts["bytes_to_device" if target == DEVICE else "bytes_to_host"] += tensor.numel() * tensor.element_size()


def _delay(copy: Tensor) -> None:
    storage = _storage(copy)
    with _disable_current_modes():
        _on_the_way[storage] = storage.clone()
        storage.fill_(0xFF)  # NaN, or -1


def _arrive(storage: Any) -> None:
    if (contents := _on_the_way.pop(storage, None)) is not None:
        with _disable_current_modes():
            storage.copy_(contents)


def synchronize(*_: Any) -> None:
    for storage in list(_on_the_way):
        _arrive(storage)


def _count_sync(waits: bool = True) -> None:
    if waits:
        counts["syncs"] += 1
        synchronize()


def _waiting_first(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        synchronize()
        return function(*args, **kwargs)

    return call


@contextmanager
def _making_on(place: torch.device) -> Iterator[None]:
    before, _thread.place = getattr(_thread, "place", None), place
    try:
        yield
    finally:
        _thread.place = before


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out shapes
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass comes back with operations on plain tensors
        place = _place_of_result(func, args, kwargs)
        if func in (aten.mm.dtype, aten.mm.dtype_out, aten.addmm.dtype_out):
            result = _widening_product(func, place, args, kwargs)
        elif func in _PRODUCTS and all(each.dtype == torch.bfloat16 for each in args):
            # As on tensor cores: fp32 sums, rounded once. A CPU's own bf16 products can be 50 times as slow.
            result = func(*(each.float() for each in args), **kwargs).bfloat16()
        else:
            result = func(*args, **kwargs)
        if place == DEVICE:
            _count_sync(func.overloadpacket in _WAITING)
            counts["launches"] += not func.is_view and "empty" not in func.__name__
        if not func.is_view or func.overloadpacket is aten.to:  # inside a subclass, `to` arrives whole
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and getattr(_storage(tensor), "place", _EITHER) == _EITHER:
                    _label(tensor, place)
        return result


def _place_of_result(func: Any, args: Any, kwargs: Any) -> Any:
    operation = func.overloadpacket
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and not leaf.is_meta]
    operands = [tensor for tensor in tensors if tensor.ndim or _place(tensor) != HOST]  # host scalars go anywhere
    if operation in _INDEXING and _place(args[0]) == DEVICE:  # and so do indices, at the price of a sync
        indices = [index for index in args[1] if index is not None]
        _count_sync(any(index.dtype == torch.bool or _place(index) == HOST for index in indices))
        operands = [tensor for tensor in operands if not any(tensor is index for index in indices)]
    places = {_place(tensor) for tensor in operands} - {_EITHER}
    if operation is aten.copy_:
        if len(places) == 2 and hasattr(_storage(args[1]), "place"):  # gloo's own buffers have no label
            _count_copy(args[0], _place(args[0]))
            _arrive(_storage(args[1]))  # the device's own copies run in order
        places = {_place(args[0])} - {_EITHER} or places
    elif len(places) == 2 and operation is not aten.set_:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {DEVICE} and {HOST}.")
    if asked := getattr(_thread, "place", None) or (DEVICE if kwargs.get("device") == DEVICE else None):
        return asked
    if places:
        return places.pop()
    only_host_scalars = tensors and all(_place(tensor) == HOST for tensor in tensors)
    return HOST if only_host_scalars and operation is not aten.lift_fresh else _EITHER


def _widening_product(func: Any, place: Any, args: Any, kwargs: Any) -> Tensor:
    """Stands for cuBLAS multiplying 16-bit operands into an fp32 result, which no CPU kernel does."""
    *total, left, right, dtype = args
    if place != DEVICE or left.dtype != right.dtype:
        raise RuntimeError(f"{func} cannot make {dtype} of {left.dtype} and {right.dtype} on {place}.")
    return (torch.addmm if total else torch.mm)(*total, left.to(dtype), right.to(dtype), **kwargs)


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    options = {name: kwargs.pop(name) for name in ("copy", "memory_format") if name in kwargs}
    target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if target is None or target.type != "cpu" or tensor.is_meta:
        return _real_to(tensor, *args, **kwargs, **options)
    options["dtype"] = dtype or tensor.dtype
    if _place(tensor) == _EITHER:
        _label(tensor, target)
    if _place(tensor) == target:
        return _real_to(tensor, **options)
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ or not tensor.is_nested:
        _count_copy(getattr(tensor, "_local_tensor", tensor), target)
        _count_sync(not non_blocking)
    _arrive(_storage(tensor))
    with _making_on(target):
        copy = _real_to(tensor, **options | {"copy": True})
    if non_blocking and target == HOST:
        _delay(copy)
    return copy


def _default_device() -> torch.device:
    """That of the innermost `with torch.device(...)`."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, torch.utils._device.DeviceContext)), HOST)


def _labelling(factory: Callable[..., Tensor], follows_first: bool) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("pin_memory", None)  # stands for pinned memory
        source = args[0] if args and isinstance(args[0], Tensor) else None
        default = _default_device()
        place = torch.device(
            kwargs.get("device") or (source.device if follows_first and source is not None else default)
        )
        if follows_first and source is not None and not kwargs.get("device") and _place(source) == _EITHER:
            return factory(*args, **kwargs)
        if place.type != "cpu":
            return factory(*args, **kwargs)
        if factory.__name__ == "as_tensor" and source is not None:
            return source.to(place, kwargs.get("dtype"))
        _count_sync(place == DEVICE and factory.__name__.endswith("tensor"))
        with _making_on(place):
            made = factory(*args, **kwargs)
        return made if made.is_meta else _label(made, place)

    return make


def _leaving(name: str, allowed: bool) -> None:
    method = getattr(Tensor, name)

    def checked(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _place(tensor) == DEVICE:
            if not (allowed or getattr(_thread, "may_read", False)):
                raise RuntimeError(f"{name} needs a tensor on the host, but this one is on {DEVICE}.")
            _count_sync()
        return method(tensor, *args, **kwargs)

    setattr(Tensor, name, checked)


@contextmanager
def readable() -> Iterator[None]:
    """Stands for `torch.save`, which copies from the device by itself."""
    _thread.may_read = True
    try:
        yield
    finally:
        _thread.may_read = False


@functools.cache
def install() -> None:
    """For the rest of this process, and for operations in this thread."""
    # Caches the real factories. Otherwise `with torch.device("meta")` would no longer know them.
    torch.utils._device._device_constructors()
    methods = {
        "device": property(lambda t: DEVICE if not t.is_meta and _place(t) == DEVICE else _real_device.__get__(t)),
        "to": _to,
        "cpu": lambda tensor, **options: _to(tensor, HOST, **options),
        "pin_memory": lambda tensor, *_, **__: tensor,
        "is_pinned": lambda tensor, *_, **__: True,
    }
    methods |= {name: _labelling(getattr(Tensor, name), follows_first=True) for name in _NEW_FACTORIES}
    for name, method in methods.items():
        setattr(Tensor, name, method)
    for name in (*_FACTORIES, *_LIKE_FACTORIES):
        setattr(torch, name, _labelling(getattr(torch, name), name in (*_LIKE_FACTORIES, "as_tensor")))
    torch.UntypedStorage.resize_ = _resize  # type: ignore[method-assign,assignment]
    torch.cpu.synchronize = torch.cpu.Event.synchronize = synchronize  # type: ignore[method-assign]
    torch.distributed.barrier = _waiting_first(torch.distributed.barrier)  # as NCCL's does
    TensorDictBase._sync_all = synchronize  # as it does where there is CUDA
    _leaving("tolist", allowed=True)
    _leaving("numpy", allowed=False)
    _leaving("__reduce_ex__", allowed=False)
    _Operations().__enter__()
