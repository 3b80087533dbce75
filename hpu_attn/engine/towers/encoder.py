"""Encodes images into the encoder cache, one piece at a time and each in a bucket."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.options import Options
from hpu_attn.engine.programs import Graphs, padded, padded_size
from hpu_attn.engine.towers.tower import ImageFields, Patches, Piece, Tower

# On several cards a lazy graph keeps the tensors of every layer's all-reduces. The products of a
# larger piece take long enough that a graph would gain little.
_MOST_CAPTURED_PATCHES = 4096


@dataclass(frozen=True)
class TowerShape:
    tokens: int

    def __str__(self) -> str:
        return f"vision tower for {self.tokens} tokens"


class TowerInputs(NamedTuple):
    patches: Patches
    is_padding: Tensor | None  # for each patch, and None without buckets
    cache_rows: Tensor  # for each token


class ImageEncoder:
    """Pieces never run together, so the largest bucket bounds the memory of any step's images.

    Args:
        cache: is [rows, tower.width]. Its last row takes the embeddings of padding.
    """

    def __init__(self, tower: Tower, cache: Tensor, options: Options, graphs: Graphs) -> None:
        self._tower = tower
        self.cache = cache
        self._options = options
        self._graphs = graphs
        self._sizes = tower.sizes if options.bucketing else []

    def encode(self, image: ImageFields, cache_rows: np.ndarray) -> None:
        """Write the image's embeddings to these rows of the cache, of which each token has one."""
        for piece in self._tower.pieces(image):
            size = padded_size(len(piece.tokens), self._sizes)
            inputs = self._inputs(piece, cache_rows[piece.tokens], size)
            self._graphs.run(self._graph(size), inputs)

    def graphs(self) -> list[Graph]:
        """Give the graphs of all buckets. The smallest come first, since they gain the most."""
        return [self._graph(size) for size in self._sizes]

    def largest_graph(self) -> Graph:
        """Give the run that takes the most memory, with buckets or without."""
        return self._graph(self._tower.sizes[-1])

    def _graph(self, size: int) -> Graph:
        return Graph(
            TowerShape(size),
            self._run,
            partial(self._idle_inputs, size),
            is_prompt=True,
            may_capture=self._may_capture(size),
        )

    def _may_capture(self, size: int) -> bool:
        if not self._options.device.graphs.keeps_activations:
            return True
        most_tokens = self._options.max_capture_size
        if most_tokens is not None and size > most_tokens:
            return False
        return self._tower.num_patches(size) <= _MOST_CAPTURED_PATCHES

    def _idle_inputs(self, size: int) -> TowerInputs:
        return self._inputs(self._tower.blank(), np.empty(0, np.int64), size)

    def _inputs(self, piece: Piece, cache_rows: np.ndarray, size: int) -> TowerInputs:
        num_patches = self._tower.num_patches(size)
        is_padding = None
        if self._options.bucketing:
            is_padding = torch.arange(num_patches) >= len(piece.patches.pixels)
        cache_rows = padded(cache_rows.astype(np.int64), size, len(self.cache) - 1)
        return TowerInputs(
            patches=tree_map_only(Tensor, partial(_with_zeros, rows=num_patches), piece.patches),
            is_padding=is_padding,
            cache_rows=torch.from_numpy(cache_rows),
        )

    def _run(self, inputs: TowerInputs) -> None:
        embeddings = self._tower.forward(inputs.patches, inputs.is_padding)
        self.cache.index_copy_(0, inputs.cache_rows, embeddings)


def _with_zeros(tensor: Tensor, rows: int) -> Tensor:
    if len(tensor) == rows:
        return tensor
    return torch.cat((tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])))
