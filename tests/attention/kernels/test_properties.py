import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from hpu_attn.attention.kernels.arithmetic import CpuArithmetic
from hpu_attn.attention.reference import dense_attention
from hpu_attn.config.profiles import SHIPPED
from tests.scenes import FLOATS, Scene, scenes

POISONS = st.sampled_from([math.nan, math.inf, -math.inf])


def sdpa(query, key, value):
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    qkv = (x.transpose(0, 1)[None] for x in (query, key, value))
    return scaled_dot_product_attention(*qkv, visible, enable_gqa=True)[0].transpose(0, 1)


def test_the_oracle_agrees_with_torch():
    scene = Scene([40], [9])
    qkv = [x[0].double() for x in (scene.queries, scene.keys, scene.values)]
    torch.testing.assert_close(dense_attention(*qkv), sdpa(*qkv))


@given(scene=scenes())
def test_any_batch_matches_the_oracle(kernel, path, device, scene):
    scene.check(scene.output(kernel, device))


@given(scene=scenes(), elements=st.sampled_from([3000, 20000]))
def test_the_tile_size_does_not_matter(path, monkeypatch, scene, elements):
    monkeypatch.setattr(CpuArithmetic, "tile_elements", elements)
    scene.check(scene.output("portable"))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("query_lens", [[1, 1], [300, 1]])
def test_a_long_context_is_right_on_any_number_of_threads(path, request, threads, query_lens):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    options = {"sinks": torch.arange(8.0), "alibi_slopes": torch.arange(8) / 4000}
    scene = Scene([3001, 5], query_lens, 8, 2, 64, 16, options=options)
    scene.check(scene.output("fused"))


@pytest.mark.parametrize("profile", SHIPPED)
def test_both_paths_are_right_under_every_profile(kernel, path, device, profile):
    scene = Scene([30, 9, 17], shared_blocks=2)
    scene.check(scene.output(kernel, device, profile=profile))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("query_lens", [[1] * 4, [40] * 4])
def test_bfloat16_error_is_at_most_1_5_times_sdpas(kernel, path, device, large, query_lens):
    scene = Scene([500, 129, 300, 64], query_lens, 16, 4, 128, 128, torch.bfloat16)
    if large:  # One dimension adds about 500 to every logit, and the others still compete.
        for tensor in (*scene.queries, *scene.keys):
            tensor[..., 0] = 75
    expected = scene.expected()
    ours = scene.output(kernel, device) - expected
    theirs = torch.cat(list(map(sdpa, scene.queries, scene.keys, scene.values))) - expected
    assert ours.abs().max() <= 1.5 * theirs.abs().max()
    assert ours.norm() <= 1.5 * theirs.norm()


@given(scene=scenes(), key=POISONS | st.just(1.0), value=POISONS | st.just(6e4))
def test_stale_slots_and_free_blocks_change_nothing(kernel, path, device, scene, key, value):
    assert torch.equal(scene.output(kernel, device, (key, value)), scene.output(kernel, device))


@given(
    scene=scenes(min_sequences=2, shared=False),
    where=st.sampled_from(["queries", "keys", "values"]),
    poison=POISONS | st.just("largest"),
    data=st.data(),
)
def test_a_poisoned_request_changes_no_other(kernel, path, device, scene, where, poison, data):
    clean = scene.output(kernel, device).split(scene.query_lens)
    victim = data.draw(st.integers(0, len(clean) - 1))
    getattr(scene, where)[victim][:] = (
        torch.finfo(scene.dtype).max if poison == "largest" else poison
    )
    for i, output in enumerate(scene.output(kernel, device).split(scene.query_lens)):
        assert i == victim or torch.equal(output, clean[i])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("where", ["keys", "values"])
def test_nan_shows_in_exactly_the_queries_that_see_it(kernel, path, device, dtype, where):
    scene = Scene([8, 8], [8, 1], dtype=dtype, options={"sliding_window": 3})
    for tensor in getattr(scene, where):
        tensor[2 if tensor is getattr(scene, where)[0] else 6, :, 0] = math.nan
    spoilt = scene.output(kernel, device).isnan().flatten(1).any(1)
    assert spoilt.nonzero().flatten().tolist() == [2, 3, 4, 8]
