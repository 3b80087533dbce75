"""A worker's KV caches: one per layer, and where vLLM's blocks lie in them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import FullAttentionSpec

from hpu_attn.cache.layout import CacheLayout
from hpu_attn.cache.moves import MOVE_SIZES, copy_blocks, in_fixed_sizes
from hpu_attn.cache.storage import KVCache
from hpu_attn.errors import InputError
from hpu_attn.graphs.graph_set import Graph, GraphSet
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.placement import BlockRemapping
from hpu_attn.vllm_plugin.backend import LayerAttention
from hpu_attn.vllm_plugin.options import Options


def attention_layers(config: VllmConfig) -> dict[str, LayerAttention]:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    for name, layer in layers.items():
        if type(layer) is not Attention or layer.head_size_v != layer.head_size:
            raise InputError(f"hpu_attn does not support the {type(layer).__name__} in {name}.")
    return {name: layer.impl for name, layer in layers.items()}


def cache_specs(config: VllmConfig, options: Options) -> dict[str, FullAttentionSpec]:
    """Windowed layers also keep whole sequences, so one table and one plan serve all layers."""
    return {
        name: FullAttentionSpec(
            block_size=config.cache_config.block_size,
            num_kv_heads=layer.num_kv_heads,
            head_size=layer.head_size,
            dtype=options.cache_dtype,
        )
        for name, layer in attention_layers(config).items()
    }


class Caches:
    def __init__(
        self, config: VllmConfig, options: Options, num_blocks: int, spans: Sequence[int] = ()
    ) -> None:
        """`spans` are the sizes of the contiguous buckets, in order."""
        self.by_layer: dict[str, KVCache] = {}
        windows = []
        for name, layer in attention_layers(config).items():
            sizes = num_blocks, config.cache_config.block_size, layer.num_kv_heads, layer.head_size
            layout = CacheLayout(*sizes, options.cache_dtype, options.device.torch_device)
            self.by_layer[name] = KVCache(layout)
            layer.attach(self.by_layer[name], options.kernel, options.arithmetic)
            windows.append(layer.kernel.scoring.window or math.inf)
        self.widest_window = None if max(windows) == math.inf else int(max(windows))
        keep_freed = config.cache_config.enable_prefix_caching
        self._placement = BlockRemapping(
            num_blocks, keep_freed, options.settings.defrag_threshold, spans
        )
        self._moving, self._scratch_block = options.placement, num_blocks

    @property
    def place(self) -> Ints:
        """The physical block of each of vLLM's block ids. It changes only in `arrange`."""
        return self._placement.physical

    def arrange(self, in_use: Ints, fresh: Ints, graphs: GraphSet | None) -> int:
        """Move blocks for the coming step, and return the number of copies."""
        moves = self._placement.arrange(in_use, fresh)
        for run in in_fixed_sizes(moves, self._scratch_block):
            if graphs:
                graphs.run(self._move_graph(len(run) // 2), run)
            else:
                self._copy(torch.from_numpy(run).to(next(iter(self.by_layer.values())).key.device))
        return len(moves.sources)

    def move_graphs(self) -> list[Graph]:
        return [self._move_graph(size) for size in reversed(MOVE_SIZES) if self._moving]

    def _move_graph(self, size: int) -> Graph:
        return Graph(
            f"move of {size} blocks", self._copy, lambda: np.full(2 * size, self._scratch_block)
        )

    def _copy(self, run: Tensor) -> None:
        for cache in self.by_layer.values():
            copy_blocks(cache, run)
