"""What shared prefixes, drafts, windows and mixed steps cost on a Gaudi, in the default buckets."""

from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.optimiser import choose
from hpu_attn.attention.planning.batch import Batch, ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.narrowing import shape_for_window
from hpu_attn.attention.planning.planner import PartPlan, Planner
from hpu_attn.attention.planning.step_time import WEIGHTS, Shape, time_of
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings
from hpu_attn.tools.bench import counts, peer
from hpu_attn.tools.bench.cases import BLOCK_SIZE
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.seeded_steps import decode_steps, prompt_steps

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


def bytes_moved(parts: list[PartPlan]) -> int:
    return sum(counts.layer_cost(part.shape)[0].bytes_moved for part in parts)


def sharing(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Bytes moved per byte of K and V that the requests read, at 32/8 heads."""
    planner = _planner(limits, profile)
    theirs = peer.installed_flat_pa()
    steps = {
        f"64 with {shared} of 34 blocks shared": after_prefixes(64, 1, shared, (34 - shared) * 128)
        for shared in (0, 8, 16, 32)
    }
    steps["the last with 4 prefixes"] = after_prefixes(64, prefixes=4, shared=32, tokens=256)
    steps["32 prompts of 16 after 4,096 shared"] = after_prefixes(32, 1, 32, tokens=16, queries=16)
    for name, batch in steps.items():
        if _is_within(batch, limits):
            parts = planner.plan(batch, batch.query_lens == 1).parts
            needed = _needed(batch)
            figures = {"ours": bytes_moved(parts) / needed, "forward passes": len(parts)}
            if theirs and batch.query_lens.max() == 1:
                gather = DecodeShape(len(batch.seq_lens), 0, len(batch.blocks))
                unpadded = counts.flat_pa_cost(theirs, gather, _MODEL).bytes_moved
                figures["peer's gather, unpadded"] = unpadded / needed
            yield Row({"step": name}, figures=figures)


def drafts(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Three drafts for each sequence: bytes per byte of K and V, and multiplications over plain."""
    plain = _planner(replace(limits, tokens_per_decode=1), profile)
    drafting = _planner(replace(limits, tokens_per_decode=4), profile)
    seeded = np.transpose(decode_steps(limits.in_rows(4), 200))
    for name, steps in (("64 sequences of 16 blocks", [(64, 1024)]), ("seeded steps", seeded)):
        moved = needed = products = plain_products = 0
        for sequences, blocks in steps:
            lengths = (blocks + np.arange(sequences)) // sequences * BLOCK_SIZE
            with_drafts = Batch.compact(lengths, np.full(sequences, 4), BLOCK_SIZE)
            if not _is_within(with_drafts, limits):
                continue
            without_drafts = Batch.compact(lengths, np.full(sequences, 1), BLOCK_SIZE)
            parts = drafting.plan(with_drafts, np.ones(sequences, bool)).parts
            moved += bytes_moved(parts)
            needed += _needed(with_drafts)
            products += _products(parts)
            plain_products += _products(plain.plan(without_drafts).parts)
        if needed:
            figures = {"bytes": moved / needed, "multiplications": products / plain_products}
            yield Row({"step": name}, figures=figures)


def windows(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Five layers with a window of 1,024 to a full one: bytes per byte of the whole context."""
    planner = _planner(replace(limits, narrower_groups=((_WINDOW, 5 / 6),)), profile)
    for sequences, length in ((16, 32768), (64, 4096), (64, 512)):
        batch = Batch.compact(np.full(sequences, length), np.ones(sequences, int), BLOCK_SIZE)
        if _is_within(batch, limits):
            full = [part.shape for part in planner.plan(batch).decode]
            windowed = [shape_for_window(shape, _WINDOW, BLOCK_SIZE) for shape in full]
            figures = {
                name: sum(counts.layer_cost(x)[0].bytes_moved for x in shapes) / _needed(batch)
                for name, shapes in (("full", full), ("windowed", windowed))
            }
            yield Row({"step": f"{sequences} x {length}"}, figures=figures)


def mixed_steps(limits: Limits, profile: Profile) -> Iterator[Row]:
    """Modelled time of decodes and a prompt with so many graphs that hold both, over two passes."""
    buckets = design_buckets(limits, Settings(), profile)
    planner = Planner(profile, None, buckets)
    decodes = [
        shape for shape in buckets.decode if not (shape.shared or shape.sliced * shape.gathered)
    ]
    decodes = [shape for shape in decodes if shape.path == decodes[0].path]
    sizes = np.array([(shape.rows, shape.blocks) for shape in decodes])
    holds = np.all(sizes >= np.transpose(decode_steps(limits, 400))[:, None], axis=2)
    decode = np.where(holds, [time_of(shape, BLOCK_SIZE) for shape in decodes], np.inf)[
        holds.any(1)
    ]
    # Of each prompt step, the pass that the decodes would join, and the time of all its passes.
    joined = []
    apart = []
    for queries, contexts in prompt_steps(limits):
        batch = Batch.compact(queries + contexts, queries, BLOCK_SIZE)
        shapes = [part.shape for part in planner.plan(batch, np.zeros(len(queries), bool)).parts]
        joined.append([_joined_time(shapes[0], bucket) for bucket in buckets.prompt])
        apart.append(sum(time_of(shape, BLOCK_SIZE) for shape in shapes))
    which = np.arange(len(decode)) % len(apart)
    two = decode.min(1) + np.array(apart)[which]
    more = (decode - decode.min(1, keepdims=True))[:, :, None] + np.array(joined)[which, None]
    ratios = np.minimum(1 + (more.reshape(len(two), -1) - WEIGHTS) / two[:, None], 1)
    for count in (8, 32):
        mean = ratios[:, choose(ratios, count)].min(1).mean()
        yield Row({"further graphs": count}, figures={"time": float(mean)})
    every = len(buckets.decode) * len(buckets.prompt)
    yield Row({"further graphs": every}, figures={"time": float(ratios.min(1).mean())})


def _joined_time(shape: Shape, bucket: Shape) -> float:
    """What a pass of `shape` takes more in `bucket`, which may not hold it."""
    holds = type(bucket) is type(shape) and np.less_equal(astuple(shape), astuple(bucket)).all()
    return time_of(bucket, BLOCK_SIZE) - time_of(shape, BLOCK_SIZE) if holds else np.inf


def _planner(limits: Limits, profile: Profile) -> Planner:
    return Planner(profile, None, design_buckets(limits, Settings(), profile))


def _is_within(batch: Batch, limits: Limits) -> bool:
    return bool(
        len(batch.seq_lens) <= limits.max_num_seqs
        and batch.seq_lens.max() <= limits.max_model_len
        and batch.query_lens.sum() <= limits.max_num_batched_tokens
        and batch.blocks.max() < limits.num_blocks
    )


def _needed(batch: Batch) -> int:
    return counts.kv_bytes(_MODEL, len(batch.blocks))


def _products(parts: list[PartPlan]) -> int:
    return sum(counts.layer_cost(part.shape)[0].multiplications for part in parts)
