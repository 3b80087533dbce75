"""The benchmark of served traffic: each rival's prices, against small steps worked by hand."""

from dataclasses import replace

import numpy as np
import pytest

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, starts_of
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import AttentionSize, ModelSize, Weights
from hpu_attn.tools.bench.traffic.ideal import ideal_times
from hpu_attn.tools.bench.traffic.loops import LIMITS
from hpu_attn.tools.bench.traffic.ours import priced_steps
from hpu_attn.tools.bench.traffic.peer_steps import Defragmenter, PeerBuckets, PeerFlags
from hpu_attn.tools.bench.traffic.peer_time import peer_times
from hpu_attn.tools.bench.traffic.prices import tokens_per_second
from hpu_attn.vllm_plugin.probes.closed_loop import LoopStep, LoopSteps

# This card moves a byte in a second, and its attention takes a second for each pair of a query and
# a key. Its matrix engine takes no time, so the weights cost their bytes.
LAUNCH = 1000
BLOCK = 128 * 4  # the bytes of one block
QUERY = 4  # the bytes of a query and its result
PASS = 50_000 + LAUNCH
HEAD = 7000 + LAUNCH
PAIR = 100
CARD = replace(
    load_profile("gaudi2"),
    bandwidth_gb_s=1e-9,
    matrix_tflops=1e9,
    attention_tflops=4e-12 / PAIR,
    launch_us=LAUNCH * 1e6,
    sliced_block_cost=1.0,
    gathered_block_cost=1.5,
)
MODEL = ModelSize(
    attention=(AttentionSize(1, heads=1, kv_heads=1, head_size=1, value_size=1, token_bytes=4),),
    layers=1,
    linears=Weights(parameters=1, stored_bytes=50_000),
    lm_head=Weights(parameters=1, stored_bytes=7000),
)
TIME = StepTime(CardTime(CARD, MODEL), 128)
ENTRY = TIME.widest.sliced_block
GATHER = ENTRY / 2
CONTIGUOUS = PeerFlags(prefix_caching=False, contiguous=True)
MERGED = PeerFlags(merged_prefill=True)


def step_of(tables, seq_lens, query_lens, is_sampled=None, fresh=()):
    blocks = np.concatenate(tables)
    starts = starts_of(np.array([len(table) for table in tables]))
    batch = Batch(blocks, starts, np.array(seq_lens), np.array(query_lens), 128)
    is_sampled = np.array(is_sampled or [1] * len(tables))
    return LoopStep(batch, is_sampled, np.unique(blocks), np.array(fresh, np.int64))


def peer_time(step, flags, time=TIME):
    [seconds] = peer_times(LoopSteps([], [step]), LIMITS, flags, time)
    return seconds


def test_throughput_counts_only_the_tokens_that_are_sampled():
    step = step_of([[1], [2], [3]], [5, 9, 100], [1, 9, 100], is_sampled=[1, 1, 0])
    assert tokens_per_second([step, step], [0.5, 1.5]) == 2


def test_the_ideal_is_one_pass_with_the_blocks_and_the_pairs_that_are_needed():
    """A decode reads 3 blocks, and 10 queries after 128 keys meet 10 x 128 + 55 keys."""
    step = step_of([[1, 2, 3], [7, 8]], [300, 138], [1, 10])
    expected = PASS + HEAD + 3 * ENTRY + 10 * QUERY + 1335 * PAIR
    assert ideal_times([step], TIME) == pytest.approx([expected])


def test_the_ideal_reads_a_shared_block_once():
    """Here pairs take no time, and their masks have fewer bytes than the block."""
    size = replace(MODEL.attention[0], token_bytes=10**9)
    card = CardTime(replace(CARD, attention_tflops=1e9), replace(MODEL, attention=(size,)))
    step = step_of([[1, 2, 3], [1, 2, 4], [1, 2, 5]], [300] * 3, [1] * 3)
    [seconds] = ideal_times([step], StepTime(card, 128))
    assert seconds == pytest.approx(5 * 128 * 10**9, rel=1e-5)


def test_an_unfinished_prompt_runs_no_lm_head():
    finished = step_of([[1]], [100], [100])
    unfinished = finished._replace(is_sampled=np.array([0]))
    with_head, without_head = ideal_times([finished, unfinished], TIME)
    assert with_head - without_head == pytest.approx(HEAD)
    saved = peer_time(finished, PeerFlags()) - peer_time(unfinished, PeerFlags())
    assert saved == pytest.approx(HEAD)


