"""Typical steps, as a scheduler would send them to an engine whose cache is compact."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, Ints, ceil_div, first_visible
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.step import NewRequest, Step

CONTEXTS = (1024, 8192)
INPUT_LENGTHS = (64, 512)  # A pooling model has these in place of contexts.
BATCH_SIZES = (1, 16, 64)
_SHORT_PROMPT = 500
Windows = Sequence[int | None]  # for each block table, if it frees the blocks that leave one


@dataclass(frozen=True)
class Load:
    """Sequences of one length, of which a step computes the last `queries` tokens."""

    sequences: int
    length: int
    queries: int = 1
    shared: int = 0  # the first tokens, which all have in common

    @property
    def request_ids(self) -> list[str]:
        return [f"{self} {i}" for i in range(self.sequences)]

    def blocks(self, windows: Windows, block_size: int) -> int:
        """Count the blocks that the sequences hold, in all their block tables."""
        count = 0
        for window in windows:
            shared, unshared = self._columns(window, block_size)
            count += len(shared) + self.sequences * len(unshared)
        return count

    def step(
        self,
        windows: Windows,
        block_size: int,
        first_table: int,
        block_ids: Ints,
        finished: Collection[str],
    ) -> Step:
        """The tables take their blocks from `block_ids` in order, beginning with `first_table`."""
        width = ceil_div(self.length, block_size) if windows else 0
        num_tables = max(len(windows), 1)  # An encoder has no windows, and one empty table.
        tables = np.zeros((self.sequences, num_tables, width), int)
        for table in sorted(range(len(windows)), key=lambda table: table != first_table):
            shared, unshared = self._columns(windows[table], block_size)
            shared_ids, block_ids = np.split(block_ids, [len(shared)])
            unshared_ids, block_ids = np.split(block_ids, [self.sequences * len(unshared)])
            tables[:, table, shared] = shared_ids
            tables[:, table, unshared] = unshared_ids.reshape(self.sequences, -1)
        request_ids = self.request_ids
        num_computed_tokens = np.full(self.sequences, self.length - self.queries)
        num_scheduled_tokens = np.full(self.sequences, self.queries)
        return Step(
            request_ids,
            num_computed_tokens,
            num_scheduled_tokens,
            new=dict.fromkeys(request_ids, NewRequest(SamplingParams(temperature=0), prompt_len=1)),
            finished=finished,
            block_tables=dict(zip(request_ids, tables.tolist(), strict=True)),
            histories={request_id: [0] for request_id in request_ids},
        )

    def batch(self, window: int | None, block_size: int) -> Batch:
        """What the layers of this window read, if their table has the cache's first blocks."""
        shared, unshared = self._columns(window, block_size)
        shared_ids = np.tile(np.arange(len(shared)), (self.sequences, 1))
        unshared_ids = len(shared) + np.arange(self.sequences * len(unshared))
        tables = np.hstack([shared_ids, unshared_ids.reshape(self.sequences, -1)])
        first_column = ceil_div(self.length, block_size) - tables.shape[1]
        return Batch(
            blocks=tables.ravel(),
            table_starts=np.arange(self.sequences) * tables.shape[1] - first_column,
            seq_lens=np.full(self.sequences, self.length),
            query_lens=np.full(self.sequences, self.queries),
            block_size=block_size,
            window=window,
        )

    def _columns(self, window: int | None, block_size: int) -> tuple[Ints, Ints]:
        """Return the columns of a block table that hold shared blocks, and then the others."""
        start = int(first_visible(np.array(self.length - self.queries), window)) // block_size
        end_of_shared = max(start, self.shared // block_size)
        end = ceil_div(self.length, block_size)
        return np.arange(start, end_of_shared), np.arange(end_of_shared, end)


def sequences_in_cache(length: int, limits: Limits, windows: Windows) -> int:
    """Count the sequences of this length that fit, if they share nothing."""
    usable_blocks = limits.num_blocks - 1  # vLLM keeps one back.
    return usable_blocks // Load(1, length).blocks(windows, limits.block_size)


def most_running(length: int, limits: Limits, windows: Windows) -> int:
    by_flags = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    return min(by_flags, sequences_in_cache(length, limits, windows))


def typical_loads(
    limits: Limits, windows: Windows, contexts: Sequence[int], batch_sizes: Sequence[int]
) -> Iterator[Load]:
    """Yield decodes up to the largest batch at each context, one on a prefix, and prompts."""
    loads = []
    for length in contexts:
        most = most_running(length, limits, windows)
        loads += [
            Load(batch, length) for batch in sorted({*batch_sizes, most}) if 0 < batch <= most
        ]
    length = contexts[len(contexts) // 2]
    batch = min(max(batch_sizes), most_running(length, limits, windows))
    shared = length * 7 // 8 // limits.block_size * limits.block_size
    if limits.shared_blocks and shared and batch > 1:
        loads.append(Load(batch, length, shared=shared))
    for length in (min(_SHORT_PROMPT, limits.max_model_len), limits.longest_chunk, contexts[-1]):
        loads.append(Load(1, length, queries=min(length, limits.longest_chunk)))
    for load in dict.fromkeys(loads):
        if load.blocks(windows, limits.block_size) < limits.num_blocks:
            yield load


def pooling_loads(
    limits: Limits, windows: Windows, lengths: Sequence[int], batch_sizes: Sequence[int]
) -> Iterator[Load]:
    """Yield steps of inputs of each length, up to a full step. A long input has its last chunk."""
    for length in lengths:
        queries = min(length, limits.longest_chunk)
        most = min(limits.max_num_seqs, limits.max_num_batched_tokens // queries)
        if windows:
            most = min(most, sequences_in_cache(length, limits, windows))
        for batch in sorted({*batch_sizes, most}):
            if 0 < batch <= most:
                yield Load(batch, length, queries)
