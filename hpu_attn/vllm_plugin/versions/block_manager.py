"""vLLM's own block manager, without an engine around it."""

from typing import Any

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core.kv_cache_manager import KVCacheManager

from hpu_attn.attention.cache.specs import CacheSpec
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.cache_specs import vllm_specs


def block_manager(num_blocks: int, block_size: int, longest: int, prefix_caching: bool) -> Any:
    """For one layer that keeps whole sequences, of up to `longest` tokens."""
    layers = vllm_specs({"layer": CacheSpec(block_size, 1, 1, torch.bfloat16)}, windows=False)
    if since("0.35"):
        group = interface.KVCacheGroup.from_layers(layers)
    else:
        group = interface.KVCacheGroupSpec([*layers], layers["layer"])
    config = interface.KVCacheConfig(num_blocks, [], [group])
    return KVCacheManager(config, longest, block_size, block_size, enable_caching=prefix_caching)