def test_the_peer_takes_a_pass_and_a_head_for_the_decodes_and_for_each_prompt():
    """Its decode gathers 256 blocks for 2. The prompts are padded to 128 and 256 causal queries."""
    step = step_of([[1, 2], [3], [4, 5]], [200, 100, 130], [1, 100, 130])
    decode = 256 * (1.26 * BLOCK + GATHER)
    prompts = (128 + 256) * QUERY + (128**2 + 256**2) / 2 * PAIR
    assert peer_time(step, PeerFlags()) == pytest.approx(3 * (PASS + HEAD) + decode + prompts)


def test_the_peers_merged_prompts_take_one_pass_under_a_whole_mask():
    step = step_of([[3], [4, 5]], [100, 130], [100, 130])
    assert peer_time(step, MERGED) == pytest.approx(PASS + HEAD + 512 * QUERY + 512**2 * PAIR)


def test_the_peer_merges_no_prompt_that_has_cached_context():
    step = step_of([[1, 2], [3], [4], [1, 5]], [200, 50, 60, 140], [72, 50, 60, 12])
    passes = PeerBuckets(LIMITS, MERGED).prompt_passes(step.batch)
    assert passes == [([0], 512, 32), ([3], 512, 32), ([1, 2], 512, 0)]


def test_the_peer_gathers_a_shared_block_for_each_reader():
    tables = [[*range(1, 65), 100 + i] for i in range(5)]
    step = step_of(tables, [8200] * 5, [1] * 5)
    assert PeerBuckets(LIMITS, PeerFlags()).decode_pass(step.batch) == DecodeShape(8, 0, 512)


def test_the_peers_softmax_is_fused_on_a_gaudi_3():
    step = step_of([[1, 2]], [200], [1])
    on_gaudi3 = StepTime(CardTime(replace(CARD, name="gaudi3"), MODEL), 128)
    assert peer_time(step, CONTIGUOUS) == pytest.approx(PASS + HEAD + 256 * 1.26 * BLOCK)
    assert peer_time(step, CONTIGUOUS, on_gaudi3) == pytest.approx(PASS + HEAD + 256 * 1.16 * BLOCK)


def test_the_peer_moves_blocks_only_beyond_32_holes():
    defragmenter = Defragmenter(1000)
    assert defragmenter.arrange(np.array([1, 2, 35])) == 0
    assert defragmenter.arrange(np.array([1, 2, 35, 900])) == 8
    assert defragmenter.physical[[1, 2, 35, 900]].tolist() == [1, 2, 4, 3]


def test_the_peer_pays_for_its_padded_moves():
    in_place = peer_time(step_of([[1, 2]], [200], [1]), CONTIGUOUS)
    far_off = peer_time(step_of([[1, 900]], [200], [1]), CONTIGUOUS)
    assert far_off - in_place == pytest.approx(2 * LAUNCH + 8 * (2 * BLOCK + GATHER))


def test_we_pay_for_our_bucket_and_for_the_cached_block_that_gives_way():
    """The second request's fresh block takes the place of the first one's cached block."""
    decode = DecodeShape(rows=2, sliced=4, gathered=0)
    prompt = PrefillShape(rows=1, queries=128, context=0)
    buckets = Buckets([decode], [], [PassShape(128)], [decode], [prompt])
    first = step_of([[0]], [100], [100], fresh=[0])
    second = step_of([[9]], [90], [90], fresh=[9])
    third = step_of([[9]], [91], [1])
    steps = LoopSteps(ramp=[first], steady=[second, third])
    cut, whole = priced_steps(steps, Limits(2, 256, 128, 16, 128), buckets, TIME)

    assert (cut.tokens, cut.bucket, cut.parts) == (90, PassShape(128), [prompt])
    moves = LAUNCH + 2 * (2 * BLOCK + GATHER)  # One copy is padded to two.
    assert cut.seconds == pytest.approx(PASS + 2 * LAUNCH + TIME.of_part(prompt) + HEAD + moves)
    assert whole.seconds == pytest.approx(PASS + 4 * ENTRY + HEAD)
