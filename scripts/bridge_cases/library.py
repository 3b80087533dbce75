"""Attention and cache writes alone: each from its graph, against the same run eagerly."""

import os
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from hpu_attn import CacheLayout, KVCache, PagedAttention
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import ScanShape, StateDecodeShape
from scripts.bridge_cases.findings import run_compiled
from tests.doubles.stand_in import DEVICE
from tests.ops import recurrences

BLOCK_SIZE, BLOCKS, HEADS, KV_HEADS, HEAD_SIZE = 128, 64, 8, 2, 128
FEW_GRAPHS = {"HPU_ATTN_DECODE_GRAPHS": "4", "HPU_ATTN_PROMPT_GRAPHS": "4"}
# Block tables, sequence lengths and query lengths. The first two sequences share a block.
DECODE = [[0, 1, 2], [0, 3], [4]], [300, 200, 7], [1, 1, 1]
FRESH_PROMPTS = ([[0]], [90], [90]), ([[0, 1]], [200], [200])
CACHED_PROMPTS = [[0, 1, 2, 3], [4]], [500, 30], [100, 30]
READERS, PREFIX_BLOCKS = 32, 7


def attention(dtype: torch.dtype, path: str) -> None:
    """Warms up every bucket."""
    cache = _filled_cache(dtype)
    flags = FEW_GRAPHS | {"VLLM_CONTIGUOUS_PA": str(path == "contiguous")}
    compiled, eager = _warmed(cache, flags, max_num_seqs=4, max_model_len=512)
    assert compiled.plan(*DECODE).path == path
    for step in (DECODE, *FRESH_PROMPTS, CACHED_PROMPTS):
        _compare(compiled, eager, cache, step)


def shared_blocks(dtype: torch.dtype) -> None:
    """Many sequences after one prefix decode, and then each computes a short prompt."""
    cache = _filled_cache(dtype)
    longest = (PREFIX_BLOCKS + 1) * BLOCK_SIZE
    flags = {"VLLM_SKIP_WARMUP": "true"}
    compiled, eager = _warmed(cache, flags, max_num_seqs=READERS, max_model_len=longest)
    tables = [[*range(PREFIX_BLOCKS), PREFIX_BLOCKS + i] for i in range(READERS)]
    lengths = [longest - i for i in range(READERS)]
    assert "shared blocks are read once" in compiled.plan(tables, lengths).reason
    for queries in (1, 5):
        _compare(compiled, eager, cache, (tables, lengths, [queries] * READERS))


def cache_write(dtype: torch.dtype) -> None:
    compiled, eager = _cache(dtype), _cache(dtype)
    key, value = torch.randn(2, 4, KV_HEADS, HEAD_SIZE).bfloat16()
    slots = torch.tensor([5, 130, -1, 7])
    run_compiled(compiled.write, key, value, slots)
    eager.write(key, value, slots)
    assert torch.equal(compiled.key.float(), eager.key.float())
    assert torch.equal(compiled.value.float(), eager.value.float())


def recurrent_layer(kind: str) -> None:
    """A decode and a scan in one graph, against the recurrence in float64."""
    layer = recurrences.Layer.random(kind)
    scratch = recurrences.SCRATCH
    decodes, prompts, num_tokens = recurrences.random_step(np.random.default_rng(0), longest=150)
    plans = [
        StateDecodeShape(len(decodes.lengths) + 1).plan(decodes, scratch),
        ScanShape.of(prompts, layer.size.history).plan(prompts, scratch),
    ]
    inputs, gates = layer.random_tokens(num_tokens)
    cache = layer.random_cache(scratch + 1)
    expected, next_cache = layer.expected(inputs, gates, cache, recurrences.both(decodes, prompts))
    steering = recurrences.steering(plans, num_tokens)
    kernel = RecurrentKernel(layer.rule(), DEVICE)
    output = torch.empty(expected.shape)
    DEVICE.graphs.capture(lambda: output.copy_(kernel.run(inputs, gates, cache, *steering)))
    recurrences.assert_close(output, expected)
    recurrences.assert_same_states(cache, next_cache)


def _cache(dtype: torch.dtype) -> KVCache:
    return KVCache(CacheLayout(BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_SIZE, dtype, device="hpu"))


def _filled_cache(dtype: torch.dtype) -> KVCache:
    cache = _cache(dtype)
    slots = torch.arange(cache.layout.num_slots)
    key, value = torch.randn(2, len(slots), KV_HEADS, HEAD_SIZE).bfloat16()
    cache.write(key, value, slots)
    return cache


def _warmed(cache: KVCache, flags: dict[str, str], **limits: int) -> list[PagedAttention]:
    """One with graphs and one without. With equal buckets only the bridge's passes differ."""
    pair = []
    with patch.dict(os.environ, flags):
        for graphs in (True, False):
            each = PagedAttention(cache.layout, num_heads=HEADS)
            each.warm_up(cache, max_num_batched_tokens=256, graphs=graphs, **limits)
            pair.append(each)
    return pair


def _compare(compiled: PagedAttention, eager: PagedAttention, cache: KVCache, step: tuple) -> None:
    query = torch.randn(sum(step[2]), HEADS, HEAD_SIZE).bfloat16()
    results = [each.run(query, cache, each.plan(*step)) for each in (compiled, eager)]
    torch.testing.assert_close(*results)


CASES = {
    f"{prefix}{name}": partial(case, dtype)
    for prefix, dtype in {"": torch.bfloat16, "FP8 ": FP8}.items()
    for name, case in {
        "gather decode and prefill": partial(attention, path="gather"),
        "contiguous decode and prefill": partial(attention, path="contiguous"),
        "shared blocks": shared_blocks,
        "cache write": cache_write,
    }.items()
}
CASES |= {f"recurrence of {kind}": partial(recurrent_layer, kind) for kind in recurrences.KINDS}
