"""Tells vLLM what each layer keeps, from which it makes the groups that have a block table each."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import replace as changed
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig

from hpu_attn.attention.cache.specs import CacheSpec, are_alike, can_share_caches
from hpu_attn.config.errors import InputError
from hpu_attn.engine.checkpoints import block_size_for
from hpu_attn.engine.drafting.models import PREFIX
from hpu_attn.engine.groups.base import LayerSpec
from hpu_attn.engine.groups.recurrent import StateSpec
from hpu_attn.vllm_plugin.translation.speculation import has_drafter, has_head
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.wrapping import replace

logger = logging.getLogger(__name__)
LAYOUT = "LBNHC"  # By layer, block, token and head. From 0.30 vLLM asks, and counts bytes by it.
NULL_BLOCK = 0  # It stands in a table for each block that has left the window.
_AND = " and "  # It joins the names of layers that vLLM takes for one.
_RESERVED_BLOCKS = int(since("0.30"))  # From then on, vLLM's check of the size counts that block.


def stage_specs(
    config: VllmConfig, specs: Mapping[str, LayerSpec], everywhere: Mapping[str, LayerSpec]
) -> dict[str, Any]:
    """Describe a stage's layers, given those of all stages. It may grow the config's block size."""
    attentions = _of_attention(everywhere)
    states = [spec for spec in everywhere.values() if isinstance(spec, StateSpec)]
    if not states:
        page = _largest(attentions) if frees_windows(config, attentions) else None
        return vllm_specs(_of_attention(specs), page)
    if not attentions:
        raise InputError("hpu_attn does not support a model that has only recurrent layers.")
    pages = next(iter(attentions.values()))
    if not config.cache_config.enable_prefix_caching:
        # Only checkpoints lie in blocks. But vLLM wants a layer of every stage, so one stands in.
        return vllm_specs(_of_attention(specs) or {next(iter(specs)): pages})

    if pages.kv_lora_rank or not are_alike(attentions.values()):
        raise InputError(
            "Prefix caching keeps recurrent states in the blocks of attention layers, which must "
            "be alike and not latent. Use --no-enable-prefix-caching."
        )
    pages = changed(pages, block_size=block_size_for(pages, states))
    _grow_blocks(config, pages.block_size)
    return {
        name: _checkpoints(pages) if isinstance(spec, StateSpec) else _translated(pages, None)
        for name, spec in specs.items()
    }


def frees_windows(config: VllmConfig, specs: Mapping[str, CacheSpec]) -> bool:
    """Whether these layers, which are those of all stages, get a block table for each window."""
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        return False
    if not can_share_caches(specs.values()):
        return False
    if has_drafter(config) and not _head_fits_in(config, specs):
        if any(spec.window for spec in specs.values()):
            logger.warning("Windowed layers keep whole sequences, since the drafter's layers do.")
        return False
    if not (given := config.cache_config.num_gpu_blocks_override):
        return True
    groups = _blocks_of_longest_sequence(config, vllm_specs(specs, _largest(specs)))
    if given < (needed := sum(groups) + _RESERVED_BLOCKS) and len(groups) > 1:
        logger.warning(
            "Windowed layers keep whole sequences, since --num-gpu-blocks-override %d is too few "
            "for a block table for each group of layers. That takes %d.",
            given,
            needed,
        )
        return False
    return True


def tables_of(config: KVCacheConfig) -> list[list[str]]:
    """This rank's layers in each block table."""
    return [
        [name for joined in group.layer_names for name in joined.split(_AND)]
        for group in config.kv_cache_groups
    ]


def narrowest_window(config: KVCacheConfig) -> int | None:
    """Among the block tables that lose the blocks which leave their window."""
    windows = []
    for group in config.kv_cache_groups:
        spec = group.manager_config.params if since("0.35") else group.kv_cache_spec
        if window := getattr(spec, "sliding_window", None):
            windows.append(window)
    return min(windows, default=None)


def vllm_specs(specs: Mapping[str, CacheSpec], page: CacheSpec | None = None) -> dict[str, Any]:
    """Without `page` all layers keep whole sequences, and so have one block table.

    With it windows are freed, for which vLLM needs layers of one size. So each is said to have that
    of `page`, and as many full layers as fill it count as one. A layer that reads another's cache
    goes with that one.
    """
    members: dict[str, list[str]] = {}  # by the first of the layers that count as one
    first_of: dict[str, str] = {}
    unfilled = ""  # the first of the full layers whose page has room left
    free_width = 0
    for name, spec in specs.items():
        if spec.source:
            first_of[name] = first_of[spec.source]
        elif page and spec.window is None:
            if free_width == 0:
                unfilled = name
                free_width = page.width
            first_of[name] = unfilled
            free_width -= spec.width
        else:
            first_of[name] = name
        members.setdefault(first_of[name], []).append(name)
    return {
        _AND.join(names): _translated(page or specs[first], specs[first].window if page else None)
        for first, names in members.items()
    }


def _head_fits_in(config: VllmConfig, specs: Mapping[str, CacheSpec]) -> bool:
    """Whether the drafter is one more layer like the model's full ones."""
    of_model = [spec for name, spec in specs.items() if not name.startswith(PREFIX)]
    has_full_layers = any(spec.window is None for spec in of_model)
    return has_head(config) and has_full_layers and are_alike(specs.values())


def _largest(specs: Mapping[str, CacheSpec]) -> CacheSpec:
    return max(specs.values(), key=lambda spec: spec.block_bytes)


def _of_attention(specs: Mapping[str, LayerSpec]) -> dict[str, CacheSpec]:
    return {name: spec for name, spec in specs.items() if isinstance(spec, CacheSpec)}


def _grow_blocks(config: VllmConfig, block_size: int) -> None:
    """vLLM's engine core takes the size from the specs, and so needs no word of this."""
    scheduling = config.scheduler_config
    limits = {
        "--max-num-batched-tokens": scheduling.max_num_batched_tokens,
        "--max-num-scheduled-tokens": scheduling.max_num_scheduled_tokens,
        "--long-prefill-token-threshold": scheduling.long_prefill_token_threshold,
    }
    for flag, tokens in limits.items():
        if tokens and tokens < block_size and not since("0.30"):
            raise InputError(
                f"{flag} {tokens} is below this model's block of {block_size} tokens, and vLLM "
                "before 0.30 computes its prompts in whole blocks. Raise it, or use "
                "--no-enable-prefix-caching."
            )
    if block_size != config.cache_config.block_size:
        logger.info("Blocks have %d tokens, so that one holds a recurrent state.", block_size)
    config.cache_config.block_size = block_size


def _checkpoints(pages: CacheSpec) -> Any:
    """To vLLM a recurrent layer's state is exactly as large as a block of attention."""
    sizes = {
        "block_size": pages.block_size,
        "shapes": ((pages.block_bytes,),),
        "dtypes": (torch.uint8,),
    }
    if since("0.35"):
        spec = interface.MambaSpec(**sizes)
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
    return interface.MambaSpec(**sizes, mamba_cache_mode="align")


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
