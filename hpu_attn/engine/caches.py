"""A rank's cache groups, and where the scheduler's blocks lie in their caches."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from hpu_attn.attention.cache.moves import MOVE_SIZES, in_fixed_sizes
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.placement import BlockRemapping, Moves
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.checkpoints import Checkpoints
from hpu_attn.engine.counters import Counters
from hpu_attn.engine.groups.base import CacheGroup, CacheSetup, GroupLayout
from hpu_attn.engine.groups.lookahead import LookaheadGroup
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import Requests, ScheduledStep


class Caches:
    """Only the widest group's blocks are kept compact, since only it may read a slice."""

    def __init__(
        self,
        layouts: Sequence[GroupLayout],
        setup: CacheSetup,
        buckets: Buckets | None,
        graphs: Graphs,
        counters: Counters,
    ) -> None:
        self.tables = setup.tables
        self.widest = setup.widest
        drafter_layouts = setup.drafter.layouts if setup.drafter else ()
        groups = _create_groups([*layouts, *drafter_layouts], setup)
        self.groups = groups[: len(layouts)]
        self.drafter_groups = groups[len(layouts) :]
        self.groups += LookaheadGroup.create(layouts, setup)  # Their parts must run last.
        self._readers = [group.layout for group in groups if group.reads_blocks]
        caches = {name: cache for group in groups for name, cache in group.caches.items()}
        self.checkpoints = Checkpoints(setup, list(caches.values()), graphs, self.to_physical)
        caches.update(self.checkpoints.caches)
        # A layer that reads another's cache is not among these. Nor is a recurrent layer without
        # prefix caching, which has no blocks.
        self.by_layer = {name: caches[name] for name in setup.layers if name in caches}
        storages = [storage for cache in self.by_layer.values() for storage in cache.storages]
        self.storages = list(dict.fromkeys(storages))  # Layers may share them.
        self._graphs = graphs
        self._counters = counters
        self._remaps = setup.options.remaps_blocks
        self._scratch_block = setup.limits.num_blocks
        self._remapping = BlockRemapping(
            setup.limits.num_blocks,
            keep_freed=setup.options.prefix_caching or len(self.tables) > 1,
            threshold=setup.options.settings.defrag_threshold,
            spans=sliced_spans(buckets),
        )

    @property
    def physical(self) -> Ints:
        """The physical block of each of the scheduler's ids. It changes only before a step."""
        return self._remapping.physical

    def to_physical(self, block_ids: Ints) -> Ints:
        return self.physical[block_ids] if self._remaps else block_ids

    def arrange(self, requests: Requests, fresh_blocks: Ints) -> None:
        """Place the fresh blocks for the coming step, and close holes where that pays.

        `fresh_blocks` has a row for each block table, with -1 for no block.
        """
        if not self._remaps:
            return
        if len(self.tables) > 1:
            self._remapping.keep(fresh_blocks[fresh_blocks >= 0])
        in_use = requests.blocks_in_use(self.widest.table, self.widest.window)
        fresh = fresh_blocks[self.widest.table]
        self._move(self._remapping.arrange(in_use, fresh[fresh >= 0]))

    def extend(self, fresh_blocks: Ints) -> bool:
        """Place the fresh blocks of a steady decode, and leave all in use where they are.

        If that cannot be done, or holes should be closed, it changes nothing and returns False.
        """
        if not self._remaps:
            return True
        if any(layout.window or layout.table != self.widest.table for layout in self._readers):
            return False  # A window frees blocks, and another table's could be in the way.
        if len(self.tables) > 1:
            self._remapping.keep(fresh_blocks.ravel())
        moves = self._remapping.extend(fresh_blocks[self.widest.table])
        if moves is None:
            return False
        self._move(moves)
        return True

    def settle(self, scheduled: ScheduledStep) -> None:
        """Call it once a step's drafts are judged. The caches then hold the step's outcome."""
        for group in self.groups:
            group.settle(self._graphs)
        self.checkpoints.save(scheduled)

    def graphs(self) -> list[Graph]:
        graphs = [graph for group in self.groups for graph in group.graphs()]
        graphs += self.checkpoints.graphs()
        if self._remaps and self.storages:
            graphs += [self._graph(size) for size in reversed(MOVE_SIZES)]
        return graphs

    def _move(self, moves: Moves) -> None:
        if len(moves.sources) == 0 or not self.storages:
            return
        for run in in_fixed_sizes(moves, self._scratch_block):
            self._graphs.run(self._graph(len(run) // 2), run)
        self._counters.add("block_copies", len(moves.sources))

    def _graph(self, size: int) -> Graph:
        def program(run: Tensor) -> None:
            for cache in self.storages:
                cache.move(run)

        def idle_inputs() -> Ints:
            return np.full(2 * size, self._scratch_block)

        return Graph(f"move of {size} blocks", program, idle_inputs)


def _create_groups(layouts: Sequence[GroupLayout], setup: CacheSetup) -> list[CacheGroup]:
    """Gives one group for each layout, in their order."""
    by_layout = {}
    for kind in dict.fromkeys(layout.kind for layout in layouts):
        of_kind = [layout for layout in layouts if layout.kind is kind]
        for group in kind.create(of_kind, setup):
            by_layout[group.layout] = group
    return [by_layout[layout] for layout in layouts]


def sliced_spans(buckets: Buckets | None) -> list[int]:
    """The numbers of blocks that the buckets of the contiguous path read, in order."""
    if buckets is None:
        return []
    in_mixed = [shape.decode for shape in buckets.mixed if shape.decode]
    decodes = [*buckets.decode, *buckets.decode_parts, *in_mixed]
    return sorted({shape.sliced for shape in decodes if not shape.gathered})
