"""LoRA on the Gaudi device layer: adapters come and go, and nothing is compiled for them."""

import pytest
import torch
from habana_frameworks import machine

from hpu_attn.engine.adapters import Adapters, AdapterSlots
from hpu_attn.engine.token_table import TokenTable
from hpu_attn.ops.lora import LowRank
from tests.adapters import check_mixed_batch, save_adapter
from tests.device.on_double.checks import check_operators, run_on_fake_hpu, run_on_meta
from tests.device.on_double.engines import (
    engine_on_double,
    greedy_sampler_only,
    mixed_buckets_only,
)
from tests.doubles.stand_in import DEVICE
from tests.engines import counters, vllm_metric
from tests.mixtures import save_mixture
from tests.models import random_prompts, save_tiny_model

TARGETS = ("v_proj", "down_proj")  # a part of a fused layer, and a whole one
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
OPTIONS = LORA | {"dtype": "float32", "num_gpu_blocks_override": 10, "kv_cache_memory_bytes": 2**18}
OPTIONS |= {"disable_log_stats": False, "lora_target_modules": list(TARGETS)}
PROMPTS = random_prompts([1, 9, 30, 23, 4, 2, 3, 5], shared=17)


def test_adapters_match_transformers_and_nothing_compiles_for_them(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, num_hidden_layers=3)
    adapters = [save_adapter(tmp_path / str(r), model, r, r, TARGETS) for r in (2, 5, 8)]
    flags = {"HPU_ATTN_DECODE_GRAPHS": "1", "HPU_ATTN_PROMPT_GRAPHS": "1"}
    flags |= {"VLLM_CONTIGUOUS_PA": "false", "VLLM_FULL_WARMUP": "true"}
    traced = []
    if not machine.lazy:
        backend = DEVICE.graphs._backend
        monkeypatch.setattr(
            DEVICE.graphs, "_backend", lambda x, inputs: traced.append(x.code) or backend(x, inputs)
        )
    with greedy_sampler_only(), engine_on_double(model, flags, **OPTIONS) as (engine, worker):
        buckets = worker.runner.buckets
        warm = machine.calls.copy()
        check_mixed_batch(engine, model, adapters, PROMPTS, 14)
        assert vllm_metric(engine, "vllm:num_preemptions") > 0
        for _ in range(2):
            [result] = check_mixed_batch(engine, model, adapters, PROMPTS[:1])
        assert result.num_cached_tokens == 16
        served = machine.calls - warm
        assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
    if not machine.lazy:  # The first layer has no residual. The other two share a graph.
        layers = [code for code in traced if "rotary_pos_embedding" in code]
        assert len(layers) == 2 * (len(buckets.decode) + len(buckets.mixed) + len(buckets.cut))
    assert machine.copied_inputs == machine.eager_nodes == []


if machine.lazy:  # scripts/check_bridge.py compiles this model.

    def test_adapters_beside_mla_and_experts_are_right_in_whole_and_cut_passes(tmp_path):
        model = save_mixture(tmp_path / "model", "DeepSeek V3", q_lora_rank=24)
        adapters = [save_adapter(tmp_path / str(r), model, r, r, scale=0.5) for r in (2, 8)]
        options = LORA | {"dtype": "float32", "kv_cache_memory_bytes": 2**18}
        flags = {"VLLM_SKIP_WARMUP": "true", "VLLM_CONTIGUOUS_PA": "false"}
        with mixed_buckets_only(), engine_on_double(model, flags, **options) as (engine, _):
            before = machine.calls.copy()
            prompts = random_prompts([5, 60, 7])
            check_mixed_batch(engine, model, adapters, prompts, 4, logprobs=0)
        assert (machine.calls - before)["replayed_recipe"] > 0


if machine.lazy:  # These do not depend on the mode.

    @pytest.mark.parametrize("check", [run_on_meta, run_on_fake_hpu, check_operators])
    def test_the_programs_suit_a_card(check):
        def build(device):
            where = device.torch_device
            stored = LowRank.zeros(2, 8, 16, [16, 4, 4], torch.bfloat16, where)
            adapters = Adapters(2, [stored])
            slots = AdapterSlots(adapters, TokenTable(4, 32, where))
            write, offsets = slots.graph(), torch.empty(5, dtype=torch.int64, device=where)
            adapter = LowRank.zeros(1, 8, 16, [16, 4, 4], torch.bfloat16, where)
            inputs = write.idle_inputs()._replace(slot=offsets[:1], adapter=[adapter])

            def program():
                write.program(inputs)
                stored.update(stored.a.new_empty(5, 16), slots.mask(offsets))

            return program

        check(build)
