"""Real worker processes over gloo."""

import pytest

from tests.engines import GRAPHS, GRAPHS_ON_DEMAND, check_greedy, vllm_metric
from tests.models import random_prompts

PROMPTS = random_prompts([3, 40, 1, 22, 9, 30, 5, 14], shared=16)
MOVING = {"VLLM_DEFRAG": "true", "HPU_ATTN_PROFILE": "gaudi3"}


@pytest.mark.parametrize(
    ("kind", "tensor", "pipeline", "flags", "fused"),
    [
        ("llama", 2, 1, MOVING | GRAPHS_ON_DEMAND, [4, 4]),
        ("llama", 1, 2, {}, [0, 0]),
        ("llama", 2, 2, MOVING | GRAPHS, [1, 1, 2, 2]),
        ("qwen2", 2, 1, {}, [4, 4]),
        ("bloom", 2, 2, {}, [0] * 4),
    ],
    ids=["tp-graphs", "pp", "tp-pp-graphs", "tp-qwen2", "tp-pp-bloom"],
)
def test_ranks_agree_and_give_one_processs_tokens(
    engine, tiny_model, kind, tensor, pipeline, flags, fused
):
    model = tiny_model(kind)
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    with engine(model, flags, num_gpu_blocks_override=24, **sizes) as running:
        check_greedy(running, model, PROMPTS, 24)
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        reports = running.reports()
    assert [report["fused_all_reduces"] for report in reports] == fused
    # A stage's ranks have equal counts of steps by path, blocks read, padding and copies. Each
    # stage has its own buckets.
    for rank, report in enumerate(reports):
        assert report["counters"] == reports[rank - rank % tensor]["counters"]
        for name in ("tokens", "forward_passes", "late_compilations"):
            assert report["counters"][name] == reports[0]["counters"][name]
    assert (reports[0]["counters"]["block_copies"] > 0) == bool(flags)


@pytest.mark.parametrize(
    ("kind", "arguments", "fused"),
    [
        # MiMo is Qwen2 with the last norm moved to the LM head, so no all-reduce may move there.
        ("qwen2", {"hf_overrides": {"architectures": ["MiMoForCausalLM"]}}, [2, 2]),
        ("llama", {"model_impl": "transformers", "pipeline_parallel_size": 2}, [0] * 4),
    ],
    ids=["mimo", "transformers"],
)
def test_a_model_that_only_resembles_a_known_one_keeps_its_all_reduces(
    engine, tiny_model, kind, arguments, fused
):
    model = tiny_model(kind)
    flags = {"HPU_ATTN_ALLOW_UNVERIFIED_MODEL": "true"}  # for MiMo
    with engine(model, flags, tensor_parallel_size=2, **arguments) as running:
        check_greedy(running, model, PROMPTS[:3], 6)
        assert [report["fused_all_reduces"] for report in running.reports()] == fused
