"""vLLM's own block manager and scheduler, without an engine around them."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.structured_output import StructuredOutputManager

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.specs import CacheSpec
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.cache_specs import vllm_specs
from hpu_attn.vllm_plugin.versions.wrapping import replace


def block_manager(num_blocks: int, block_size: int, longest: int, prefix_caching: bool) -> Any:
    """For one layer that keeps whole sequences, of up to `longest` tokens."""
    config = _one_layer(num_blocks, block_size)
    return KVCacheManager(config, longest, block_size, block_size, enable_caching=prefix_caching)


def scheduler(limits: Limits, prefix_caching: bool) -> Any:
    """Make the scheduler that would serve a Llama with these limits, and vLLM's other defaults."""
    model = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": limits.max_model_len,
        "num_hidden_layers": 1,
    }
    with TemporaryDirectory() as folder:
        drafts = limits.tokens_per_decode - 1
        head = {"method": "eagle", "model": folder, "num_speculative_tokens": drafts}
        Path(folder, "config.json").write_text(json.dumps(model))
        arguments = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            max_num_seqs=limits.max_num_seqs,
            max_model_len=limits.max_model_len,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            block_size=limits.block_size,
            enable_prefix_caching=prefix_caching,
            speculative_config=head if limits.even_drafts else None,
        )
        config = arguments.create_engine_config()
        replace(config.cache_config, "num_gpu_blocks", limits.num_blocks)
        return config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=_one_layer(limits.num_blocks, limits.block_size),
            structured_output_manager=StructuredOutputManager(config),
            block_size=limits.block_size,
        )


def _one_layer(num_blocks: int, block_size: int) -> interface.KVCacheConfig:
    layers = vllm_specs({"layer": CacheSpec(block_size, 1, 1, torch.bfloat16)})
    if since("0.35"):
        group = interface.KVCacheGroup.from_layers(layers)
    else:
        group = interface.KVCacheGroupSpec([*layers], layers["layer"])
    return interface.KVCacheConfig(num_blocks, [], [group])
