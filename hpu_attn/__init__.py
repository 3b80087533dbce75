"""Paged attention for Intel Gaudi and the CPU.

Names load on first use, because Habana's runtime reads its mode when torch is imported and the
command line has to set that mode first.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpu_attn.attention.cache.grouped import store_kv_block, store_kv_block_metadata
    from hpu_attn.attention.cache.layout import CacheLayout
    from hpu_attn.attention.cache.storage import KVCache
    from hpu_attn.attention.kernels.merging import merge_state
    from hpu_attn.attention.paged import PagedAttention

__all__ = [
    "CacheLayout",
    "KVCache",
    "PagedAttention",
    "merge_state",
    "store_kv_block",
    "store_kv_block_metadata",
]

_HOMES = {
    "CacheLayout": "attention.cache.layout",
    "KVCache": "attention.cache.storage",
    "PagedAttention": "attention.paged",
    "merge_state": "attention.kernels.merging",
    "store_kv_block": "attention.cache.grouped",
    "store_kv_block_metadata": "attention.cache.grouped",
}


def __getattr__(name: str) -> object:
    if name == "compat":
        return import_module("hpu_attn.compat")
    if name not in _HOMES:
        raise AttributeError(f"module 'hpu_attn' has no attribute {name!r}")
    return getattr(import_module(f"hpu_attn.{_HOMES[name]}"), name)
