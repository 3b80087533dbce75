"""Recurrent layers are priced by what the cost meter counts, and the buckets know their price."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.meter import measure
from hpu_attn.cost.model_size import LLAMA_3_8B, RecurrentSize
from hpu_attn.cost.recurrent_time import RecurrentTime
from hpu_attn.device.registry import device_for
from hpu_attn.ops.recurrent.kernel import RecurrentKernel
from hpu_attn.ops.recurrent.planning import (
    CHUNK_SIZE,
    Runs,
    ScanShape,
    StateDecodeShape,
    StateDraftsShape,
)
from hpu_attn.ops.recurrent.states import Pending, StateCache, StateSize
from tests.ops.recurrences import Layer

GAUDI2 = load_profile("gaudi2")
LAYERS = {
    "Qwen3.5-27B": ("gated_delta_net", StateSize(16, 48, 128, 128, 4)),
    "Qwen3-Next on four cards": ("gated_delta_net", StateSize(4, 8, 128, 128, 4)),
    "Granite 4.0-H": ("mamba2", StateSize(1, 128, 128, 64, 4)),
}


def size_of(layer, layers=1):
    kind, size = LAYERS[layer]
    return RecurrentSize(
        layers=layers,
        key_heads=size.key_heads,
        heads=size.heads,
        key_size=size.key_size,
        value_size=size.value_size,
        state_bytes=size.state_bytes(torch.bfloat16, torch.float32),
        has_delta_rule=kind == "gated_delta_net",
        chunk_size=CHUNK_SIZE,
        scan_runs=4,
    )


def time_of(layer, **rates):
    return RecurrentTime(CardTime(replace(GAUDI2, **rates), LLAMA_3_8B), size_of(layer))


@torch.inference_mode()
def counted(layer, shape):
    kind, size = LAYERS[layer]
    with torch.device("meta"):
        parameters = Layer.random(kind, size)
        inputs, gates = parameters.random_tokens(shape.tokens)
    kernel = RecurrentKernel(parameters.rule(), device_for("meta"))
    cache = StateCache.zeros(33, size, torch.bfloat16, torch.float32, "meta")
    index = shape.plan(Runs.none(), scratch_block=32).part_index
    index = tree_map_only(np.ndarray, lambda array: torch.from_numpy(array).to("meta"), index)
    inputs = inputs.bfloat16()
    if isinstance(shape, StateDraftsShape):
        cache.pending = Pending.zeros(shape.queries, size, cache.conv)

    def program():
        kernel.run(inputs, gates, cache, [index])
        if cache.pending:
            kernel.accept(cache, index.blocks, counts=index.blocks)

    return measure(program)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_bytes_of_a_decode_are_within_a_tenth_of_the_meters(layer):
    priced = time_of(layer, bandwidth_gb_s=1e-9).decode(32)
    assert priced == pytest.approx(counted(layer, StateDecodeShape(32)).bytes_moved, rel=0.1)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("queries", [2, 4])
def test_the_bytes_of_drafts_and_their_acceptance_are_within_a_tenth_of_the_meters(layer, queries):
    priced = time_of(layer, bandwidth_gb_s=1e-9).drafts(32, queries)
    cost = counted(layer, StateDraftsShape(32, queries))
    assert priced == pytest.approx(cost.bytes_moved, rel=0.1)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("tokens", "runs"), [(128, 1), (500, 4), (2048, 1)])
def test_a_scans_bytes_and_multiplications_are_near_the_meters(layer, tokens, runs):
    cost = counted(layer, ScanShape.covering(tokens, runs, history=3))
    priced_bytes = time_of(layer, bandwidth_gb_s=1e-9).scan(tokens, runs)
    priced_multiplications = time_of(layer, matrix_tflops=2e-12).scan(tokens, runs)
    assert priced_bytes == pytest.approx(cost.bytes_moved, rel=0.1)
    assert priced_multiplications == pytest.approx(cost.multiplications, rel=0.01)


def test_a_part_pays_for_its_padded_rows_or_its_scan_and_a_cut_for_their_launches():
    size = size_of("Qwen3.5-27B", layers=48)
    plain = StepTime(CardTime(GAUDI2, LLAMA_3_8B), 128)
    hybrid = StepTime(CardTime(GAUDI2, replace(LLAMA_3_8B, recurrent=size)), 128)
    states = RecurrentTime(hybrid.card, size)
    added = {
        DecodeShape(64, sliced=128, gathered=0): states.decode(64),
        DecodeShape(512, sliced=0, gathered=0, shared=8): states.scan(512, 4),
        DecodeShape(8, sliced=0, gathered=64, queries=16): states.scan(128, 4),
        PrefillShape(2, 256, 0): states.scan(512, 2),
        PrefillShape(1, 512, 0, packed=True): states.scan(512, 4),
    }
    for shape, seconds in added.items():
        if isinstance(shape, PrefillShape):
            by_fields = hybrid.prefill(shape.rows, shape.queries, shape.context, shape.packed)
        else:
            fields = shape.rows, shape.sliced, shape.gathered, shape.queries, shape.shared
            by_fields = hybrid.decode(*fields)
        assert hybrid.of_part(shape) - plain.of_part(shape) == pytest.approx(seconds)
        assert by_fields == pytest.approx(hybrid.of_part(shape))
    assert hybrid.card.cuts(2) - plain.card.cuts(2) == pytest.approx(48 * 3 * hybrid.card.launch)
    assert hybrid.part_launch == pytest.approx(plain.part_launch)
