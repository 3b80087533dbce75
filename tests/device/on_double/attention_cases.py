"""The program that a card runs, in numbers: its results, its isolation and its levels."""

import math
from dataclasses import replace

import pytest
import torch
from habana_frameworks import machine
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hpu_attn import CacheLayout, KVCache, PagedAttention
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.compat import flat_pa
from tests.compat.calls import call
from tests.peers import model
from tests.scenes import FLOATS, Scene, scenes

POISONS = st.sampled_from([math.nan, math.inf, -math.inf])
LEVELS = {
    "default": {},
    "float32": {"VLLM_FP32_SOFTMAX": "true"},
    "exact": {"HPU_ATTN_EXACT_LOGITS": "true"},
}


@pytest.fixture(params=LEVELS)
def level(request, monkeypatch):
    for flag in LEVELS[request.param].items():
        monkeypatch.setenv(*flag)
    return request.param


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setenv("HPU_ATTN_EXACT_LOGITS", "true")


def host_call(scene, path, **options):
    """With the plain modules of today's hosts, which take `out`."""
    keywords = call(scene, path, **options)
    return keywords | {name: torch.matmul for name in keywords if "matmul" in name}


def relative_error(output, scene):
    expected = scene.expected()
    return float((output - expected).norm() / expected.norm())


@settings(max_examples=40)
@given(scene=scenes(), elements=st.sampled_from([2**12, 2**28]))
def test_any_batch_matches_the_oracle_at_the_exact_level(path, exact, monkeypatch, scene, elements):
    monkeypatch.setattr(Arithmetic, "tile_elements", elements)
    scene.check(scene.output(stale=(math.nan, math.inf)))


SOFTCAPPED = {"sliding_window": 19, "scale": 0.3, "logit_softcap": 50.0}


@settings(max_examples=20)
@given(scene=scenes([torch.bfloat16]))
@example(scene=Scene([118, 2], [118, 1], 5, 1, 129, 1, torch.bfloat16, options=SOFTCAPPED))
def test_any_batch_is_near_the_oracle_at_every_level(path, level, scene):
    # Logits of up to 16 are rounded by up to 1/32, and so are the weights.
    torch.testing.assert_close(scene.output().double(), scene.expected(), atol=0.1, rtol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("options", "fused", "causal"),
    [
        ({}, True, True),
        ({"sliding_window": 5}, True, False),
        ({"sinks": torch.arange(4.0)}, True, False),
        ({"logit_softcap": 5.0}, False, False),
    ],
)
def test_prompts_go_through_fused_sdpa_where_it_suffices(exact, dtype, options, fused, causal):
    scene = Scene([20, 7, 33, 9], [20, 1, 6, 2], dtype=dtype, shared_blocks=1, options=options)
    before = machine.calls.copy()
    scene.check(scene.output(stale=(math.nan, math.inf)))
    calls = machine.calls - before
    assert (calls["sdpa"] > 0, calls["causal_sdpa"]) == (fused, causal)


@pytest.mark.parametrize("window", [None, 300, 700])
@pytest.mark.parametrize("context", [0, 200, 1300])
def test_a_long_chunk_is_right_across_tiles_and_pieces(monkeypatch, window, context):
    monkeypatch.setattr(Arithmetic, "tile_elements", 2**19)
    scene = Scene([600 + context], [600], block_size=16, options={"sliding_window": window})
    scene.check(scene.output())


@pytest.mark.parametrize("context", [0, 30])
def test_a_prompt_in_which_a_few_keys_dominate_is_right(level, context):
    scene = Scene([40 + context], [40], dtype=torch.bfloat16)
    # One channel lifts the logits of three keys to about 24, 28 and 32.
    scene.queries[0][..., 0] = 16
    scene.keys[0][..., 0] = 0
    scene.keys[0][[3, 11, 17], :, 0] = torch.tensor([[6.0], [7.0], [8.0]], dtype=torch.bfloat16)
    assert relative_error(scene.output(), scene) < 0.01


@pytest.mark.parametrize("window", [None, 300])
def test_prompts_side_by_side_are_right_across_tiles(window):
    scene = Scene([600, 600, 700, 700], [600] * 4, options={"sliding_window": window})
    scene.check(scene.output())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["queries", "keys", "values"])
@pytest.mark.parametrize("context", [0, 3])
def test_a_bad_number_in_a_prompt_reaches_only_the_queries_that_see_it(
    dtype, poison, where, context
):
    scene = Scene([10 + context, 10 + context, 7], [10, 10, 4], dtype=dtype)
    clean = scene.output()
    getattr(scene, where)[1][-4, 0, 3] = poison
    output = scene.output()
    spoilt = torch.zeros(24, dtype=torch.bool)
    spoilt[16 : 17 if where == "queries" else 20] = True
    assert torch.equal(output[~spoilt], clean[~spoilt])
    assert output[spoilt, 0].isnan().all()


