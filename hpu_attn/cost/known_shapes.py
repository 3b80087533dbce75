"""Speeds up the meta device, where torch works out most results' shapes in Python."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class KnownShapes(TorchDispatchMode):
    """Within it an operator that makes one new meta tensor runs once for each kind of input."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if func.is_view or not (isinstance(first, Tensor) and first.is_meta):
            return func(*args, **kwargs)
        key = func, torch.get_default_dtype(), _described((args, *kwargs.items()))
        if known := self._known.get(key):
            shape, strides, dtype = known
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        is_new = isinstance(result, Tensor) and result.is_meta and not func._schema.is_mutable
        if is_new and result.untyped_storage() is not first.untyped_storage():
            self._known[key] = result.shape, result.stride(), result.dtype
        return result


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    return type(value), value
