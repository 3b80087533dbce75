"""An FP8 cache without scales in the checkpoint gets them at start-up."""

import pytest
import torch
from prometheus_client import REGISTRY

from hpu_attn.engine.kv_scales import scale_for
from tests.attention_kinds import KINDS
from tests.engines import counters, greedy
from tests.models import GPT2, random_prompts, reference_model
from tests.ranges import LOUD_TOKEN, decode_error, quiet, save_wide_latents, save_wide_model

PROMPTS = quiet(random_prompts([5, 40, 17, 9]))
LOUD_PROMPT = [7, LOUD_TOKEN, 9, LOUD_TOKEN, LOUD_TOKEN, 8]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_wide_model(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def rounding_error(engine, tmp_path_factory):
    """What FP8 costs the same model where all its numbers are of ordinary sizes."""
    model = save_wide_model(tmp_path_factory.mktemp("plain"), stretched=False)
    with engine(model, kv_cache_dtype="fp8") as running:
        assert running.reports()[0]["kv_scales"] == {}
        return decode_error(running, model, PROMPTS)


def scales_of(report):
    return [tuple(pair) for pair in report["kv_scales"].values()]


def tokens_of(running):
    from hpu_attn.vllm_plugin.layers.kv_scales import calibration_tokens

    return calibration_tokens(running.llm.llm_engine.model_config)


def expected_scales(model, tokens, maximum):
    """From the keys and values that transformers computes."""
    with torch.inference_mode():
        layers = reference_model(model)(torch.tensor([tokens])).past_key_values.layers
    return [
        tuple(scale_for(x.abs().max().item(), maximum) for x in (layer.keys, layer.values))
        for layer in layers
    ]


@pytest.mark.parametrize(
    ("flags", "maximum"),
    [({}, 448), ({"HPU_ATTN_PROFILE": "gaudi2", "HPU_ATTN_KERNEL": "portable"}, 240)],
)
def test_each_layer_gets_scales_that_hold_its_range(engine, wide, rounding_error, flags, maximum):
    with engine(wide, flags, kv_cache_dtype="fp8") as running:
        scales = scales_of(running.reports()[0])
        assert scales == expected_scales(wide, tokens_of(running), maximum)
        assert decode_error(running, wide, PROMPTS) < 1.5 * rounding_error
        assert counters(running)["saturated_kv"] == 0
    plain, huge_keys, huge_values, tiny_values = scales
    assert plain == (1, 1)
    assert huge_keys[0] > 1 == huge_keys[1]
    assert huge_values[0] == tiny_values[0] == 1
    assert huge_values[1] > 1 > tiny_values[1]


def test_all_ranks_agree_and_the_metric_has_the_saturation_of_each(engine, wide, rounding_error):
    """The huge keys are in the second KV head, which the first tensor rank does not have."""
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with engine(wide, kv_cache_dtype="fp8", max_num_batched_tokens=48, **sizes) as running:
        expected = expected_scales(wide, tokens_of(running), 448)
        assert decode_error(running, wide, PROMPTS) < 1.5 * rounding_error
        greedy(running, [LOUD_PROMPT], 1)
        reports = running.reports()
        labels = {"model_name": wide, "engine": "0"}
        assert REGISTRY.get_sample_value("hpu_attn:saturated_kv_total", labels) == 3
    assert [scales_of(report) for report in reports] == [expected[:2]] * 2 + [expected[2:]] * 2
    assert [report["counters"]["saturated_kv"] for report in reports] == [0, 3, 0, 0]


def test_a_latent_gets_one_scale(engine, tmp_path):
    kind, changes = KINDS["DeepSeek V2"]
    errors = []
    for stretched in (False, True):
        model = save_wide_latents(tmp_path / str(stretched), kind, stretched, **changes)
        with engine(model, kv_cache_dtype="fp8") as running:
            errors.append(decode_error(running, model, PROMPTS))
            [report] = running.reports()
    plain, (key_scale, value_scale) = scales_of(report)
    assert plain == (1, 1)
    assert key_scale == value_scale > 1
    assert report["counters"]["saturated_kv"] == 0
    assert errors[1] < 1.5 * errors[0]


def test_the_text_goes_through_the_models_own_tokenizer():
    from vllm.config import ModelConfig
    from vllm.tokenizers import cached_tokenizer_from_config

    from hpu_attn.vllm_plugin.layers.kv_scales import calibration_tokens

    config = ModelConfig(GPT2)
    text = cached_tokenizer_from_config(config).decode(calibration_tokens(config))
    assert text.startswith("<|endoftext|>The ferry left")
    assert text.endswith("days!\n")