@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
@settings(max_examples=15)
@given(
    scene=scenes([torch.bfloat16], min_sequences=2, shared=False),
    where=st.sampled_from(["queries", "keys", "values"]),
    poison=POISONS | st.just(3e38),
    data=st.data(),
)
def test_a_poisoned_request_changes_no_other(path, level, stored, scene, where, poison, data):
    def outputs(stale):
        layout = scene.layout(dtype=stored)
        attention = PagedAttention(layout, scene.heads, **scene.options)
        return scene.run(attention, scene.fill(KVCache(layout), stale)).split(scene.query_lens)

    clean, victim = outputs(None), data.draw(st.integers(0, len(scene.seq_lens) - 1))
    getattr(scene, where)[victim][:] = poison
    for i, output in enumerate(outputs((math.nan, math.nan))):
        assert i == victim or torch.equal(output, clean[i])
        assert i != victim or not math.isnan(poison) or output.isnan().all()


@pytest.mark.parametrize("where", ["queries", "keys"])
@settings(max_examples=15)
@given(scene=scenes([torch.bfloat16], min_sequences=2, shared=False), data=st.data())
def test_the_drop_in_keeps_a_nan_in_its_request(path, level, where, scene, data):
    """The installer keeps V finite."""
    scene = replace(scene, query_lens=None, options={})
    clean = flat_pa(**host_call(scene, path))
    torch.testing.assert_close(clean.double(), scene.expected(), atol=0.1, rtol=0)
    victim = data.draw(st.integers(0, len(clean) - 1))
    getattr(scene, where)[victim][-1, 0, 0] = math.nan
    output = flat_pa(**host_call(scene, path, stale=(math.nan, 3e38)))
    others = torch.arange(len(clean)) != victim
    assert torch.equal(output[others], clean[others])
    assert output[victim, 0].isnan().all()


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("deviation", [0.1, 1, 5])
def test_our_error_is_not_above_the_peers_at_any_level(path, level, deviation):
    scene = Scene([1000, 513, 300, 129, 50], None, 16, 4, 128, 128, torch.bfloat16)
    scene.queries = [query * deviation for query in scene.queries]
    keywords = host_call(scene, path)
    keywords["block_groups"] %= 6
    theirs = relative_error(model.flat_pa(**keywords), scene)
    for ours in (scene.output(), flat_pa(**keywords)):
        assert relative_error(ours, scene) <= theirs


@pytest.mark.parametrize("queries", [1, 2])
def test_the_higher_levels_do_not_round_logits(path, level, queries):
    def tokens(rows):
        return torch.tensor(rows, dtype=torch.bfloat16)[:, None]

    cache = KVCache(CacheLayout(8, 4, 1, 2))
    cache.write(tokens([[256, 0], [256, 1]]), tokens([[0, 0], [1, 1]]), [0, 1])
    attention = PagedAttention(cache.layout, 1, scale=1, alibi_slopes=[0])
    out = attention.run(tokens([[1, 1]] * queries), cache, attention.plan([[0]], [2], [queries]))
    assert out[-1, 0, 0].item() == pytest.approx(0.5 if level == "default" else 0.731, abs=2e-3)


def fp8_attention(scene):
    layout = scene.layout(dtype=FP8)
    cache = scene.fill(KVCache(layout, key_scale=0.5, value_scale=0.25))
    scene.keys = [(key / 0.5).to(FP8).float() * 0.5 for key in scene.keys]
    scene.values = [(value / 0.25).to(FP8).float() * 0.25 for value in scene.values]
    return scene.run(PagedAttention(layout, scene.heads), cache)


def test_an_fp8_cache_gives_the_attention_of_its_rounded_content(path, exact):
    scene = Scene([20, 7, 33], [20, 1, 6], dtype=torch.bfloat16)
    scene.check(fp8_attention(scene))


def test_the_fp8_product_keeps_many_small_weights_beside_a_large_one(path):
    scene = Scene([8192], None, 1, 1, 16, 128, torch.bfloat16)
    # The first key is e^12 ahead of each other one, and those together weigh a twentieth.
    scene.queries[0][:], scene.keys[0][:], scene.values[0][:] = 1, 0, 8
    scene.keys[0][0], scene.values[0][0] = 3, 0
    # One rounding to FP8 errs by up to a sixteenth.
    assert relative_error(fp8_attention(scene), scene) < 1 / 16
    scene = Scene([300, 41], None, 8, 2, 128, 128, torch.bfloat16)
    assert relative_error(fp8_attention(scene), scene) < 1 / 16
