"""What the library has for FlashInfer's users: partial results, CSR tables, `out` and copies."""

import math
import re
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn import CacheLayout, KVCache, PagedAttention, merge_state
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.reference import dense_attention
from tests.scenes import Scene, forking_scenes, scenes

LAYOUT = CacheLayout(8, 4, 2, 16, torch.float32)


def prepared(scene, kernel=None):
    return scene.attention(kernel), torch.cat(scene.queries), scene.fill(KVCache(scene.layout()))


@settings(max_examples=30)
@given(scene=scenes() | forking_scenes())
def test_the_log_sum_exp_matches_the_oracle(kernel, scene):
    attention, query, cache = prepared(scene, kernel)
    plan = attention.plan(scene.tables, scene.seq_lens, scene.query_lens)
    output, lse = attention.run(query, cache, plan, return_lse=True)
    scene.check(output)
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), scene.expected_lse(), atol=1e-4, rtol=0)


def test_a_sink_far_above_the_logits_is_the_log_sum_exp(kernel):
    scene = Scene([9, 6], [1, 6], options={"sinks": torch.full([4], 200.0)})
    attention, query, cache = prepared(scene, kernel)
    _, lse = attention.run(
        query, cache, attention.plan(scene.tables, [9, 6], [1, 6]), return_lse=True
    )
    assert lse.unique().tolist() == [200]


def test_a_warmed_object_gives_both_results_and_compiles_nothing(kernel, monkeypatch):
    monkeypatch.setenv("HPU_ATTN_DECODE_GRAPHS", "2")
    monkeypatch.setenv("HPU_ATTN_PROMPT_GRAPHS", "1")
    scene = Scene([9, 7, 12], [1, 7, 1])
    attention, query, cache = prepared(scene, kernel)
    attention.warm_up(cache, max_num_seqs=4, max_model_len=16, graphs=True)
    plan, out = (
        attention.plan(scene.tables, scene.seq_lens, scene.query_lens),
        torch.empty_like(query),
    )
    output, lse = attention.run(query, cache, plan, out=out, return_lse=True)
    scene.check(out)
    torch.testing.assert_close(lse.double(), scene.expected_lse(), atol=1e-4, rtol=0)
    assert attention.run(
        query[:1], cache, attention.plan(scene.tables[:1], [9]), out=out[1:2]
    ).equal(out[:1])
    assert (output is out, out[1].equal(out[0]), attention.late_compilations) == (True, True, 0)


@given(cuts=st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_the_merge_of_two_parts_is_attention_over_the_whole(kernel, cuts):
    scene = Scene([12, 12, 12])
    attention, query, cache = prepared(scene, kernel)
    heads = attention.plan(scene.tables, [4 * cut for cut in cuts])
    rests = [table[cut:] for table, cut in zip(scene.tables, cuts, strict=True)]
    tails = attention.plan(rests, [12 - 4 * cut for cut in cuts])
    a, b = (attention.run(query, cache, plan, return_lse=True) for plan in (heads, tails))
    output, lse = merge_state(*a, *b)
    scene.check(output)
    torch.testing.assert_close(lse.double(), scene.expected_lse(), atol=1e-4, rtol=0)


def test_two_empty_parts_merge_to_an_empty_one():
    empty = torch.zeros(1, 2, 3, dtype=torch.bfloat16), torch.full((1, 2), -math.inf)
    torch.testing.assert_close(merge_state(*empty, *empty), empty)


@pytest.mark.parametrize("sinks", [None, [1.0, 2.0, 3.0, 4.0]])
def test_empty_rows_give_zeros_and_sequences_without_queries_give_nothing(kernel, path, sinks):
    scene = Scene([9, 6], [1, 6], options={"sinks": torch.tensor(sinks)} if sinks else {})
    attention, query, cache = prepared(scene, kernel)
    tables = [[], scene.tables[0], scene.tables[1], [], [], scene.tables[1]]
    plan = attention.plan(tables, [0, 9, 6, 0, 0, 6], [1, 1, 0, 2, 0, 6])
    real, nan = [1, *range(4, 10)], torch.full((10, 4, 16), math.nan)
    output, lse = attention.run(
        nan.index_put((torch.tensor(real),), query), cache, plan, return_lse=True
    )
    scene.check(output[real])
    assert not output[[0, 2, 3]].any()
    assert lse[[0, 2, 3]].tolist() == [sinks or [-math.inf] * 4] * 3
    assert not attention.run(nan[:2], cache, attention.plan([[], []], [0, 0])).any()


@settings(max_examples=20)
@given(scene=scenes())
def test_csr_tables_give_the_same_result(scene):
    attention, query, cache = prepared(scene)
    plan = attention.plan_csr(
        torch.tensor([0, *accumulate(map(len, scene.tables))], dtype=torch.int32),
        [block for table in scene.tables for block in table] + [10**6],
        [(length - 1) % scene.block_size + 1 for length in scene.seq_lens],
        np.cumsum([0, *scene.query_lens]),
    )
    scene.check(attention.run(query, cache, plan))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [1], [1, 1]), "indptr has 2 entries, but 2 sequences need 3"),
        (([1, 2], [1, 2], [1]), r"indptr\[0\]=1"),
        (([0, 2, 1], [1, 2], [1, 1]), r"indptr\[2\]=1"),
        (([0, 3], [1, 2], [1]), "indptr ends at 3 but indices has 2"),
        (([0, 1], [1], [5]), r"last_page_len\[0\]=5 must be from 1 to 4"),
        (([0, 0, 1], [8], [0, 1]), "Sequence 1 uses block id 8"),
        (([0, 1], [1], [2], [0, 3]), "length 2 and query length 3"),
    ],
)
def test_a_bad_csr_table_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        PagedAttention(LAYOUT, 4).plan_csr(*arguments)


