"""Typical steps, as a scheduler would send them to an engine whose cache is compact."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints, ceil_div, first_visible
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.step import NewRequest, Step

CONTEXTS, BATCH_SIZES = (1024, 8192), (1, 16, 64)
_SHORT_PROMPT = 500
Windows = Sequence[int | None]  # for each block table, if it frees the blocks that leave one


@dataclass(frozen=True)
class Load:
    """Sequences of one length, of which a step computes the last `queries` tokens."""

    sequences: int
    length: int
    queries: int = 1
    shared: int = 0  # the first tokens, which all have in common

    def blocks(self, windows: Windows, block_size: int) -> int:
        columns = (self._columns(window, block_size) for window in windows)
        return sum(len(shared) + self.sequences * len(own) for shared, own in columns)

    def step(
        self, windows: Windows, block_size: int, first: int, ids: Ints, finished: Collection[str]
    ) -> Step:
        """`ids` are the blocks to use, in order. Table number `first` takes the earliest."""
        tables = np.zeros((self.sequences, len(windows), ceil_div(self.length, block_size)), int)
        for table in sorted(range(len(windows)), key=lambda table: table != first):
            shared, own = self._columns(windows[table], block_size)
            common, apart, ids = np.split(ids, np.cumsum([len(shared), self.sequences * len(own)]))
            tables[:, table, shared] = common
            tables[:, table, own] = apart.reshape(self.sequences, -1)
        names = [f"{self} {i}" for i in range(self.sequences)]
        return Step(
            names,
            np.full(self.sequences, self.length - self.queries),
            np.full(self.sequences, self.queries),
            new=dict.fromkeys(names, NewRequest(SamplingParams(temperature=0), 1)),
            finished=finished,
            block_tables=dict(zip(names, tables.tolist(), strict=True)),
            histories={name: [0] for name in names},
        )

    def _columns(self, window: int | None, block_size: int) -> tuple[Ints, Ints]:
        """Those of a block table that hold a shared block, and those that hold one of its own."""
        start = int(first_visible(np.array(self.length - self.queries), window)) // block_size
        edge = max(start, self.shared // block_size)
        return np.arange(start, edge), np.arange(edge, ceil_div(self.length, block_size))


def sequences_in_cache(length: int, limits: Limits, windows: Windows) -> int:
    """How many can decode at this length, if they share nothing. vLLM keeps one block back."""
    return (limits.num_blocks - 1) // Load(1, length).blocks(windows, limits.block_size)


def most_running(length: int, limits: Limits, windows: Windows) -> int:
    by_flags = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    return min(by_flags, sequences_in_cache(length, limits, windows))


def typical_loads(
    limits: Limits, windows: Windows, contexts: Sequence[int], batch_sizes: Sequence[int]
) -> Iterator[Load]:
    """Decodes up to the largest batch at each context, one on a shared prefix, and prompts."""
    loads = []
    for length in contexts:
        most = most_running(length, limits, windows)
        loads += [Load(n, length) for n in sorted({*batch_sizes, most}) if 0 < n <= most]
    length = contexts[len(contexts) // 2]
    batch = min(max(batch_sizes), most_running(length, limits, windows))
    shared = length * 7 // 8 // limits.block_size * limits.block_size
    if limits.shared_blocks and shared and batch > 1:
        loads.append(Load(batch, length, shared=shared))
    for length in (min(_SHORT_PROMPT, limits.max_model_len), limits.longest_chunk, contexts[-1]):
        loads.append(Load(1, length, min(length, limits.longest_chunk)))
    for load in dict.fromkeys(loads):
        if load.blocks(windows, limits.block_size) < limits.num_blocks:
            yield load
