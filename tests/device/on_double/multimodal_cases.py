"""The text model of a multimodal checkpoint on the Gaudi device layer."""

from habana_frameworks import machine

from tests.device.on_double.engines import engine_on_double, greedy_sampler_only
from tests.engines import check_greedy, counters
from tests.models import random_prompts
from tests.multimodal import save_multimodal_model

FLAGS = {
    "HPU_ATTN_DECODE_GRAPHS": "1",
    "HPU_ATTN_PROMPT_GRAPHS": "1",
    "VLLM_CONTIGUOUS_PA": "false",
}


def test_mrope_runs_on_the_rotary_operator_and_nothing_compiles_late(tmp_path):
    model = save_multimodal_model(tmp_path, "Qwen3-VL")
    options = {"dtype": "float32", "kv_cache_memory_bytes": 2**17, "language_model_only": True}
    with greedy_sampler_only(), engine_on_double(model, FLAGS, **options) as (engine, _):
        warm = machine.calls.copy()
        check_greedy(engine, model, random_prompts([1, 9, 30], shared=17))
        served = machine.calls - warm
        assert served["rotary_pos_embedding"] > 0
        assert served["capture"] == served["compile"] == counters(engine)["late_compilations"] == 0
    assert not machine.eager_nodes
