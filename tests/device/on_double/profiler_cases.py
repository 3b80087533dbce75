"""vLLM's `start_profile` on the Gaudi device layer."""

from habana_frameworks import machine

from tests.device.on_double.engines import engine_on_double
from tests.engines import greedy
from tests.models import save_tiny_model


def test_a_trace_takes_in_the_cards_activity(tmp_path):
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": str(tmp_path),
        "torch_profiler_with_stack": False,
    }
    model, before = save_tiny_model(tmp_path / "model"), machine.calls["trace"]
    options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**17}
    with engine_on_double(model, profiler_config=profiler, **options) as (engine, _):
        engine.llm.start_profile()
        greedy(engine, [[5, 6]], 2)
        engine.llm.stop_profile()
    assert machine.calls["trace"] == before + 1
    assert len(list(tmp_path.glob("rank0.*.pt.trace.json.gz"))) == 1
