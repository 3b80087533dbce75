"""The head that gives one vector for each input: an embedding, or a score for each label."""

from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.kernels.softmax import one_or_nan
from hpu_attn.attention.planning.batch import Array, Ints, starts_of
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.heads.base import Head
from hpu_attn.engine.options import Options
from hpu_attn.engine.pooler import Pooler, PoolingParams
from hpu_attn.engine.programs import Graphs, geometric_sizes, padded, padded_size
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.step import Grammar, StepOutput, WaitForOutput

_SIZE_RATIO = 8  # Pooling is a small part of a step, so a few sizes are enough.
_MOST_SIZES = 3
_NO_INPUTS = np.zeros(0, np.int64)


class _Spans(NamedTuple, Generic[Array]):
    """The step's tokens that each input is pooled from. Padding takes the step's first token."""

    starts: Array
    lengths: Array


class _PoolingShape(NamedTuple):
    inputs: int
    tokens: int  # how many of the step's hidden states a mean reads; 0 for any other method

    def __str__(self) -> str:
        source = f" from {self.tokens} tokens" if self.tokens else ""
        return f"pooling of {self.inputs} inputs{source}"


class PoolingHead(Head):
    """The device pools and projects. What requests may choose is done on the host afterwards.

    Only the last token can be pooled from an input that comes in chunks, or after a prefix hit.
    """

    graphs_name = "pooling shapes"

    def __init__(
        self,
        pooler: Pooler,
        hidden_states: Tensor,
        options: Options,
        graphs: Graphs,
        limits: Limits,
    ) -> None:
        self._pooler = pooler
        self._hidden_states = hidden_states
        self._device = options.device
        self._graphs = graphs
        most_tokens = limits.max_num_batched_tokens
        most_inputs = min(limits.max_num_seqs, most_tokens)
        self._largest = self._shape(most_inputs, most_tokens)
        self._input_sizes: list[int] = []
        self._token_sizes: list[int] = []
        if options.bucketing:
            self._input_sizes = geometric_sizes(most_inputs, _SIZE_RATIO)[-_MOST_SIZES:]
            self._token_sizes = geometric_sizes(most_tokens, _SIZE_RATIO)[-_MOST_SIZES:]
        self._results = torch.zeros(
            most_inputs, pooler.width, dtype=torch.float32, device=self._device.torch_device
        )

    def start(self, scheduled: ScheduledStep, grammar: Grammar | None) -> WaitForOutput:
        step = scheduled.step
        output = StepOutput(step.request_ids, [[] for _ in step.request_ids])
        finished = scheduled.num_samples.nonzero()[0]
        if len(finished) == 0:
            return lambda: output

        starts, lengths = self._spans(step.num_scheduled_tokens)
        shape = self._shape(
            padded_size(len(finished), self._input_sizes),
            padded_size(int(step.num_scheduled_tokens.sum()), self._token_sizes),
        )
        self._graphs.run(self._graph(shape), _padded(starts[finished], lengths[finished], shape))
        download = self._device.runtime.download([self._results[: shape.inputs]])
        requests = [scheduled.requests[i] for i in finished]

        def wait() -> StepOutput:
            [results] = download()
            for request, result in zip(requests, results, strict=False):
                output.pooled[request.id] = self._as_asked(result, request.pooling)
            return output

        return wait

    def graphs(self) -> list[Graph]:
        shapes = [
            self._shape(inputs, tokens)
            for inputs in reversed(self._input_sizes)
            for tokens in reversed(self._token_sizes)
        ]
        return [self._graph(shape) for shape in dict.fromkeys(shapes)]

    def largest_graphs(self) -> list[Graph]:
        return [self._graph(self._largest)]

    def warm_up_downloads(self) -> None:
        for size in self._input_sizes:
            self._device.runtime.download([self._results[:size]])()

    def _shape(self, inputs: int, tokens: int) -> _PoolingShape:
        return _PoolingShape(inputs, tokens if self._pooler.method == "MEAN" else 0)

    def _spans(self, num_tokens: Ints) -> _Spans[Ints]:
        """Give a span for each of the step's requests, which has so many tokens in it."""
        starts = starts_of(num_tokens)
        if self._pooler.method == "MEAN":
            return _Spans(starts, num_tokens)
        if self._pooler.method == "LAST":
            starts += num_tokens - 1
        return _Spans(starts, np.ones_like(starts))

    def _graph(self, shape: _PoolingShape) -> Graph:
        project = self._pooler.project  # Torch 2.11 cannot trace a call of a frozen class's field.

        def program(spans: _Spans[Tensor]) -> None:
            if self._pooler.method == "MEAN":
                pooled = _means(self._hidden_states[: shape.tokens], spans)
            else:
                pooled = self._hidden_states.index_select(0, spans.starts)
            self._device.graphs.write_rows(self._results, project(pooled))

        return Graph(shape, program, lambda: _padded(_NO_INPUTS, _NO_INPUTS, shape))

    def _as_asked(self, result: np.ndarray, params: PoolingParams) -> Tensor:
        # A copy, since a caller who keeps a view would keep the whole step's results.
        vector = torch.tensor(result[: params.dimensions])
        return self._pooler.activation(vector) if params.use_activation else vector


def _padded(starts: Ints, lengths: Ints, shape: _PoolingShape) -> _Spans[np.ndarray]:
    return _Spans(padded(starts, shape.inputs, 0), padded(lengths, shape.inputs, 1))


def _means(hidden_states: Tensor, spans: _Spans[Tensor]) -> Tensor:
    """Average each span by one product, which runs on a card's matrix engine."""
    tokens = torch.arange(len(hidden_states), device=hidden_states.device)
    offsets = tokens - spans.starts[:, None]
    lengths = spans.lengths[:, None]
    in_span = ((offsets >= 0) & (offsets < lengths)).float()
    # 0 * NaN is NaN. So a state that is not finite is zeroed, and its own span is made NaN.
    states = hidden_states.float()
    is_bad = (states * 0).sum(1, keepdim=True) != 0
    sums = in_span @ states.masked_fill(is_bad, 0)
    is_sound = in_span @ is_bad.float() == 0
    return sums / lengths.float() * one_or_nan(is_sound, sums.dtype)