@given(window=st.integers(1, 30), queries=st.integers(1, 12))
def test_exactly_the_blocks_that_left_the_window_may_be_minus_one(kernel, path, window, queries):
    scene = Scene([30, 23], [queries, 1], options={"sliding_window": window})
    attention, _, cache = prepared(scene, kernel)
    left = max(0, 30 - queries - window + 1) // 4
    scene.tables[0][:left] = [-1] * left
    scene.check(scene.run(attention, cache))
    scene.tables[0][left] = -1
    with pytest.raises(ValueError, match=r"Sequence 0 uses block id -1.*has left the window"):
        attention.plan(scene.tables, scene.seq_lens, scene.query_lens)


@pytest.mark.parametrize("query_lens", [[1, 1], [1, 5]])
def test_the_result_goes_into_out_which_may_be_the_query(kernel, query_lens):
    scene = Scene([9, 5], query_lens)
    attention, query, cache = prepared(scene, kernel)
    assert (
        attention.run(query, cache, attention.plan(scene.tables, [9, 5], query_lens), out=query)
        is query
    )
    scene.check(query)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(2, 4, 16), "out has shape"),
        (torch.zeros(1, 4, 16).half(), "float16"),
        ([], "list"),
    ],
)
def test_an_unsuitable_out_or_part_is_named(out, message):
    attention, query, lse = PagedAttention(LAYOUT, 4), torch.zeros(1, 4, 16), torch.zeros(1, 4)
    with pytest.raises(ValueError, match=message):
        attention.run(query, KVCache(LAYOUT), attention.plan([[1]], [3]), out=out)
    with pytest.raises(ValueError, match=message.replace("out", "v_b")):
        merge_state(query, lse, out, lse)


@given(
    st.permutations(range(8)),
    st.lists(st.integers(0, 7), max_size=8),
    st.sampled_from([torch.float32, FP8]),
)
def test_copies_read_every_source_before_they_write(targets, sources, dtype):
    cache, numbers = KVCache(CacheLayout(8, 2, 1, 1, dtype)), torch.arange(16.0).view(16, 1, 1)
    cache.write(numbers, -numbers, range(16))
    cache.copy_blocks(sources, targets[: len(sources)])
    origin = dict(zip(targets, sources, strict=False))
    expected = [2 * origin.get(block, block) + slot for block in range(8) for slot in range(2)]
    assert cache.key[:16].float().flatten().tolist() == expected
    assert (-cache.value[:16].float()).flatten().tolist() == expected


@pytest.mark.parametrize(
    ("sources", "targets", "message"),
    [
        ([1], [8], r"targets\[0\]=8"),
        ([-1], [0], r"sources\[0\]=-1"),
        ([1, 2], [3, 3], "block 3 more"),
        ([1], [], "has 0"),
    ],
)
def test_a_bad_copy_is_named(sources, targets, message):
    with pytest.raises(ValueError, match=message):
        KVCache(LAYOUT).copy_blocks(sources, targets)


@pytest.mark.parametrize("half", [torch.tensor(0.5), torch.tensor([0.5]).half(), np.array(0.5)])
def test_a_scale_may_be_a_tensor_of_one_number(half):
    layout = CacheLayout(8, 4, 2, 16, FP8)
    cache = KVCache(layout, key_scale=half, value_scale=half)
    scoring = PagedAttention(layout, 4, scale=half, logit_softcap=half)._scoring
    assert (cache.key_scale, cache.value_scale, scoring.scale, scoring.softcap) == (0.5,) * 4


def test_the_decode_loop_of_the_manual_gives_dense_attention_and_the_output_shown(capsys):
    page = (Path(__file__).parents[2] / "docs/library.md").read_text()
    names = {}
    exec(re.search(r"## A decode loop.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert f"```text\n{capsys.readouterr().out}```" in page
    for table, length, query, output in zip(
        *map(names.get, ("block_tables", "seq_lens", "query", "output")), strict=True
    ):
        key, value = (
            x.unflatten(0, (-1, 16))[table].flatten(0, 1)[:length]
            for x in (names["cache"].key, names["cache"].value)
        )
        assert key.abs().sum((1, 2)).all()  # Every token was written.
        torch.testing.assert_close(
            output.double(), dense_attention(query[None], key, value)[0], atol=2e-2, rtol=0
        )
