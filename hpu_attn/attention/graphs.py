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
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.device.graphs.graph_set import Graph, GraphSet
from hpu_attn.device.registry import device_for


class _Key(NamedTuple):
    """All that tells one graph from another."""

    shape: Shape
    cache: KVCache  # A graph holds its addresses.
    dtype: torch.dtype  # of the queries
    with_lse: bool

    def __str__(self) -> str:
        results = " with its log-sum-exp" if self.with_lse else ""
        return f"{self.shape}{results}, in {self.dtype} on the cache at {id(self.cache):#x}"


class _Buffers(NamedTuple):
    query: Tensor
    output: Tensor
    lse: Tensor


class _LastRun(NamedTuple):
    part: Part
    inputs_key: Hashable
    inputs: Part


class AttentionGraphs:
    """Runs padded parts on a static query and output, which all graphs share.

    A graph gives the log-sum-exp too if that costs next to nothing, or if `always_lse` is true.
    """

    def __init__(self, graphs: GraphSet, kernel: Kernel, max_tokens: int, always_lse: bool) -> None:
        self.graphs = graphs
        self._kernel = kernel
        self._max_tokens = max_tokens
        self._always_lse = always_lse
        self._write_rows = device_for(kernel.layout.device).graphs.write_rows
        self._buffers: dict[torch.dtype, _Buffers] = {}
        self._buffers_in_use = Lock()
        self._last_run: _LastRun | None = None

    def graphs_for(
        self, shapes: Iterable[Shape], caches: list[KVCache], dtype: torch.dtype
    ) -> list[Graph]:
        """Return the graphs to warm up: one for each shape and cache."""
        graphs = []
        for shape in shapes:
            for cache in caches:
                graphs.append(self._graph(self._key(shape, cache, dtype, with_lse=False)))
        return graphs

    def run(
        self, query: Tensor, cache: KVCache, part: Part, with_lse: bool, out: Tensor | None
    ) -> Attended:
        """`query` may lack the padding at the part's end, and so does the result then."""
        with self._buffers_in_use:
            key = self._key(part.shape, cache, query.dtype, with_lse)
            graph = self._graph(key)
            buffers = self._buffers[query.dtype]
            self._write_rows(buffers.query, query)

            # The layers of a step give the very same inputs, which are then loaded only once.
            last = self._last_run
            if last is None or last.part is not part or last.inputs_key != graph.inputs_key:
                last = _LastRun(part, graph.inputs_key, self._inputs(part, key))
                self._last_run = last
            self.graphs.run(graph, last.inputs)

            num_tokens = len(query)
            lse = buffers.lse[:num_tokens].clone() if with_lse else None
            if out is None:
                return Attended(buffers.output[:num_tokens].clone(), lse)
            return Attended(out.copy_(buffers.output[:num_tokens]), lse)

    def _key(self, shape: Shape, cache: KVCache, dtype: torch.dtype, with_lse: bool) -> _Key:
        with_lse = with_lse or self._always_lse or self._kernel.has_cheap_lse(shape)
        return _Key(shape, cache, dtype, with_lse)

    def _inputs(self, part: Part, key: _Key) -> Part:
        """Return the part without the masks of other kinds of layer."""
        needed = self._kernel.masks(part, key.dtype, key.with_lse)
        all_masks = part.masks.copy()  # Another thread's layer may be adding to them.
        kept = {kind: masks for kind, masks in all_masks.items() if masks is needed}
        return part._replace(masks=kept)

    def _graph(self, key: _Key) -> Graph:
        shape = key.shape
        if key.dtype not in self._buffers:
            self._buffers[key.dtype] = self._new_buffers(key.dtype, key.cache.key.device)
        buffers = self._buffers[key.dtype]

        def program(part: Part) -> None:
            query = buffers.query[: shape.tokens]
            attended = self._kernel.attend(query, key.cache, part, key.with_lse)
            self._write_rows(buffers.output, attended.output)
            if attended.lse is not None:
                self._write_rows(buffers.lse, attended.lse)

        def idle_inputs() -> Part:
            return self._inputs(Part.on(buffers.query.device, shape, shape.idle_index()), key)

        return Graph(
            key,
            program,
            idle_inputs,
            inputs_key=(shape, key.dtype, key.with_lse),
            is_prompt=isinstance(shape, PrefillShape),
        )

    def _new_buffers(self, dtype: torch.dtype, device: torch.device) -> _Buffers:
        layout = self._kernel.layout
        by_head = (self._max_tokens, self._kernel.heads)
        with torch.inference_mode(False):  # Or they could not be written outside that mode.
            query = torch.zeros((*by_head, layout.head_size), dtype=dtype, device=device)
            lse = query.new_zeros(by_head, dtype=torch.float32)
            output = query.new_zeros((*by_head, layout.value_size))
        return _Buffers(query, output, lse)
