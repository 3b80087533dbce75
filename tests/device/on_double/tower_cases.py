"""Vision towers on the Gaudi device layer."""

from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from habana_frameworks import machine

from tests.device.on_double.engines import engine_on_double, greedy_sampler_only
from tests.device.on_double.operators import Objections
from tests.images import picture, save_image_model
from tests.models import reference_model
from tests.towers import (
    ENGINE,
    TOWERS,
    TowerTrial,
    reference_embeddings,
    seeded_cases,
    small_buckets,
)

UNWARMED = {"VLLM_SKIP_WARMUP": "true", "VLLM_CONTIGUOUS_PA": "false"}
UNWARMED |= {"HPU_ATTN_DECODE_GRAPHS": "1", "HPU_ATTN_PROMPT_GRAPHS": "1"}
in_lazy_mode = pytest.mark.skipif(not machine.lazy, reason="Tracing would add only time.")


@contextmanager
def tower_on_double(model, dtype="float32"):
    options = ENGINE | {"dtype": dtype, "kv_cache_memory_bytes": 2**20}
    with small_buckets(), engine_on_double(model, UNWARMED, **options) as (_, worker):
        yield TowerTrial(worker)


def objections_to(trial):
    graph = trial.encoder.largest_graph()
    inputs = graph.idle_inputs()
    with torch.inference_mode(), Objections() as objections:
        graph.program(inputs)
    return sorted(objections.found - {None})


# Each bucket is dear to trace, so torch.compile gets the tower with windows alone.
@pytest.mark.parametrize("family", TOWERS if machine.lazy else ["Qwen2.5-VL"])
def test_new_sizes_of_images_compile_nothing_and_match_transformers(tmp_path, family):
    model = save_image_model(tmp_path, family)
    cases = seeded_cases(model, family)
    with tower_on_double(model) as trial:
        summary = trial.warm_up()
        warm = machine.calls.copy()
        trial.check(cases)
        served = machine.calls - warm
        if machine.lazy:
            assert not objections_to(trial)
    assert summary.captured == summary.warmed > 1
    assert served["capture"] == served["compile"] == trial.graphs.late_compilations == 0
    assert served["sdpa"] > 0
    assert served["replay" if machine.lazy else "compiled_run"] >= len(cases)
    assert not machine.eager_nodes
    assert not machine.copied_inputs


@in_lazy_mode
def test_in_bfloat16_a_tower_strays_at_most_twice_as_far_as_transformers(tmp_path):
    model = save_image_model(tmp_path, "Qwen3-VL")
    fields, exact = reference_embeddings(model, "Qwen3-VL", picture(40, 24))
    with tower_on_double(model, "bfloat16") as trial:
        trial.warm_up()
        ours = trial.embeddings(fields, len(exact))
        assert not objections_to(trial)
    visual = deepcopy(reference_model(model).model.visual).bfloat16()
    with torch.inference_mode():
        output = visual(fields["pixel_values"].bfloat16(), fields["image_grid_thw"][None])
    theirs = torch.cat([output.pooler_output, *output.deepstack_features], 1)
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


@in_lazy_mode
def test_start_up_takes_the_largest_image_and_its_buckets_off_the_cache(tmp_path):
    """The double's FusedSDPA holds its logits, so only a lower bound can be worked by hand."""
    model = save_image_model(tmp_path, "Qwen3-VL", num_hidden_layers=2)

    def cache_bytes(tokens):
        options = ENGINE | {"dtype": "float32", "gpu_memory_utilization": 1.0}
        options |= {"enforce_eager": True, "max_num_seqs": 1, "max_num_batched_tokens": 32}
        options["mm_processor_kwargs"] = {"max_pixels": tokens * 8 * 8}
        with (
            patch.object(machine, "memory", machine.bytes_in_use + 2**24),
            greedy_sampler_only(),
            engine_on_double(model, UNWARMED, **options) as (_, worker),
        ):
            caches = worker.runner.caches.by_layer.values()
            return sum(tensor.nbytes for cache in caches for tensor in cache.stored)

    encoder_cache = (128 - 32) * 3 * 64 * 4
    pixels = (64 + 128 - 32) * 4 * 96 * 4
    assert cache_bytes(32) - cache_bytes(128) >= encoder_cache + pixels


@in_lazy_mode
def test_llama_4s_complex_rotary_table_stays_off_the_card():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import llama4_vision_rope

    from hpu_attn.vllm_plugin.layers.rotary_tables import building_tables_on_host

    with set_current_vllm_config(VllmConfig()), building_tables_on_host(torch.device("hpu")):
        rope = llama4_vision_rope.Llama4VisionRotaryEmbedding(16, 8, 4, 1e4, False, torch.complex64)
    assert rope.cos_sin_cache.is_cpu
