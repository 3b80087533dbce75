"""Tells vLLM what each layer keeps, from which it makes the groups that have a block table each."""

from collections.abc import Mapping
from typing import Any

from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
)

from hpu_attn.cache.groups import CacheSpec

NULL_BLOCK = 0  # It stands in a table for each block that has left the window.


def vllm_specs(specs: Mapping[str, CacheSpec], frees_windows: bool) -> dict[str, KVCacheSpec]:
    """Without `frees_windows` all layers keep whole sequences, and so have one block table."""

    def translated(spec: CacheSpec) -> KVCacheSpec:
        names = "block_size", "num_kv_heads", "head_size", "dtype"
        sizes: dict[str, Any] = {name: getattr(spec, name) for name in names}
        if spec.kv_lora_rank:
            return MLAAttentionSpec(**sizes)
        if spec.window and frees_windows:
            return SlidingWindowSpec(**sizes, sliding_window=spec.window)
        return FullAttentionSpec(**sizes)

    return {name: translated(spec) for name, spec in specs.items()}


def tables_of(config: KVCacheConfig) -> list[list[str]]:
    """This rank's layers in each block table."""
    return [group.layer_names for group in config.kv_cache_groups]


def narrowest_window(config: KVCacheConfig) -> int | None:
    """Among the block tables that lose the blocks which leave their window."""
    specs = [group.kv_cache_spec for group in config.kv_cache_groups]
    return min((x.sliding_window for x in specs if isinstance(x, SlidingWindowSpec)), default=None)
