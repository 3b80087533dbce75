"""What the Gaudi program costs, by the cost meter, alone and beside vllm-gaudi's decode."""

import json

import numpy as np
import pytest
import torch

from hpu_attn import CacheLayout, KVCache, PagedAttention
from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.kernels import fused_sdpa
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.cli.main import main
from hpu_attn.compat import flat_pa
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Precision, Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.meter import measure
from hpu_attn.cost.model_size import LLAMA_3_8B
from hpu_attn.tools.bench import counts, peer, sharing_counts
from hpu_attn.tools.bench.counts import flat_pa_cost, layer_cost
from hpu_attn.tools.bench.latent_counts import latent_decode
from tests.peers import model

GAUDI3 = load_profile("gaudi3")
TIME = StepTime(CardTime(GAUDI3, LLAMA_3_8B), 128)
PRODUCTION = Limits(256, 131072, 8192, 5600, 128)
SLICED, GATHERED = DecodeShape(64, 1024, 0), DecodeShape(64, 0, 1024)
both_models = pytest.mark.parametrize("name", ["llama3-8b", "llama3-70b-tp8"])


@both_models
@pytest.mark.parametrize("shape", [SLICED, GATHERED])
@pytest.mark.parametrize("level", [Precision.DEFAULT, Precision.FLOAT32])
def test_decode_exceeds_the_peers_by_at_most_a_tenth_in_bytes_and_half_in_operators(
    name, shape, level
):
    theirs = flat_pa_cost(model.flat_pa, shape, name, bool(level))
    for ours in (
        layer_cost(shape, name, level)[0],
        flat_pa_cost(flat_pa, shape, name, bool(level)),
    ):
        assert ours.bytes_moved <= 1.1 * theirs.bytes_moved
        assert ours.operators <= 1.5 * theirs.operators


@pytest.mark.parametrize("level", [Precision.DEFAULT, Precision.FLOAT32])
@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
def test_a_slice_is_read_once_and_merged_by_a_product(level, stored):
    cost, _ = layer_cost(SLICED, precision=level, stored=stored)
    keys = 1024 * 128 * 8 * 128 * stored.itemsize
    assert cost.largest_tensor <= keys / 8
    assert cost.bytes_moved < 4 * keys  # One more pass over K and V would make it more.
    assert cost.multiplications == 1024 * 32 * 128 * (2 * 128 + 64)


def test_several_queries_of_a_row_share_each_read():
    plain, four = (layer_cost(DecodeShape(64, 1024, 0, queries))[0] for queries in (1, 4))
    assert four.bytes_moved < 1.7 * plain.bytes_moved
    assert four.multiplications == 4 * plain.multiplications


@pytest.mark.parametrize("flag", ["true", "auto"])
def test_a_warmed_step_of_the_library_only_slices_and_moves_under_1_6_bytes(monkeypatch, flag):
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", flag)
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "1")
    layout = CacheLayout(1024, 128, 8, 128, device="meta")
    attention, cache = PagedAttention(layout, 32, profile="gaudi3"), KVCache(layout)
    attention.warm_up(cache, max_num_seqs=32, max_model_len=4096, graphs=False)
    plan = attention.plan(np.arange(810).reshape(30, 27), [27 * 128] * 30)
    assert (plan.path, plan.blocks_gathered, plan.blocks_sliced) == (
        "contiguous",
        0,
        plan.blocks_read,
    )
    query = torch.empty(30, 32, 128, dtype=torch.bfloat16, device="meta")
    first, later = (measure(lambda: attention.run(query, cache, plan)) for _ in range(2))
    assert first.bytes_moved <= 1.1 * 1.26 * 1.15 * 810 * 128 * 8 * 128 * 4
    assert later.operators < first.operators <= 1.5 * 21


def test_a_prompts_multiplications_are_given_over_those_that_it_needs():
    """Without a context, 7,000 queries need 7,000 x 7,001 / 2 pairs."""
    [row] = [row for row in counts.prefill(PRODUCTION, GAUDI3) if "7000" in row.case["step"]]
    batch = Batch.compact(np.array([7000]), np.array([7000]), 128)
    shapes = counts.shapes_that_run(counts.default_planner(PRODUCTION, GAUDI3), batch, False)
    done = sum(layer_cost(shape)[0].multiplications for shape in shapes)
    assert row.figures["multiplications"] == pytest.approx(done / (24_503_500 * 32 * 256))
    assert row.figures["multiplications"] >= 1


def test_no_default_bucket_of_prompts_makes_a_tensor_of_a_gibibyte():
    buckets = design_buckets(PRODUCTION, Settings(), TIME)
    in_whole_graphs = [bucket.prompt for bucket in buckets.mixed if bucket.prompt]
    for shape in {*buckets.prompt_parts, *in_whole_graphs}:
        cost, masks = layer_cost(shape)
        assert max(cost.largest_tensor, masks.peak_bytes) < 2**30


