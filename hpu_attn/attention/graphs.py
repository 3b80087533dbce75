"""Graphs of attention alone, for programs that use the library without vLLM."""

from collections.abc import Hashable, Iterable
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.kernel import Kernel, Part
from hpu_attn.attention.kernels.softmax import Attended
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import Shape
from hpu_attn.device.graphs.graph_set import Graph, GraphSet
from hpu_attn.device.registry import device_for


class _Key(NamedTuple):
    shape: Shape
    cache: KVCache  # A graph holds its addresses.
    dtype: torch.dtype
    with_lse: bool

    def __str__(self) -> str:
        results = " with its log-sum-exp" * self.with_lse
        return f"{self.shape}{results}, in {self.dtype} on the cache at {id(self.cache):#x}"


class _Buffers(NamedTuple):
    query: Tensor
    output: Tensor
    lse: Tensor


class AttentionGraphs:
    """Runs padded parts on a static query and output, which all graphs share.

    A graph gives the log-sum-exp too wherever that costs next to nothing, or `always_lse`.
    """

    def __init__(
        self, graphs: GraphSet, kernel: Kernel, most_tokens: int, always_lse: bool
    ) -> None:
        self.graphs, self._kernel, self._most_tokens = graphs, kernel, most_tokens
        self._always_lse = always_lse
        self._write_rows = device_for(kernel.layout.device).graphs.write_rows
        self._buffers: dict[torch.dtype, _Buffers] = {}
        self._last_inputs: tuple[Part, Hashable, Part] | None = None
        self._buffers_in_use = Lock()

    def graphs_for(
        self, shapes: Iterable[Shape], caches: list[KVCache], dtype: torch.dtype
    ) -> list[Graph]:
        return [self._graph(self._key(x, cache, dtype, False)) for x in shapes for cache in caches]

    def run(
        self, query: Tensor, cache: KVCache, part: Part, with_lse: bool, out: Tensor | None
    ) -> Attended:
        """`query` may lack the padding at the part's end, and so does the result then."""
        with self._buffers_in_use:
            key = self._key(part.shape, cache, query.dtype, with_lse)
            graph, buffers, tokens = self._graph(key), self._buffers[query.dtype], len(query)
            self._write_rows(buffers.query, query)
            last = self._last_inputs
            if not (last and last[0] is part and last[1] == graph.inputs_key):
                last = self._last_inputs = part, graph.inputs_key, self._inputs(part, key)
            self.graphs.run(graph, last[2])
            output = buffers.output[:tokens]
            lse = buffers.lse[:tokens].clone() if with_lse else None
            return Attended(output.clone() if out is None else out.copy_(output), lse)

    def _key(self, shape: Shape, cache: KVCache, dtype: torch.dtype, with_lse: bool) -> _Key:
        with_lse = with_lse or self._always_lse or self._kernel.has_cheap_lse(shape)
        return _Key(shape, cache, dtype, with_lse)

    def _inputs(self, part: Part, key: _Key) -> Part:
        """The part with this layer's masks alone."""
        own = self._kernel.masks(part, key.dtype, key.with_lse)
        # A copy, since another thread's layer may be adding its own.
        return part._replace(masks={kind: x for kind, x in part.masks.copy().items() if x is own})

    def _graph(self, key: _Key) -> Graph:
        (shape, cache, dtype, with_lse), kernel = key, self._kernel
        if dtype not in self._buffers:
            sizes = self._most_tokens, kernel.heads, kernel.layout.head_size
            with torch.inference_mode(False):
                query = torch.zeros(sizes, dtype=dtype, device=cache.key.device)
                lse = query.new_zeros(sizes[:2], dtype=torch.float32)
                output = query.new_zeros(*sizes[:2], kernel.layout.value_size)
                self._buffers[dtype] = _Buffers(query, output, lse)
        query, output, lse = self._buffers[dtype]

        def program(part: Part) -> None:
            attended = kernel.attend(query[: shape.tokens], cache, part, with_lse)
            self._write_rows(output, attended.output)
            if attended.lse is not None:
                self._write_rows(lse, attended.lse)

        def idle_inputs() -> Part:
            return self._inputs(Part.on(query.device, shape, shape.idle_index()), key)

        is_prompt = isinstance(shape, PrefillShape)
        return Graph(key, program, idle_inputs, (shape, dtype, with_lse), is_prompt)
