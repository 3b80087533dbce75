"""Graphs of attention alone, for programs that use the library without vLLM."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.shapes import Shape
from hpu_attn.warmup.graph_set import GraphSet, Job


class _Key(NamedTuple):
    shape: Shape
    cache: KVCache  # A graph holds its addresses.
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.shape}, in {self.dtype} on the cache at {id(self.cache):#x}"


class AttentionGraphs:
    """Runs padded parts on a static query and output, which all graphs share."""

    def __init__(
        self,
        graphs: GraphSet,
        kernel: Callable[[Tensor, KVCache, Shape, Tensor], Tensor],
        buffer_shape: tuple[int, int, int],
    ) -> None:
        self.graphs, self._kernel, self._buffer_shape = graphs, kernel, buffer_shape
        self._buffers: dict[torch.dtype, tuple[Tensor, Tensor]] = {}

    def jobs(self, shapes: Iterable[Shape], caches: list[KVCache], dtype: torch.dtype) -> list[Job]:
        return [self._job(shape, cache, dtype) for shape in shapes for cache in caches]

    def run(self, query: Tensor, cache: KVCache, shape: Shape, index: Ints) -> Tensor:
        job = self._job(shape, cache, query.dtype)
        static_query, output = self._buffers[query.dtype]
        static_query[: len(query)].copy_(query)
        self.graphs.run(job, index)
        return output[: len(query)].clone()

    def _job(self, shape: Shape, cache: KVCache, dtype: torch.dtype) -> Job:
        if dtype not in self._buffers:
            with torch.inference_mode(False):
                query = torch.zeros(self._buffer_shape, dtype=dtype, device=cache.layout.device)
                self._buffers[dtype] = query, torch.zeros_like(query)
        query, output = self._buffers[dtype]

        def program(index: Tensor) -> None:
            output[: shape.tokens].copy_(self._kernel(query[: shape.tokens], cache, shape, index))

        return Job(_Key(shape, cache, dtype), program, shape.idle_index)
