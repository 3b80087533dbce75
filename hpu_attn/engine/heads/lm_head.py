"""The LM head and the sampler as programs over static buffers. The logits stay on the device."""

from collections.abc import Callable
from functools import partial
from typing import Generic

import numpy as np
import torch
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Array, Ints
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.device.base import Device
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.heads.row_sizes import row_sizes
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.model import Model
from hpu_attn.engine.programs import Graphs, padded, padded_size
from hpu_attn.engine.sampling import (
    GrammarRows,
    Logprobs,
    Sampler,
    SamplerConfig,
    SamplingInputs,
    Variant,
)
from hpu_attn.engine.sampling.config import MAX_LOGPROB_TOKEN_IDS
from hpu_attn.engine.sampling.inputs import without_lags
from hpu_attn.engine.token_table import TokenTable

PROMPT_ROWS = 128  # Prompts are scored so many positions at a time, to bound the logits.
_NO_ROWS = np.zeros(0, np.int64)


class Sampled(NamedTuple):
    tokens: np.ndarray  # padding included
    logprobs: Logprobs[np.ndarray] | None  # if any request asked for them


class SampleInputs(NamedTuple, Generic[Array]):
    step_indices: Array  # of the hidden states
    sampling: SamplingInputs[Array]


class _ScoreInputs(NamedTuple, Generic[Array]):
    step_indices: Array
    target_offsets: Array  # where the token table holds the token that follows each


class SamplingKey(NamedTuple):
    size: int
    variant: Variant

    def __str__(self) -> str:
        stages = ", ".join(name for name, is_on in self.variant._asdict().items() if is_on)
        return f"sampling of {self.size} tokens ({stages or 'greedy'})"


