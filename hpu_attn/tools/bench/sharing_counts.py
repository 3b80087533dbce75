"""What shared prefixes, drafts and windows cost on a Gaudi, in the default buckets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.attention.planning.step_time import GroupTime
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B
from hpu_attn.tools.bench import counts, peer
from hpu_attn.tools.bench.cases import BLOCK_SIZE
from hpu_attn.tools.bench.counts import default_planner, is_within, shapes_that_run
from hpu_attn.tools.bench.results import Row

_MODEL = "llama3-8b"
_WINDOW = 1024


def after_prefixes(
    requests: int, prefixes: int, shared: int, tokens: int, queries: int = 1
) -> Batch:
    """A compact cache, in which each request has `tokens` after its prefix of `shared` blocks."""
    suffix_blocks = ceil_div(tokens, BLOCK_SIZE)
    prefix_tables = np.arange(prefixes * shared).reshape(prefixes, shared)
    suffix_tables = np.arange(requests * suffix_blocks).reshape(requests, suffix_blocks)
    tables = np.hstack(
        [prefix_tables[np.arange(requests) % prefixes], prefixes * shared + suffix_tables]
    )
    lengths = [shared * BLOCK_SIZE + tokens] * requests
    return read_batch(tables, lengths, [queries] * requests, tables.max() + 1, BLOCK_SIZE)


def bytes_moved(shapes: Sequence[Shape]) -> int:
    return sum(counts.layer_cost(shape)[0].bytes_moved for shape in shapes)


def sharing(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Bytes moved per byte of K and V that the requests read, at 32/8 heads."""
    planner = default_planner(limits, profile)
    theirs = peer.installed_flat_pa()
    steps = {
        f"64 with {shared} of 34 blocks shared": after_prefixes(64, 1, shared, (34 - shared) * 128)
        for shared in (0, 8, 16, 32)
    }
    steps["the last with 4 prefixes"] = after_prefixes(64, prefixes=4, shared=32, tokens=256)
    steps["32 prompts of 16 after 4,096 shared"] = after_prefixes(32, 1, 32, tokens=16, queries=16)
    for name, batch in steps.items():
        if not is_within(batch, limits):
            continue
        decoding = batch.query_lens.max() == 1
        figures = {"ours": bytes_moved(shapes_that_run(planner, batch, decoding)) / _needed(batch)}
        if theirs and decoding:
            gather = DecodeShape(len(batch.seq_lens), 0, len(batch.blocks))
            unpadded = counts.flat_pa_cost(theirs, gather, _MODEL).bytes_moved
            figures["peer's gather, unpadded"] = unpadded / _needed(batch)
        yield Row({"step": name}, figures=figures)


def drafts(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Bytes moved per byte of K and V, for 64 sequences of 16 blocks with so many drafts each."""
    for count in (0, 3):
        batch = Batch.compact(np.full(64, 16 * BLOCK_SIZE), np.full(64, 1 + count), BLOCK_SIZE)
        if is_within(batch, limits):
            planner = default_planner(replace(limits, tokens_per_decode=1 + count), profile)
            moved = bytes_moved(shapes_that_run(planner, batch, decoding=True))
            yield Row({"drafts": count}, figures={"bytes": moved / _needed(batch)})


def windows(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Every second layer has a window of 1,024. A layer's bytes per byte of the whole context."""
    full_layers = replace(LLAMA_3_8B.attention[0], layers=LLAMA_3_8B.layers // 2)
    windowed_layers = replace(full_layers, window=_WINDOW)
    model = replace(LLAMA_3_8B, attention=(full_layers, windowed_layers))
    planner = default_planner(limits, profile, model)
    windowed_group = GroupTime(CardTime(profile, model), windowed_layers, BLOCK_SIZE)
    for sequences, length in ((16, 32768), (64, 4096), (64, 512)):
        batch = Batch.compact(np.full(sequences, length), np.ones(sequences, int), BLOCK_SIZE)
        if not is_within(batch, limits):
            continue
        full = shapes_that_run(planner, batch, decoding=True)
        windowed = [windowed_group.narrowed(shape) for shape in full]
        figures = {
            "full": bytes_moved(full) / _needed(batch),
            "windowed": bytes_moved(windowed) / _needed(batch),
        }
        yield Row({"step": f"{sequences} x {length}"}, figures=figures)


def _needed(batch: Batch) -> int:
    return counts.kv_bytes(_MODEL, len(batch.blocks))
