"""The CPU's compiled layers in a served model."""

import pytest
from torch import nn

from hpu_attn import native
from tests.engines import check_greedy
from tests.models import random_prompts
from tests.towers import worker_of


@pytest.mark.parametrize("build", native.runnable_builds())
def test_each_build_serves_transformers_tokens_by_its_own_layers(
    engine, tiny_model, monkeypatch, build
):
    called = set()
    call = native.call

    def noting(function, *arguments, build=None):
        called.add((function, build))
        return call(function, *arguments, build=build)

    monkeypatch.setattr(native, "call", noting)
    model = tiny_model()
    with engine(model, {"HPU_ATTN_CPU_BUILD": build}) as running:
        check_greedy(running, model, random_prompts([35, 3]), count=4)
    assert {(name, build) for name in ("rms_norm", "rotate", "silu_and_multiply")} <= called
    assert (("linear", build) in called) == (build != "baseline")


def test_a_module_that_vllm_shares_between_models_is_left_as_it_is(engine, tiny_model):
    """A later model's graphs would otherwise leave its work out."""
    with engine(tiny_model()) as running:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.activation import get_act_and_mul_fn

        from hpu_attn.vllm_plugin.layers.cpu_layers import use_cpu_layers

        worker = worker_of(running)
        with set_current_vllm_config(worker.vllm_config):
            shared = get_act_and_mul_fn("silu")
        model = nn.Sequential(shared, shared)
        use_cpu_layers(model, worker.vllm_config, worker.options)
    assert "forward" not in vars(shared)
    assert all("forward" in vars(module) for module in model)