class LmHead:
    """With buckets, the rows are padded to a few sizes and each variant is rounded up."""

    def __init__(
        self,
        model: Model,
        hidden_states: Tensor,
        table: TokenTable,
        config: SamplerConfig,
        device: Device,
        graphs: Graphs,
        limits: Limits,
        buckets: Buckets | None,
        lags: Lags | None = None,
    ) -> None:
        self.sampler = Sampler(config, device.torch_device)
        self.table = table
        self.device = device
        self.prompt_rows = min(PROMPT_ROWS, limits.max_num_batched_tokens)
        self._model = model
        self._hidden_states = hidden_states
        self._graphs = graphs
        self._lags = lags
        self._most_rows = limits.decode_tokens
        self.sizes: list[int] = []
        self._scoring_sizes: list[int] = []
        if buckets:
            self.sizes = row_sizes(buckets, limits)
            smaller = [size for size in self.sizes if size < self.prompt_rows]
            self._scoring_sizes = [*smaller, self.prompt_rows]
        self._download = device.runtime.download
        self._write_rows = device.graphs.write_rows

        def buffer(*width: int, dtype: torch.dtype = torch.float32) -> Tensor:
            rows = max(self._most_rows, self.prompt_rows)
            return torch.zeros(rows, *width, dtype=dtype, device=device.torch_device)

        keeps_all = config.needs_all_logprobs(config.max_logprobs)
        self.tokens = buffer(dtype=torch.int32)
        self._logprobs = Logprobs(
            token_ids=buffer(1 + config.top_logprobs, dtype=torch.int32),
            values=buffer(1 + config.top_logprobs),
            ranks=buffer(dtype=torch.int32),
            chosen_values=buffer(MAX_LOGPROB_TOKEN_IDS),
            all_values=buffer(config.vocab_size) if keeps_all else None,
        )

    def sample(
        self, step_indices: Ints, rows: Ints, lengths: Ints, grammar: GrammarRows | None
    ) -> Callable[[], Sampled]:
        """Sample the token after the first `lengths` of each of `rows`, and add it to the table.

        `step_indices` pick the hidden states. The result waits for the device.
        """
        size = padded_size(len(rows), self.sizes)
        inputs, needed = self.sampler.prepare(rows, lengths, size, grammar)
        if self.sizes:
            variant = self.sampler.graph_variant(needed)
            width = self.table.width
            stored = self._most_rows  # So little is written that one graph serves every size.
        else:
            variant = needed
            width = int(lengths.max())
            stored = size
        graph = self._sampling_graph(size, variant, width)
        self._graphs.run(graph, sample_inputs(step_indices, inputs, variant))
        offsets = padded(self.table.offsets(rows, lengths), stored, self.table.padding_offset)
        self._graphs.run(self._storing_graph(stored), offsets)

        results = [self.tokens[:size]]
        if needed.logprobs:
            results += self._logprob_rows(size, needed.all_logprobs)
        download = self._download(results)

        def wait() -> Sampled:
            tokens, *logprobs = download()
            return Sampled(tokens, Logprobs(*logprobs) if logprobs else None)

        return wait

    def score(
        self, step_indices: Ints, target_offsets: Ints, count: int
    ) -> Callable[[], Logprobs[np.ndarray]]:
        """Find the logprobs of up to `prompt_rows` prompt tokens, and of the `count` likeliest."""
        size = padded_size(len(step_indices), self._scoring_sizes)
        inputs = _ScoreInputs(padded(step_indices, size, 0), padded(target_offsets, size, 0))
        self._graphs.run(self._scoring_graph(size), inputs)
        with_all = self.sampler.config.needs_all_logprobs(count)
        download = self._download(self._logprob_rows(size, with_all))
        return lambda: Logprobs(*download())

    def graphs(self) -> list[Graph]:
        graphs = []
        for size in reversed(self.sizes):
            for variant in reversed(self.sampler.graph_variants):
                graphs.append(self._sampling_graph(size, variant, self.table.width))
        graphs.append(self._storing_graph(self._most_rows))
        graphs += [self._scoring_graph(size) for size in reversed(self._scoring_sizes)]
        return graphs

    def largest_graphs(self) -> list[Graph]:
        every_stage = self.sampler.graph_variants[-1]
        return [
            self._sampling_graph(self._most_rows, every_stage, self.table.width),
            self._scoring_graph(self.prompt_rows),
        ]

    def warm_up_downloads(self) -> None:
        """A card compiles a copy for each shape, and in lazy mode for each list of shapes."""
        for size in self.sizes:
            tokens = self.tokens[:size]
            self._download([tokens])()
            for with_all in (False, True):
                self._download([tokens, *self._logprob_rows(size, with_all)])()
        for size in self._scoring_sizes:
            for with_all in (False, True):
                self._download(self._logprob_rows(size, with_all))()

    def _sampling_graph(self, size: int, variant: Variant, width: int) -> Graph:
        def program(inputs: SampleInputs[Tensor]) -> None:
            logits = self._logits(inputs.step_indices)
            history = self.table.by_row[:, :width]
            sampling = inputs.sampling
            if self._lags:
                sampling = without_lags(sampling, self._lags.by_row)
            output = self.sampler.sample(logits, sampling, history, variant)
            self._write_rows(self.tokens, output.tokens)
            if output.logprobs is not None:
                self._keep(output.logprobs)

        idle_inputs = partial(idle_sample_inputs, self.sampler, size, variant)
        return Graph(SamplingKey(size, variant), program, idle_inputs)

    def _scoring_graph(self, size: int) -> Graph:
        def program(inputs: _ScoreInputs[Tensor]) -> None:
            logits = self._logits(inputs.step_indices)
            targets = self.table.flat.index_select(0, inputs.target_offsets)
            self._keep(self.sampler.score(logits, targets))

        def idle_inputs() -> _ScoreInputs[np.ndarray]:
            return _ScoreInputs(np.zeros(size, np.int64), np.zeros(size, np.int64))

        return Graph(f"logprobs of {size} prompt tokens", program, idle_inputs)

    def _storing_graph(self, size: int) -> Graph:
        """It is a graph apart, since hpu_backend would copy a table that a graph also reads."""

        def program(offsets: Tensor) -> None:
            if self._lags:
                offsets = offsets - self._lags.of_tokens(offsets)
            self.table.flat.index_copy_(0, offsets, self.tokens[:size].clamp(min=0))

        def idle_inputs() -> Ints:
            return np.full(size, self.table.padding_offset)

        return Graph(f"storing of {size} sampled tokens", program, idle_inputs)

    def _logits(self, step_indices: Tensor) -> Tensor:
        return self._model.logits(self._hidden_states.index_select(0, step_indices))

    def _keep(self, logprobs: Logprobs[Tensor]) -> None:
        for buffer, result in zip(self._logprobs, logprobs, strict=True):
            if buffer is not None and result is not None:
                self._write_rows(buffer, result)

    def _logprob_rows(self, size: int, with_all: bool) -> list[Tensor]:
        """The first rows of the buffers, in the order of the fields of `Logprobs`."""
        buffers = self._logprobs if with_all else self._logprobs._replace(all_values=None)
        return [buffer[:size] for buffer in buffers if buffer is not None]


def idle_sample_inputs(sampler: Sampler, size: int, variant: Variant) -> SampleInputs[np.ndarray]:
    """Give those of a graph in which every row is padding."""
    inputs, _ = sampler.prepare(_NO_ROWS, _NO_ROWS, size)
    return sample_inputs(_NO_ROWS, inputs, variant)


def sample_inputs(
    step_indices: Ints, inputs: SamplingInputs[np.ndarray], variant: Variant
) -> SampleInputs[np.ndarray]:
    if not variant.grammar:
        inputs = inputs._replace(grammar_bitmask=None)
    return SampleInputs(padded(step_indices, len(inputs.lengths), 0), inputs)
