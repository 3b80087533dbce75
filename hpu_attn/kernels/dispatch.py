"""Chooses a kernel, and runs one part of a plan on it."""

import logging
from functools import cache

from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.device import native
from hpu_attn.device.base import Device
from hpu_attn.errors import InputError
from hpu_attn.kernels.fused import fused
from hpu_attn.kernels.portable_decode import decode
from hpu_attn.kernels.portable_prefill import prefill
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.shapes import Shape


def choose_kernel(asked: str | None, device: Device) -> str:
    """The kernel asked for if it can run here; by default, the fastest for the device."""
    if asked not in (None, "portable", "fused"):
        raise InputError(f"kernel={asked!r} is not understood. Use portable or fused.")
    on_cpu = device.torch_device.type == "cpu"
    if asked == "portable" or (asked is None and not on_cpu):
        return "portable"
    if not on_cpu:
        raise InputError(f"kernel='fused' runs on the CPU, not on {device.torch_device}.")
    if native.library() is not None:
        return "fused"
    if asked:
        raise InputError(f"kernel='fused' cannot run: {native.MISSING}.")
    _warn_once_of_missing_build()
    return "portable"


@cache
def _warn_once_of_missing_build() -> None:
    logging.getLogger(__name__).warning("Using the slower portable kernel: %s.", native.MISSING)


def run_part(
    kernel: str,
    query: Tensor,
    cache: KVCache,
    shape: Shape,
    index: Tensor,
    scoring: Scoring,
    host_index: Ints | None = None,
) -> Tensor:
    """[shape.tokens, heads, head_size] in and out. Give `host_index` only outside graphs."""
    if kernel == "fused":
        return fused(query, cache, shape, index, scoring)
    if shape.prompt:
        return prefill(query, cache, shape, index, scoring, host_index)
    return decode(query, cache, shape, index, scoring)
