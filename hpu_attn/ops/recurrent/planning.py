"""The shapes of a recurrent layer's parts, and the integers that steer them. It is all NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
from typing_extensions import NamedTuple  # That of Python 3.10 cannot be generic.

from hpu_attn.attention.planning.batch import Array, Ints, ceil_div, ranges, starts_of

ZERO_STATE = -1  # Stands for the block that a run reads, if it begins its sequence.
CHUNK_SIZE = 64


class Runs(NamedTuple):
    """Each run is consecutive tokens of one sequence, which take its state from block to block.

    No run reads or writes a block that another writes.
    """

    first_tokens: Ints  # rows of the layer's input
    lengths: Ints  # at least 1
    read_blocks: Ints  # or ZERO_STATE
    write_blocks: Ints

    @classmethod
    def none(cls) -> "Runs":
        return cls._make(np.zeros((4, 0), np.int64))

    def select(self, which: slice | np.ndarray) -> "Runs":
        return Runs._make(column[which] for column in self)


class StateDecodeIndex(NamedTuple, Generic[Array]):
    """Each field is [rows]. A row of padding reads and writes the scratch block."""

    tokens: Array  # rows of the layer's input
    read_blocks: Array
    write_blocks: Array


class StateDraftsIndex(NamedTuple, Generic[Array]):
    tokens: Array  # [rows, queries]: rows of the input. Padding repeats its run's last token.
    blocks: Array  # [rows]


class ScanIndex(NamedTuple, Generic[Array]):
    """Each run begins a chunk. So no chunk, and no product, holds tokens of two sequences."""

    tokens: Array  # [chunks, chunk_size]: rows of the input. Padding repeats its run's last token.
    is_real: Array  # [chunks, chunk_size]
    chunk_runs: Array  # [chunks]: the run of each chunk
    is_start: Array  # [chunks]: whether it takes its run's first state, not the last chunk's
    read_blocks: Array  # [runs]
    write_blocks: Array  # [runs]
    is_fresh: Array  # [runs]: whether the run begins from zero
    last_chunks: Array  # [runs]
    # The convolution's inputs before each chunk, and then those at the end of each run. Each of
    # these is [chunks + runs, history].
    history_is_cached: Array
    history_tokens: Array  # rows of the layer's input
    history_rows: Array  # rows of the runs' cached histories, which lie end to end


AdvancingIndex = StateDecodeIndex[Array] | ScanIndex[Array]  # These change their states.
StateIndex = AdvancingIndex[Array] | StateDraftsIndex[Array]


class StatePlan(NamedTuple):
    """One part of a recurrent layer's work."""

    shape: "StateShape"
    part_index: StateIndex[np.ndarray]
    token_indices: Ints  # [shape.tokens]: the input's row of each result; -1 for padding


@dataclass(frozen=True, order=True)
class StateDecodeShape:
    """Runs of one token, each in a row. One that begins from zero needs a scan."""

    rows: int

    @property
    def tokens(self) -> int:
        return self.rows

    def holds(self, runs: Runs) -> bool:
        is_decode = (runs.lengths == 1) & (runs.read_blocks != ZERO_STATE)
        return len(runs.lengths) <= self.rows and bool(is_decode.all())

    def plan(self, runs: Runs, scratch_block: int) -> StatePlan:
        """Put run i into row i."""
        _check_holds(self, runs)
        token_indices = _padded(runs.first_tokens, self.rows, -1)
        index = StateDecodeIndex(
            tokens=token_indices.clip(min=0),
            read_blocks=_padded(runs.read_blocks, self.rows, scratch_block),
            write_blocks=_padded(runs.write_blocks, self.rows, scratch_block),
        )
        return StatePlan(self, index, token_indices)

    def idle_index(self, scratch_block: int) -> StateIndex[np.ndarray]:
        """Return an index in which everything is padding."""
        return self.plan(Runs.none(), scratch_block).part_index

    def __str__(self) -> str:
        return f"decode of {self.rows} states"


@dataclass(frozen=True, order=True)
class StateDraftsShape:
    """Runs of a token and its drafts, each in a row. They leave their states as they are."""

    rows: int
    queries: int

    @property
    def tokens(self) -> int:
        return self.rows * self.queries

    def holds(self, runs: Runs) -> bool:
        is_decode = (runs.lengths <= self.queries) & (runs.read_blocks != ZERO_STATE)
        return len(runs.lengths) <= self.rows and bool(is_decode.all())

    def plan(self, runs: Runs, scratch_block: int) -> StatePlan:
        _check_holds(self, runs)
        columns = np.arange(self.queries)
        lengths = runs.lengths[:, None]
        tokens = runs.first_tokens[:, None] + np.minimum(columns, lengths - 1)
        index = StateDraftsIndex(
            tokens=_padded(tokens, self.rows, 0),
            blocks=_padded(runs.read_blocks, self.rows, scratch_block),
        )
        token_indices = _padded(np.where(columns < lengths, tokens, -1), self.rows, -1)
        return StatePlan(self, index, token_indices.ravel())

    def __str__(self) -> str:
        return f"decode of {self.rows} states with {self.queries - 1} drafts"


