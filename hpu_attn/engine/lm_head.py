"""The LM head and the sampler as programs over static buffers. The logits stay on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.device.base import Device
from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import Graph, GraphSet
from hpu_attn.engine.model import Model
from hpu_attn.engine.sampling import Logprobs, Sampler, SamplingInputs, Variant
from hpu_attn.engine.sampling.config import MAX_LOGPROB_TOKEN_IDS
from hpu_attn.engine.token_table import TokenTable

PROMPT_ROWS = 128  # Prompts are scored so many positions at a time, to bound the logits.
_NONE = np.zeros(0, np.int64)


class _Sample(NamedTuple):
    token_indices: Any  # in the step, of the hidden states
    sampling: SamplingInputs


class _Score(NamedTuple):
    token_indices: Any
    target_cells: Any


class LmHead:
    """With `sizes`, the rows are padded to one of them and each variant is rounded up."""

    def __init__(
        self,
        model: Model,
        hidden_states: Tensor,
        table: TokenTable,
        sampler: Sampler,
        device: Device,
        graphs: GraphSet | Eager,
        most_rows: int,
        sizes: Sequence[int],
    ) -> None:
        self._model, self._hidden, self._table, self._sampler = model, hidden_states, table, sampler
        self._download, self._graphs, self._sizes = device.runtime.download, graphs, sizes
        self._write_rows = device.graphs.write_rows
        self.prompt_rows = min(PROMPT_ROWS, len(hidden_states) - 1)
        config, rows = sampler.config, max(most_rows, self.prompt_rows)

        def buffer(*width: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(rows, *width, dtype=dtype, device=device.torch_device)

        self._tokens = buffer(dtype=torch.int32)
        self._logprobs = Logprobs(
            buffer(1 + config.top_logprobs, dtype=torch.int32),
            buffer(1 + config.top_logprobs),
            buffer(dtype=torch.int32),
            buffer(MAX_LOGPROB_TOKEN_IDS),
            buffer(config.vocab_size) if config.needs_all_logprobs(config.max_logprobs) else None,
        )

    def sample(
        self, token_indices: Ints, rows: Ints, lengths: Ints, grammar: Any
    ) -> Callable[[], tuple[np.ndarray, Logprobs | None]]:
        """Sample the token after the first `lengths` of each of `rows`, and add it to the table.

        The result waits for the tokens, and for their logprobs if any request asked for those.
        """
        size = next((size for size in self._sizes if size >= len(rows)), len(rows))
        inputs, needed = self._sampler.prepare(rows, lengths, size, grammar)
        variant = self._sampler.graph_variant(needed) if self._sizes else needed
        width = self._table.width if self._sizes else int(lengths.max())
        self._graphs.run(
            self.sampling_graph(size, variant, width),
            _sample_inputs(token_indices, inputs, variant),
        )
        cells = _padded(self._table.cells_at(rows, lengths), size, self._table.scratch_cell)
        self._graphs.run(self._storing_graph(size), cells)
        logprobs = self._leading(size, needed.all_logprobs) if needed.logprobs else []
        fetch = self._download([self._tokens[:size], *logprobs])

        def wait() -> tuple[np.ndarray, Logprobs | None]:
            tokens, *arrays = fetch()
            return tokens, _as_logprobs(arrays) if arrays else None

        return wait

    def score(self, token_indices: Ints, target_cells: Ints, count: int) -> Callable[[], Logprobs]:
        """The logprobs of up to `prompt_rows` tokens of prompts, and of the `count` likeliest."""
        size = self.prompt_rows if self._sizes else len(token_indices)
        inputs = _Score(_padded(token_indices, size, 0), _padded(target_cells, size, 0))
        self._graphs.run(self.scoring_graph(size), inputs)
        fetch = self._download(self._leading(size, self._sampler.config.needs_all_logprobs(count)))
        return lambda: _as_logprobs(fetch())

    def graphs(self) -> list[Graph]:
        sizes, width = self._sizes[::-1], self._table.width
        variants = self._sampler.graph_variants[::-1]
        sampling = [self.sampling_graph(n, variant, width) for n in sizes for variant in variants]
        return [*sampling, *map(self._storing_graph, sizes), self.scoring_graph(self.prompt_rows)]

    def warm_up_downloads(self) -> None:
        """A card compiles a copy for each shape, and in lazy mode for each list of shapes."""
        for size in self._sizes:
            tokens = self._tokens[:size]
            for logprobs in ([], self._leading(size, False), self._leading(size, True)):
                self._download([tokens, *logprobs])()
        for with_all in (False, True):
            self._download(self._leading(self.prompt_rows, with_all))()

    def sampling_graph(self, size: int, variant: Variant, width: int) -> Graph:
        def program(inputs: _Sample) -> None:
            logits = self._model.logits(self._hidden.index_select(0, inputs.token_indices))
            history = self._table.by_row[:, :width]
            tokens, logprobs = self._sampler.sample(logits, inputs.sampling, history, variant)
            self._write_rows(self._tokens, tokens)
            if logprobs is not None:
                self._keep(logprobs)

        def idle_inputs() -> _Sample:
            return _sample_inputs(_NONE, self._sampler.prepare(_NONE, _NONE, size)[0], variant)

        return Graph(_SamplingKey(size, variant), program, idle_inputs)

    def scoring_graph(self, size: int) -> Graph:
        def program(inputs: _Score) -> None:
            logits = self._model.logits(self._hidden.index_select(0, inputs.token_indices))
            targets = self._table.cells.index_select(0, inputs.target_cells)
            self._keep(self._sampler.score(logits, targets))

        return Graph("prompt logprobs", program, lambda: _Score(*np.zeros((2, size), np.int64)))

    def _storing_graph(self, size: int) -> Graph:
        """It is a graph apart, since hpu_backend would copy a table that a graph also reads."""

        def program(cells: Tensor) -> None:
            self._table.cells.index_copy_(0, cells, self._tokens[:size].clamp(min=0))

        idle = _padded(_NONE, size, self._table.scratch_cell)
        return Graph(f"storing of {size} sampled tokens", program, lambda: idle)

    def _keep(self, logprobs: Logprobs) -> None:
        for buffer, result in zip(self._logprobs, logprobs, strict=True):
            if result is not None:
                self._write_rows(buffer, result)

    def _leading(self, size: int, with_all: bool) -> list[Tensor]:
        kept = self._logprobs if with_all else self._logprobs[:-1]
        return [buffer[:size] for buffer in kept if buffer is not None]


class _SamplingKey(NamedTuple):
    size: int
    variant: Variant

    def __str__(self) -> str:
        stages = ", ".join(name for name, on in self.variant._asdict().items() if on)
        return f"sampling of {self.size} tokens ({stages or 'greedy'})"


def _as_logprobs(arrays: Sequence[Any]) -> Logprobs:
    return Logprobs._make([*arrays, None][: len(Logprobs._fields)])


def _sample_inputs(token_indices: Ints, inputs: SamplingInputs, variant: Variant) -> _Sample:
    indices = _padded(token_indices, len(inputs.lengths), 0)
    return _Sample(indices, inputs if variant.grammar else inputs._replace(grammar_bitmask=None))


def _padded(numbers: Ints, size: int, padding: int) -> Ints:
    if len(numbers) == size:
        return numbers
    padded = np.full(size, padding)
    padded[: len(numbers)] = numbers
    return padded
