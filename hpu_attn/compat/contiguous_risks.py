"""The features with which a host's contiguous path is wrong, or not known to be right.

VLLM_CONTIGUOUS_PA switches more than the decode kernel's fetch. The host's metadata then gives each
block one owner, its cache modules slice instead of gathering, and its defragmenter moves blocks.
"""

import inspect
import os
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from typing import Any

from hpu_attn.compat.hosts import HOMES


def contiguous_risks(host: str, config: Any, prefix_caching: bool) -> list[str]:
    """Name each such feature that a VllmConfig or the environment asks for."""
    return [name for name, asked in _features(host, config, prefix_caching) if asked]


def _features(host: str, config: Any, prefix_caching: bool) -> Iterator[tuple[str, object]]:
    def field(path: str) -> Any:
        # The hosts run on many releases of vLLM, and an older one lacks the newer fields.
        return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), config)

    # A block has one owner, so all other rows that share it lose it. Each draft is such a row.
    yield "prefix caching", prefix_caching
    yield "speculative decoding", field("speculative_config")
    # These address blocks by the scheduler's ids, also after the defragmenter has moved them.
    yield "a KV connector", field("kv_transfer_config.kv_connector")
    yield "KV offloading", field("cache_config.kv_offloading_size")
    yield (
        "state-space layers",
        field("model_config.is_hybrid") or field("model_config.is_attention_free"),
    )
    # The defragmenter moves K and V, and leaves their scales. Any value sets these variables.
    yield (
        "dynamic KV scales (VLLM_DYNAMIC_KV_QUANT)",
        {"QUANT_CONFIG", "VLLM_DYNAMIC_KV_QUANT"} <= os.environ.keys(),
    )
    # A prefill's context is a list of scattered blocks, for which a slice gives the wrong ones.
    yield "MLA", field("model_config.use_mla")
    yield (
        f"chunked prefill in this release of {host}",
        field("scheduler_config.enable_chunked_prefill") and not _gathers_prefill_context(host),
    )
    # vllm-gaudi refuses ALiBi on the gather path. On the contiguous one its decode omits the bias.
    yield "ALiBi", host == "vllm_gaudi" and field("model_config.uses_alibi")
    # These build block lists of their own, whose handling differs between the host's releases.
    yield "a sliding window", field("model_config.hf_text_config.sliding_window")
    yield "chunked attention", field("model_config.hf_text_config.attention_chunk_size")
    yield "an encoder-decoder model", field("model_config.is_encoder_decoder")
    yield "a pooling model", field("model_config.runner_type") == "pooling"
    # The flag is one for the process, and the models that come later are not known yet.
    yield (
        "several models (VLLM_HPU_MULTI_MODEL_CONFIG)",
        os.environ.get("VLLM_HPU_MULTI_MODEL_CONFIG"),
    )


def _gathers_prefill_context(host: str) -> bool:
    """Whether the host's cache module has the switch for that, which came in vllm-gaudi 0.24."""
    try:
        source = inspect.getsource(import_module(f"{HOMES[host]}.utils"))
    except (ModuleNotFoundError, OSError):
        return False
    return "_fetch_by_id" in source
