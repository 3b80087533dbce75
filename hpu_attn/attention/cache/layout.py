"""The geometry of a cache, and the check that a tensor suits it."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from hpu_attn.config.errors import InputError, positive_int
from hpu_attn.device.registry import device_for

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class CacheLayout:
    """One layer's cache. Slot = block id * block_size + offset.

    With `kv_lora_rank` it is a latent cache, as for MLA: each value is the start of its key.
    """

    num_blocks: int
    block_size: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype = torch.bfloat16
    device: torch.device | str = "cpu"
    kv_lora_rank: int | None = None

    def __post_init__(self) -> None:
        for name in ("num_blocks", "block_size", "num_kv_heads", "head_size"):
            object.__setattr__(self, name, positive_int(name, getattr(self, name)))
        if self.kv_lora_rank is not None:
            rank = positive_int("kv_lora_rank", self.kv_lora_rank)
            object.__setattr__(self, "kv_lora_rank", rank)
            if self.value_size >= self.head_size:
                raise InputError(
                    f"kv_lora_rank={self.kv_lora_rank} must be below head_size={self.head_size}, "
                    "which counts the key's rotary part too."
                )
        if self.dtype not in (*FLOATS, FP8):
            choices = ", ".join(map(str, (*FLOATS, FP8)))
            raise InputError(f"dtype={self.dtype!r} is not supported. Use one of {choices}.")
        object.__setattr__(self, "device", device_for(self.device).torch_device)

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def value_size(self) -> int:
        return self.kv_lora_rank or self.head_size

    @property
    def block_elements(self) -> int:
        """How many numbers one block of K holds."""
        return self.block_size * self.num_kv_heads * self.head_size


def check_tokens(name: str, tensor: object, heads: int, layout: CacheLayout) -> None:
    """Refuse anything but [tokens, heads, head_size] of the layout's dtype and device."""
    tensor = _require_tensor(name, tensor)
    if tensor.shape[1:] != (heads, layout.head_size):
        raise InputError(
            f"{name} has shape {list(tensor.shape)} but must be "
            f"[tokens, {heads}, {layout.head_size}]."
        )
    dtypes = FLOATS if layout.dtype == FP8 else (layout.dtype,)
    if tensor.dtype not in dtypes:
        raise InputError(
            f"{name} has dtype {tensor.dtype} but a cache of {layout.dtype} takes "
            f"{' or '.join(map(str, dtypes))}."
        )
    if tensor.device != layout.device:
        raise InputError(
            f"{name} is on device {tensor.device} but the cache is on {layout.device}."
        )


def check_alike(name: str, tensor: object, example_name: str, example: torch.Tensor) -> None:
    """Refuse anything but a tensor of `example`'s shape, dtype and device."""
    tensor = _require_tensor(name, tensor)
    for attribute in ("shape", "dtype", "device"):
        actual = getattr(tensor, attribute)
        expected = getattr(example, attribute)
        if actual != expected:
            raise InputError(f"{name} has {attribute} {actual} but {example_name} has {expected}.")


def check_indices(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    """Refuse anything but a tensor of one dimension that has one of these dtypes."""
    tensor = _require_tensor(name, tensor)
    if tensor.dim() != 1 or tensor.dtype not in dtypes:
        raise InputError(
            f"{name} has shape {list(tensor.shape)} and dtype {tensor.dtype} but must have one "
            f"dimension and be {' or '.join(map(str, dtypes))}."
        )


def as_number(value: object) -> object:
    """Unwrap a tensor or array of one element, such as a checkpoint's scale."""
    if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
        return value.item()
    return value


def _require_tensor(name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}.")
    return value
