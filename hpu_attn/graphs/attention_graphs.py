"""Graphs of attention alone, for programs that use the library without vLLM."""

from collections.abc import Iterable
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.graphs.graph_set import Graph, GraphSet
from hpu_attn.kernels.kernel import Kernel, Part
from hpu_attn.planning.step_time import Shape


class _Key(NamedTuple):
    shape: Shape
    cache: KVCache  # A graph holds its addresses.
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.shape}, in {self.dtype} on the cache at {id(self.cache):#x}"


class AttentionGraphs:
    """Runs padded parts on a static query and output, which all graphs share."""

    def __init__(self, graphs: GraphSet, kernel: Kernel, most_tokens: int) -> None:
        self.graphs, self._kernel, self._most_tokens = graphs, kernel, most_tokens
        self._buffers: dict[torch.dtype, tuple[Tensor, Tensor]] = {}
        self._last_inputs: tuple[Part, torch.dtype, Part] | None = None
        self._buffers_in_use = Lock()

    def graphs_for(
        self, shapes: Iterable[Shape], caches: list[KVCache], dtype: torch.dtype
    ) -> list[Graph]:
        return [self._graph(shape, cache, dtype) for shape in shapes for cache in caches]

    def run(self, query: Tensor, cache: KVCache, part: Part) -> Tensor:
        """`query` may lack the padding at the part's end, and so does the result then."""
        with self._buffers_in_use:
            graph = self._graph(part.shape, cache, query.dtype)
            static_query, output = self._buffers[query.dtype]
            static_query[: len(query)].copy_(query)
            last = self._last_inputs
            if not (last and last[0] is part and last[1] == query.dtype):
                last = self._last_inputs = part, query.dtype, self._inputs(part, query.dtype)
            self.graphs.run(graph, last[2])
            return output[: len(query)].clone()

    def _inputs(self, part: Part, dtype: torch.dtype) -> Part:
        """The part with this layer's masks alone."""
        own = self._kernel.masks(part, dtype)
        return part._replace(masks={kind: x for kind, x in part.masks.items() if x is own})

    def _graph(self, shape: Shape, cache: KVCache, dtype: torch.dtype) -> Graph:
        kernel = self._kernel
        if dtype not in self._buffers:
            sizes = self._most_tokens, kernel.heads, kernel.layout.head_size
            with torch.inference_mode(False):
                query = torch.zeros(sizes, dtype=dtype, device=cache.key.device)
                self._buffers[dtype] = query, torch.zeros_like(query)
        query, output = self._buffers[dtype]

        def program(part: Part) -> None:
            output[: shape.tokens].copy_(kernel.run(query[: shape.tokens], cache, [part]))

        def idle_inputs() -> Part:
            return self._inputs(Part.on(query.device, shape, shape.idle_index()), dtype)

        return Graph(_Key(shape, cache, dtype), program, idle_inputs, inputs_key=(shape, dtype))
