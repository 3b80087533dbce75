"""Packed prefills: the chunks of several requests end to end in one row."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn import KVCache
from hpu_attn.attention.kernels.arithmetic import CpuArithmetic
from hpu_attn.attention.planning import prefill
from tests.scenes import Scene, scenes


@pytest.fixture
def packed(monkeypatch, tmp_path):
    """Runs a scene with one bucket for prompts, which is packed. It gives outputs and lse."""
    monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(tmp_path / "buckets.json"))
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    monkeypatch.setattr(prefill, "_SMALLEST_TILE", 16)  # Whole pieces are then another request's.

    def run(scene, kernel, queries, context, device="cpu"):
        bucket = {"rows": 1, "queries": queries, "context": context, "packed": True}
        file = {"format_version": 2, "block_size": scene.block_size, "decode": []}
        (tmp_path / "buckets.json").write_text(json.dumps(file | {"prompt": [bucket]}))
        attention = scene.attention(kernel, device)
        cache = scene.fill(KVCache(scene.layout(device)), stale=(math.nan, math.nan))
        attention.warm_up(cache, max_num_seqs=8, max_model_len=200, graphs=False, max_query_len=1)
        plan = attention.plan(scene.tables, scene.seq_lens, scene.query_lens)
        query = torch.cat(scene.queries).to(device)
        output, lse = attention.run(query, cache, plan, return_lse=True)
        return output.cpu(), lse.cpu(), [part.shape for part in plan._parts]

    return run


@given(scene=scenes(), queries=st.sampled_from([40, 128, 400]), context=st.sampled_from([0, 9, 64]))
def test_any_chunks_match_the_oracle(packed, monkeypatch, kernel, device, scene, queries, context):
    monkeypatch.setattr(CpuArithmetic, "tile_elements", 2**17)
    output, lse, _ = packed(scene, kernel, queries, context, device)
    scene.check(output)
    tolerance = 1e-3 if scene.dtype == torch.float32 else 0.05
    torch.testing.assert_close(lse.double(), scene.expected_lse(), atol=tolerance, rtol=0)


def three_prompts(dtype):
    """The second has a long context, and the third a short one."""
    return Scene([40, 60, 30], [40, 20, 25], dtype=dtype)


def test_three_prompts_take_one_call(packed, kernel):
    scene = three_prompts(torch.float32)
    output, _, shapes = packed(scene, kernel, queries=90, context=40)
    assert shapes == [prefill.PrefillShape(1, 90, 40, packed=True)]
    scene.check(output)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("where", ["queries", "keys", "values"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_poisoned_prompt_changes_no_other(packed, kernel, device, dtype, where, poison, victim):
    scene = three_prompts(dtype)
    clean = packed(scene, kernel, 96, 48, device)[0].split(scene.query_lens)
    getattr(scene, where)[victim][:] = poison
    spoilt = packed(scene, kernel, 96, 48, device)[0].split(scene.query_lens)
    for i in {0, 1, 2} - {victim}:
        assert torch.equal(spoilt[i], clean[i])
