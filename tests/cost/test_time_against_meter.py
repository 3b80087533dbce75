"""The bytes and the pairs by which attention is priced are those that the cost meter counts."""

from dataclasses import replace

import pytest
import torch

from hpu_attn.attention.cache.layout import FP8, CacheLayout
from hpu_attn.attention.kernels.arithmetic import arithmetic_for
from hpu_attn.attention.kernels.kernel import Kernel
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import StepTime, prefill_pairs
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Precision
from hpu_attn.device.registry import device_for
from hpu_attn.tools.bench.cases import Model
from hpu_attn.tools.bench.counts import layer_cost

LAYERS = {
    "32/8": (Model("32/8", 32, 8, 128), torch.bfloat16),
    "8/1": (Model("8/1", 8, 1, 128), torch.bfloat16),
    "FP8": (Model("32/8", 32, 8, 128), FP8),
    "MLA, 16 heads": (Model("16/1", 16, 1, 576, kv_lora_rank=512), torch.bfloat16),
    "MLA, 128 heads": (Model("128/1", 128, 1, 576, kv_lora_rank=512), torch.bfloat16),
}
ENTRIES = {
    "sliced": DecodeShape(64, sliced=1024, gathered=0),
    "gathered": DecodeShape(64, sliced=0, gathered=1024),
    "drafts": DecodeShape(64, sliced=1024, gathered=0, queries=4),
}
SHARED_BLOCKS = {
    "few": DecodeShape(64, sliced=128, gathered=0, shared=32),
    "many": DecodeShape(256, sliced=512, gathered=0, shared=128),
    "of prompts": DecodeShape(1, sliced=0, gathered=0, queries=512, shared=40),
}


def priced_bytes(layer, shape):
    """The time of one layer on a card that moves a byte a second, and multiplies in no time.

    As for the meter, a gather on this card reads and writes its blocks, and nothing overlaps.
    """
    model, stored = LAYERS[layer]
    layout = CacheLayout(
        1, 128, model.kv_heads, model.head_size, stored, "meta", model.kv_lora_rank
    )
    arithmetic = arithmetic_for(device_for("meta"), Precision.DEFAULT)
    size = Kernel("portable", layout, model.heads, Scoring(1.0), arithmetic).size
    profile = replace(
        load_profile("gaudi3"), bandwidth_gb_s=1e-9, matrix_tflops=1e9, attention_tflops=1e9
    )
    entry = StepTime.of_attention(profile, size, 128).widest.sliced_block
    caches = 1 if model.kv_lora_rank else 2
    stored_block = 128 * caches * model.kv_heads * model.head_size * stored.itemsize
    profile = replace(
        profile, sliced_block_cost=entry, gathered_block_cost=entry + 2 * stored_block
    )
    return StepTime.of_attention(profile, size, 128).of_part(shape)


def counted_bytes(layer, shape):
    model, stored = LAYERS[layer]
    return layer_cost(shape, model, stored=stored)[0].bytes_moved


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("shape", ENTRIES.values(), ids=ENTRIES)
def test_the_bytes_of_entries_are_within_a_tenth_of_the_meters(layer, shape):
    assert priced_bytes(layer, shape) == pytest.approx(counted_bytes(layer, shape), rel=0.1)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("shape", SHARED_BLOCKS.values(), ids=SHARED_BLOCKS)
def test_the_bytes_of_shared_blocks_are_near_the_meters(layer, shape):
    # So many heads cut the keys into pieces, whose merges the model leaves out.
    error = 0.25 if layer == "MLA, 128 heads" else 0.1
    assert priced_bytes(layer, shape) == pytest.approx(counted_bytes(layer, shape), rel=error)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("queries", [128, 700, 8192])
@pytest.mark.parametrize("context", [0, 1024, 32768])
def test_the_pairs_of_a_prefill_are_within_a_percent_of_the_meters(rows, queries, context):
    cost, _ = layer_cost(PrefillShape(rows, queries, context))
    priced = prefill_pairs(rows, queries, context) * 32 * (128 + 128)
    assert priced == pytest.approx(cost.multiplications, rel=0.01)
