"""Tells vLLM what each layer keeps, from which it makes the groups that have a block table each."""

import logging
from collections.abc import Mapping
from copy import copy
from typing import Any

from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig

from hpu_attn.attention.cache.specs import CacheSpec, can_share_caches
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.wrapping import replace

logger = logging.getLogger(__name__)
LAYOUT = "LBNHC"  # By layer, block, token and head. From 0.30 vLLM asks, and counts bytes by it.
NULL_BLOCK = 0  # It stands in a table for each block that has left the window.
_RESERVED_BLOCKS = int(since("0.30"))  # From then on, vLLM's check of the size counts that block.


def frees_windows(config: VllmConfig, specs: Mapping[str, CacheSpec]) -> bool:
    """Whether these layers, which are those of all stages, get a block table for each window."""
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        return False
    if not can_share_caches([*specs.values()]):
        return False
    if not (given := config.cache_config.num_gpu_blocks_override):
        return True
    groups = _blocks_of_longest_sequence(config, vllm_specs(specs, True))
    if given < (needed := sum(groups) + _RESERVED_BLOCKS) and len(groups) > 1:
        logger.warning(
            "Windowed layers keep whole sequences, since --num-gpu-blocks-override %d is too few "
            "for a block table for each group of layers. That takes %d.",
            given,
            needed,
        )
        return False
    return True


def vllm_specs(specs: Mapping[str, CacheSpec], windows: bool) -> dict[str, Any]:
    """Without `windows` all layers keep whole sequences, and so have one block table."""
    return {
        name: _translated(spec, spec.window if windows else None) for name, spec in specs.items()
    }


def tables_of(config: KVCacheConfig) -> list[list[str]]:
    """This rank's layers in each block table."""
    return [group.layer_names for group in config.kv_cache_groups]


def narrowest_window(config: KVCacheConfig) -> int | None:
    """Among the block tables that lose the blocks which leave their window."""
    windows = []
    for group in config.kv_cache_groups:
        spec = group.manager_config.params if since("0.35") else group.kv_cache_spec
        if window := getattr(spec, "sliding_window", None):
            windows.append(window)
    return min(windows, default=None)


def _translated(spec: CacheSpec, window: int | None) -> Any:
    sizes = {
        "block_size": spec.block_size,
        "num_kv_heads": spec.num_kv_heads,
        "head_size": spec.head_size,
        "dtype": spec.dtype,
    }
    if since("0.35"):  # The spec gives the bytes, and a manager says which blocks are kept.
        pages = interface.MLAAttentionSpec if spec.kv_lora_rank else interface.AttentionSpec
        if window and not spec.kv_lora_rank:
            return managers.SlidingWindowManager.layer_config(pages(**sizes), sliding_window=window)
        return managers.FullAttentionManager.layer_config(pages(**sizes))
    if spec.kv_lora_rank:
        return interface.MLAAttentionSpec(**sizes)
    if window:
        return interface.SlidingWindowSpec(**sizes, sliding_window=window)
    return interface.FullAttentionSpec(**sizes)


def _blocks_of_longest_sequence(config: VllmConfig, specs: dict[str, Any]) -> list[int]:
    """In each of the groups that vLLM would make."""
    if since("0.30"):  # vLLM settles the layout only after it has asked for the specs.
        config = copy(config)
        config.cache_config = copy(config.cache_config)
        replace(config.cache_config, "kv_cache_layout", LAYOUT)
    if not since("0.35"):
        from vllm.v1.core.kv_cache_utils import get_kv_cache_groups

        kinds = [group.kv_cache_spec for group in get_kv_cache_groups(config, specs)]
        return [kind.max_memory_usage_bytes(config) // kind.page_size_bytes for kind in kinds]
    from vllm.v1.core.kv_cache_planning import get_kv_cache_groups

    groups = get_kv_cache_groups(config, specs)
    return [group.max_allocated_blocks_per_request(config) for group in groups]
