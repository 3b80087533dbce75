"""The features with which a host's contiguous path is wrong, or not known to be right.

VLLM_CONTIGUOUS_PA switches more than the decode kernel's fetch. The host's metadata then gives each
block one owner, its cache modules slice instead of gathering, and its defragmenter moves blocks.
"""

import inspect
import os
from functools import reduce
from importlib import import_module
from typing import Any

from hpu_attn.compat.hosts import HOMES
from hpu_attn.config.settings import FALSE_WORDS

ALIBI = "ALiBi"


def wrong_features(host: str, config: Any, prefix_caching: bool) -> list[str]:
    """Of what a VllmConfig or the environment asks for, that which gives wrong results."""
    chunked_prefill = _field(config, "scheduler_config.enable_chunked_prefill")
    features = {
        # A block has one owner, so all other rows that share it lose it. Each draft is such a row.
        "prefix caching": prefix_caching,
        "speculative decoding": _field(config, "speculative_config"),
        # A prefill's context is a list of scattered blocks, for which a slice gives the wrong ones.
        "MLA": _field(config, "model_config.use_mla"),
        f"chunked prefill in this release of {host}": (
            chunked_prefill and not _gathers_prefill_context(host)
        ),
        # Its decode omits the bias.
        ALIBI: host == "vllm_gaudi" and _field(config, "model_config.uses_alibi"),
    }
    if _defragments(host):
        features |= _spoilt_by_moves(config)
    return [name for name, asked in features.items() if asked]


def doubtful_features(config: Any) -> list[str]:
    """Those with which we would not choose that path, though it may be right."""
    features = {
        # These build block lists of their own, whose handling differs between the host's releases.
        "a sliding window": _field(config, "model_config.hf_text_config.sliding_window"),
        "chunked attention": _field(config, "model_config.hf_text_config.attention_chunk_size"),
        "an encoder-decoder model": _field(config, "model_config.is_encoder_decoder"),
        "a pooling model": _field(config, "model_config.runner_type") == "pooling",
        # The flag is one for the process, and the models that come later are not known yet.
        "several models (VLLM_HPU_MULTI_MODEL_CONFIG)": os.getenv("VLLM_HPU_MULTI_MODEL_CONFIG"),
    }
    features |= _spoilt_by_moves(config)
    return [name for name, asked in features.items() if asked]


def _spoilt_by_moves(config: Any) -> dict[str, Any]:
    return {
        # These address blocks by the scheduler's ids, also after the defragmenter has moved them.
        "a KV connector": _field(config, "kv_transfer_config.kv_connector"),
        "KV offloading": _field(config, "cache_config.kv_offloading_size"),
        "state-space layers": (
            _field(config, "model_config.is_hybrid")
            or _field(config, "model_config.is_attention_free")
        ),
        # The defragmenter moves K and V, and leaves their scales. Any value sets these variables.
        "dynamic KV scales (VLLM_DYNAMIC_KV_QUANT)": (
            {"QUANT_CONFIG", "VLLM_DYNAMIC_KV_QUANT"} <= os.environ.keys()
        ),
    }


def _field(config: Any, path: str) -> Any:
    """The hosts run on many releases of vLLM, and an older one lacks the newer fields."""
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), config)


def _defragments(host: str) -> bool:
    """On the contiguous path vllm-gaudi does so by default, and the extension if it is asked to."""
    if "VLLM_DEFRAG" not in os.environ:
        return host == "vllm_gaudi"
    return os.environ["VLLM_DEFRAG"].strip().lower() not in FALSE_WORDS


def _gathers_prefill_context(host: str) -> bool:
    """Whether the host's cache module has the switch for that, which came in vllm-gaudi 0.24."""
    try:
        source = inspect.getsource(import_module(f"{HOMES[host]}.utils"))
    except (ModuleNotFoundError, OSError):
        return False
    return "_fetch_by_id" in source
