"""Every step is one forward pass, whole or cut, whatever mix of requests it holds."""

from unittest.mock import patch

import pytest
import torch

from tests.engine.mixed_steps import CASES, MixedSteps, mixed_runner
from tests.engine.test_reading_once import MODELS, windows_of
from tests.engine.tiny import TinyModel

PORTABLE = {"HPU_ATTN_KERNEL": "portable"}
WARMED = {"HPU_ATTN_GRAPHS": "true", "VLLM_FULL_WARMUP": "true"}
STEPS = 100
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", ["gather", "contiguous", "fused"])
def test_the_model_runs_once_in_a_step_and_every_token_is_right(name, way):
    layers, tables = MODELS[name]
    model = TinyModel(layers=layers)
    flags = {} if way == "fused" else PORTABLE
    runner = mixed_runner(model, flags, contiguous=way == "contiguous", tables=tables)
    steps = MixedSteps(runner, model, windows_of(layers, tables), seed=len(name + way))
    with patch.object(model, "forward", wraps=model.forward) as forward:
        steps.run(2 * STEPS)
    assert forward.call_count == 2 * STEPS
    assert set(steps.cases) >= CASES - {"tokens as in a prompt's part"}
    assert runner.report()["counters"]["late_compilations"] == 0


@pytest.mark.parametrize(
    "scoring",
    [{"sinks": torch.tensor([2.0, -1, 0.5, 4])}, {"alibi_slopes": SLOPES, "logit_softcap": 3.0}],
    ids=["sinks", "ALiBi and a softcap"],
)
def test_every_form_of_pass_has_the_layers_options(scoring, kernel):
    model = TinyModel(layers={"full": (4, 2, None), "windowed": (4, 2, 9)}, **scoring)
    steps = MixedSteps(mixed_runner(model, {"HPU_ATTN_KERNEL": kernel}), model)
    steps.run(STEPS)
    assert set(steps.cases) == CASES


def test_graphs_serve_every_mix_without_the_models_code_or_a_compilation(kernel):
    layers, tables = MODELS["chunks"]
    model = TinyModel(layers=layers)
    runner = mixed_runner(model, WARMED | {"HPU_ATTN_KERNEL": kernel}, tables=tables)
    steps = MixedSteps(runner, model, windows_of(layers, tables))
    with patch.object(model, "forward", side_effect=AssertionError):
        steps.run(STEPS)
    assert set(steps.cases) == CASES
