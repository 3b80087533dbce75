"""A rank's KV caches, and where the scheduler's blocks lie in them."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from hpu_attn.cache.groups import allocate_groups
from hpu_attn.cache.moves import MOVE_SIZES, copy_blocks, in_fixed_sizes
from hpu_attn.engine.model import AttentionLayer
from hpu_attn.engine.options import Options
from hpu_attn.graphs.eager import Eager
from hpu_attn.graphs.graph_set import Graph, GraphSet
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.placement import BlockRemapping, Moves


class Caches:
    """All groups keep whole sequences, so one block table and one plan serve them all."""

    def __init__(
        self,
        layers: Mapping[str, AttentionLayer],
        options: Options,
        num_blocks: int,
        block_size: int,
        spans: Sequence[int] = (),
    ) -> None:
        """`spans` are the sizes of the contiguous buckets, in order."""
        specs = {name: x.spec(block_size, options.cache_dtype) for name, x in layers.items()}
        where = options.device.torch_device
        self.groups = allocate_groups(specs, num_blocks, where, options.profile)
        for group in self.groups:
            for name, cache in group.caches.items():
                layers[name].attach(cache, options)
        self.by_layer = {name: layer.cache for name, layer in layers.items()}
        windows = [group.spec.window for group in self.groups]
        self.widest_window = max(filter(None, windows)) if all(windows) else None
        threshold = options.settings.defrag_threshold
        self._remapping = BlockRemapping(num_blocks, options.prefix_caching, threshold, spans)
        self._moves, self._scratch_block = options.remaps_blocks, num_blocks

    @property
    def physical(self) -> Ints:
        """The physical block of each of the scheduler's ids. It changes only before a step."""
        return self._remapping.physical

    def arrange(self, in_use: Ints, fresh: Ints, graphs: GraphSet | Eager) -> int:
        """Move blocks for the coming step, and return the number of copies."""
        return self._move(self._remapping.arrange(in_use, fresh), graphs)

    def extend(self, fresh: Ints, graphs: GraphSet | Eager) -> int | None:
        """The same for a step that frees nothing. None, and no change, if it is time to compact."""
        moves = self._remapping.extend(fresh)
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
        for cache in self.by_layer.values():
            copy_blocks(cache, run)
