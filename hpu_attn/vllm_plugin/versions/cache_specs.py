"""Tells vLLM what each layer keeps, from which it makes the groups that have a block table each."""

import logging
from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import get_kv_cache_groups
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
)

from hpu_attn.cache.groups import CacheSpec, can_share_caches

logger = logging.getLogger(__name__)
NULL_BLOCK = 0  # It stands in a table for each block that has left the window.


def frees_windows(config: VllmConfig, specs: Mapping[str, CacheSpec]) -> bool:
    """Whether these layers, which are those of all stages, get a block table for each window."""
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        return False
    if not can_share_caches([*specs.values()]):
        return False
    if not (given := config.cache_config.num_gpu_blocks_override):
        return True
    groups = [x.kv_cache_spec for x in get_kv_cache_groups(config, vllm_specs(specs, True))]
    needed = sum(x.max_memory_usage_bytes(config) // x.page_size_bytes for x in groups)
    if given < needed and len(groups) > 1:
        logger.warning(
            "Windowed layers keep whole sequences, since --num-gpu-blocks-override %d is too few "
            "for a block table for each group of layers. That takes %d.",
            given,
            needed,
        )
        return False
    return True


def vllm_specs(specs: Mapping[str, CacheSpec], windows: bool) -> dict[str, KVCacheSpec]:
    """Without `windows` all layers keep whole sequences, and so have one block table."""

    def translated(spec: CacheSpec) -> KVCacheSpec:
        names = "block_size", "num_kv_heads", "head_size", "dtype"
        sizes: dict[str, Any] = {name: getattr(spec, name) for name in names}
        if spec.kv_lora_rank:
            return MLAAttentionSpec(**sizes)
        if spec.window and windows:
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
