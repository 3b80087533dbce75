"""`plan`, beside the same work in Python loops."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hpu_attn.attention.cache.layout import CacheLayout
from hpu_attn.attention.paged import PagedAttention
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.decode import DecodeIndex
from hpu_attn.tools.bench.cases import BLOCK_SIZE
from hpu_attn.tools.bench.harness import Harness, WrongResultError, flags
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.workload import PATH_FLAGS

SEQUENCES = 256
BLOCKS_EACH = 32


def plan(harness: Harness) -> Iterator[Row]:
    """Planning a decode from a NumPy table, beside Python loops."""
    random = np.random.default_rng(0)
    tables = random.permutation(SEQUENCES * BLOCKS_EACH).reshape(SEQUENCES, -1)
    lengths = BLOCKS_EACH * BLOCK_SIZE - random.integers(0, BLOCK_SIZE, SEQUENCES)
    for path, flag in PATH_FLAGS.items():
        with flags(VLLM_CONTIGUOUS_PA=flag):
            attention = PagedAttention(CacheLayout(tables.size, BLOCK_SIZE, 1, 1), 1)
        ours = attention.plan(tables, lengths)
        loops = partial(_in_loops, tables, lengths, ours.path == "contiguous")
        if not all(map(torch.equal, ours._parts[0].index[:3], loops()[:3])):
            raise WrongResultError(f"The {path} plan differs from the one made in loops.")
        ms = replace(harness, repeats=5 * harness.repeats).race(
            {"plan": partial(attention.plan, tables, lengths), "loops": loops}
        )
        case = {"path": path, "batch": SEQUENCES, "blocks_each": BLOCKS_EACH}
        yield Row.with_ratios(case, ms, "loops/plan")


def _in_loops(tables: Ints, lengths: Ints, contiguous: bool) -> DecodeIndex:
    entries = []
    for row, (table, length) in enumerate(zip(tables.tolist(), lengths.tolist(), strict=True)):
        for column in range((length - 1) // BLOCK_SIZE + 1):
            if not 0 <= table[column] < tables.size:
                raise IndexError(table[column])
            entries.append((table[column], row, length - 1 - column * BLOCK_SIZE))
    span = []
    gathered = entries
    if contiguous:
        span = [(block, 0, -1) for block in range(max(entries)[0] + 1)]
        gathered = []
        for entry in entries:
            if span[entry[0]][2] < 0:
                span[entry[0]] = entry
            else:
                gathered.append(entry)
    return DecodeIndex(
        torch.tensor([block for block, _, _ in gathered], dtype=torch.int64),
        torch.tensor([row for _, row, _ in span + gathered]),
        torch.tensor([offset for _, _, offset in span + gathered])[:, None],
    )