@dataclass(frozen=True, order=True)
class ScanShape:
    """Runs of any length, whose chunks lie end to end."""

    chunks: int
    runs: int
    history: int  # how many earlier tokens the convolution sees: its width less one
    chunk_size: int = CHUNK_SIZE

    @classmethod
    def of(cls, runs: Runs, history: int, chunk_size: int = CHUNK_SIZE) -> "ScanShape":
        """Make the least shape that holds these runs."""
        chunks = int(ceil_div(runs.lengths, chunk_size).sum())
        return cls(chunks, len(runs.lengths), history, chunk_size)

    @classmethod
    def covering(
        cls, tokens: int, runs: int, history: int, chunk_size: int = CHUNK_SIZE
    ) -> "ScanShape":
        """Make the least shape that holds so many tokens, however they divide into so many runs."""
        runs = min(runs, tokens)
        return cls(runs + (tokens - runs) // chunk_size, runs, history, chunk_size)

    @property
    def tokens(self) -> int:
        return self.chunks * self.chunk_size

    def holds(self, runs: Runs) -> bool:
        needed = ScanShape.of(runs, self.history, self.chunk_size)
        return needed.chunks <= self.chunks and needed.runs <= self.runs

    def divide(self, runs: Runs) -> list[Runs]:
        """Divide the runs among calls of this shape, which must run in this order.

        A run that is cut leaves its state in the block that it writes, and goes on from there.
        """
        calls: list[list[tuple[int, int, int, int]]] = []
        free_chunks = 0
        for first_token, length, read_block, write_block in np.transpose(runs).tolist():
            while length:
                if not free_chunks or len(calls[-1]) == self.runs:
                    calls.append([])
                    free_chunks = self.chunks
                taken = min(length, free_chunks * self.chunk_size)
                calls[-1].append((first_token, taken, read_block, write_block))
                free_chunks -= ceil_div(taken, self.chunk_size)
                first_token += taken
                length -= taken
                read_block = write_block
        return [Runs._make(np.array(call).T) for call in calls]

    def plan(self, runs: Runs, scratch_block: int) -> StatePlan:
        _check_holds(self, runs)
        num_runs = len(runs.lengths)
        chunk_counts = ceil_div(runs.lengths, self.chunk_size)
        chunk_runs = np.arange(num_runs).repeat(chunk_counts)
        first_tokens = ranges(runs.first_tokens, chunk_counts, self.chunk_size)
        stops = runs.first_tokens + runs.lengths

        tokens = first_tokens[:, None] + np.arange(self.chunk_size)
        is_real = _padded(tokens < stops[chunk_runs, None], self.chunks, False)
        tokens = _padded(np.minimum(tokens, stops[chunk_runs, None] - 1), self.chunks, 0)

        is_start = _padded(first_tokens == runs.first_tokens[chunk_runs], self.chunks, True)
        chunk_runs = _padded(chunk_runs, self.chunks, 0)
        read_blocks = _padded(runs.read_blocks, self.runs, ZERO_STATE)
        is_fresh = read_blocks == ZERO_STATE
        read_blocks[is_fresh] = scratch_block

        history_runs = np.concatenate([chunk_runs, np.arange(self.runs)])[:, None]
        history_stops = np.concatenate([tokens[:, 0], _padded(stops, self.runs, 0)])
        history_tokens = history_stops[:, None] + np.arange(-self.history, 0)
        offsets = history_tokens - _padded(runs.first_tokens, self.runs, 0)[history_runs]
        history_rows = (history_runs + 1) * self.history + offsets

        index = ScanIndex(
            tokens=tokens,
            is_real=is_real,
            chunk_runs=chunk_runs,
            is_start=is_start,
            read_blocks=read_blocks,
            write_blocks=_padded(runs.write_blocks, self.runs, scratch_block),
            is_fresh=is_fresh,
            last_chunks=_padded(starts_of(chunk_counts) + chunk_counts - 1, self.runs, 0),
            history_is_cached=offsets < 0,
            history_tokens=history_tokens.clip(min=0),
            history_rows=history_rows.clip(0, self.runs * self.history - 1),
        )
        return StatePlan(self, index, np.where(is_real, tokens, -1).ravel())

    def idle_index(self, scratch_block: int) -> StateIndex[np.ndarray]:
        """Return an index in which everything is padding."""
        return self.plan(Runs.none(), scratch_block).part_index

    def __str__(self) -> str:
        return f"scan of {self.runs} runs in {self.chunks} chunks of {self.chunk_size} tokens"


StateShape = StateDecodeShape | StateDraftsShape | ScanShape


def result_rows(plans: Sequence[StatePlan], num_tokens: int) -> Ints:
    """For each row of the layer's input, return where its result lies among those of the parts.

    A row that is in no part gets the place after the last result.
    """
    token_indices = np.concatenate([plan.token_indices for plan in plans])
    is_real = token_indices >= 0
    rows = np.full(num_tokens, len(token_indices))
    rows[token_indices[is_real]] = is_real.nonzero()[0]
    return rows


def _check_holds(shape: StateShape, runs: Runs) -> None:
    if not shape.holds(runs):
        raise ValueError(
            f"A {shape} does not hold runs of {runs.lengths.tolist()} tokens, of which "
            f"{(runs.read_blocks == ZERO_STATE).sum()} begin from zero."
        )


def _padded(rows: np.ndarray, count: int, padding: int) -> np.ndarray:
    padded = np.full((count, *rows.shape[1:]), padding, rows.dtype)
    padded[: len(rows)] = rows
    return padded