@pytest.mark.parametrize(
    "options",
    [{}, {"sliding_window": 32768}, {"sinks": [0.0] * 32}, {"logit_softcap": 50.0}],
    ids=["plain", "window", "sinks", "softcap"],
)
def test_no_tensor_of_a_long_chunk_reaches_a_gibibyte(options):
    layout = CacheLayout(1024, 128, 8, 128, device="meta")
    attention, cache = PagedAttention(layout, 32, **options), KVCache(layout)
    query, plans = torch.empty(8192, 32, 128, dtype=torch.bfloat16, device="meta"), []
    masks = measure(lambda: plans.append(attention.plan([range(1002)], [128192], [8192])))
    layer = measure(lambda: attention.run(query, cache, plans[0]))
    assert max(masks.peak_bytes, layer.largest_tensor) < 2**30
    assert masks.by_operator["arange"] > 0 == layer.by_operator["arange"]  # No layer builds a mask.


def test_a_whole_prompt_is_one_causal_call_with_no_mask():
    cost, masks = layer_cost(PrefillShape(4, 1024, 0))
    assert (cost.by_operator["sdpa_recomp_fwd"], masks.operators) == (1, 0)
    assert cost.multiplications == 4 * 32 * 128 * 1024**2


@pytest.mark.parametrize(("queries", "context"), [(16384, 0), (32768, 0), (32768, 229376)])
def test_no_call_of_fused_sdpa_is_larger_than_cards_are_known_to_run(monkeypatch, queries, context):
    """Owners report garbage from 2**29 pairs of a query and a key, and a watchdog beyond 2**28."""
    pairs, call = [], fused_sdpa._call

    def counted(query, keys, *others, **options):
        pairs.append(query.shape[2] * keys.shape[2])
        return call(query, keys, *others, **options)

    monkeypatch.setattr(fused_sdpa, "_call", counted)
    layer_cost(PrefillShape(1, queries, context))
    assert 0 < max(pairs) <= 2**28


def test_the_command_labels_its_figures_as_counts(capsys):
    limits = "--max-num-seqs 2 --max-model-len 256 --max_num_batched_tokens 256 --num-blocks 4"
    assert main(["cost", "--json", *limits.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["label"].startswith("COUNTS")
    [ours] = [row for row in result["suites"]["decode"] if row["case"]["program"] == "ours"]
    assert ours["figures"]["contiguous 32/8"] == layer_cost(SLICED)[0].bytes_moved / 2**29


@pytest.mark.parametrize("limits", [PRODUCTION, Limits(64, 8192, 2048, 256, 128)])
@pytest.mark.parametrize("flag", [None, True, False])
def test_a_shared_prefix_moves_a_fifth_of_the_peers_bytes_at_most(limits, flag):
    buckets = design_buckets(limits, Settings(contiguous=flag), TIME)
    batch = sharing_counts.after_prefixes(64, 1, 32, 256)
    shapes = counts.shapes_that_run(Planner(TIME, flag, buckets), batch, decoding=True)
    theirs = flat_pa_cost(model.flat_pa, DecodeShape(64, 0, 64 * 34), "llama3-8b")
    assert 5 * sharing_counts.bytes_moved(shapes) <= theirs.bytes_moved


@pytest.mark.parametrize("warm_up", [None, {}, {"max_query_len": 4}])
def test_three_drafts_move_at_most_2_3_bytes_warmed_or_not(monkeypatch, warm_up):
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    layout = CacheLayout(1024, 128, 8, 128, device="meta")
    attention, cache = PagedAttention(layout, 32, profile="gaudi3"), KVCache(layout)
    if warm_up is not None:
        attention.warm_up(cache, max_num_seqs=64, max_model_len=4096, graphs=False, **warm_up)
    plan = attention.plan(np.arange(1024).reshape(64, 16), [2048] * 64, [4] * 64)
    query = torch.empty(256, 32, 128, dtype=torch.bfloat16, device="meta")
    attention.run(query, cache, plan)
    cost = measure(lambda: attention.run(query, cache, plan))
    assert cost.bytes_moved <= 2.3 * 2**29
    assert cost.multiplications <= 6 * layer_cost(SLICED)[0].multiplications


def test_the_windowed_layers_of_long_sequences_read_little():
    of_256_blocks, of_32_blocks, _ = sharing_counts.windows(PRODUCTION, GAUDI3)
    assert of_256_blocks.figures["windowed"] <= 2 * 3.28 * 9 / 256
    assert of_32_blocks.figures["windowed"] <= 2 * 3.28 * 9 / 32


def test_a_latent_decode_moves_at_most_a_tenth_more_than_the_peers(monkeypatch):
    monkeypatch.setattr(peer, "installed_flat_pa", lambda: model.flat_pa)
    for row in latent_decode():
        assert row.figures["ours"] <= 1.1 * row.figures["peer"]
