"""A rank's KV caches, and where the scheduler's blocks lie in them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.groups import CacheSpec, allocate_caches, groups_of
from hpu_attn.attention.cache.moves import MOVE_SIZES, in_fixed_sizes
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.placement import BlockRemapping, Moves
from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import Graph, GraphSet
from hpu_attn.engine.model import AttentionLayer, GroupInputs
from hpu_attn.engine.options import Options


def specs_of(
    layers: Mapping[str, AttentionLayer], options: Options, limits: Limits
) -> dict[str, CacheSpec]:
    size, dtype, longest = limits.block_size, options.cache_dtype, limits.max_model_len
    return {name: layer.spec(size, dtype, longest) for name, layer in layers.items()}


class Caches:
    """Only the first group's blocks are kept compact, since only it reads a slice."""

    def __init__(
        self,
        layers: Mapping[str, AttentionLayer],
        options: Options,
        limits: Limits,
        tables: Sequence[Sequence[str]],
        spans: Sequence[int] = (),
    ) -> None:
        """`tables` lists the layers of each block table.

        `spans` are the sizes of the contiguous buckets, in order.
        """
        self.tables, blocks = tables, limits.num_blocks
        specs = specs_of(layers, options, limits)
        where = options.device.torch_device
        self.by_layer = allocate_caches(specs, self.tables, blocks, where, options.profile)
        self._distinct = [*dict.fromkeys(self.by_layer.values())]
        self.saturated = self._distinct[0].saturated  # All count in one tensor, so one copy serves.
        for cache in self._distinct:
            cache.saturated = self.saturated
        # Beside the model, these two decide what the caches hold.
        self.precision = options.arithmetic.precision(torch.bfloat16)
        self.calibrated_scales = {
            name: (scales.key, scales.value)
            for name, layer in layers.items()
            if (scales := layer.calibrated_scales)
        }
        self.groups = groups_of(specs, self.tables)
        for group in self.groups:
            inputs = GroupInputs()
            for name in group.layers:
                layers[name].attach(self.by_layer[name], inputs, options)
        keep_freed = options.prefix_caching or len(self.tables) > 1
        self._remapping = BlockRemapping(
            blocks, keep_freed, options.settings.defrag_threshold, spans
        )
        self._moves, self._scratch_block = options.remaps_blocks, blocks

    @property
    def physical(self) -> Ints:
        """The physical block of each of the scheduler's ids. It changes only before a step."""
        return self._remapping.physical

    def arrange(self, in_use: Ints, fresh: Ints, graphs: GraphSet | Eager) -> int:
        """Move blocks for the coming step, and return the number of copies.

        `in_use` are the first group's. `fresh` has a row for each table, with -1 for no block.
        """
        own = fresh[self.groups[0].table]
        if len(self.tables) > 1:
            self._remapping.keep(fresh[fresh >= 0])
        return self._move(self._remapping.arrange(in_use, own[own >= 0]), graphs)

    def extend(self, fresh: Ints, graphs: GraphSet | Eager) -> int | None:
        """The same for one table that frees nothing. None, and no change, if it should compact."""
        moves = self._remapping.extend(fresh[0])
        return None if moves is None else self._move(moves, graphs)

    def _move(self, moves: Moves, graphs: GraphSet | Eager) -> int:
        if len(moves.sources):
            for run in in_fixed_sizes(moves, self._scratch_block):
                graphs.run(self._graph(len(run) // 2), run)
        return len(moves.sources)

    def graphs(self) -> list[Graph]:
        return [self._graph(size) for size in reversed(MOVE_SIZES) if self._moves]

    def _graph(self, size: int) -> Graph:
        return Graph(
            f"move of {size} blocks", self._copy, lambda: np.full(2 * size, self._scratch_block)
        )

    def _copy(self, run: Tensor) -> None:
        for cache in self._distinct:
            cache.move(run)
