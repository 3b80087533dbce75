import pytest

from hpu_attn import vllm_plugin
from hpu_attn.vllm_plugin import versions


@pytest.mark.parametrize(
    ("flag", "installed", "active"),
    [
        ("", [], False),
        ("", ["habana_frameworks"], True),
        ("", ["habana_frameworks", "vllm_gaudi"], False),
        ("cpu", [], True),
        ("hpu", ["habana_frameworks", "vllm_gaudi"], True),
    ],
)
def test_the_platform_takes_over_only_when_it_should(monkeypatch, flag, installed, active):
    monkeypatch.setenv("HPU_ATTN_DEVICE", flag)
    monkeypatch.setattr(vllm_plugin, "find_spec", lambda name: name in installed)
    assert (vllm_plugin.register_platform() is not None) == active


def test_another_release_of_vllm_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(versions, "version", lambda _: "0.35.0")
    with pytest.raises(ValueError, match=r"vLLM 0\.35\.0 is not supported"):
        versions.check_version()


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ({}, {"enable_lora": True, "fully_sharded_loras": True}, "--fully-sharded-loras"),
        ({}, {"runner": "pooling"}, "pooling models"),
        ({}, {"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({}, {"cpu_offload_gb": 1}, "weight offloading"),
        ({"HPU_ATTN_PROFILE": "gaudi1"}, {"kv_cache_dtype": "fp8"}, "gaudi1 profile has no FP8"),
        ({"VLLM_CONTIGUOUS_PA": "ture"}, {}, "'ture' is not understood"),
    ],
)
def test_a_missing_feature_is_refused_at_start_up(
    tiny_model, monkeypatch, flags, arguments, message
):
    from vllm import EngineArgs

    for name, value in flags.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        EngineArgs(tiny_model(), skip_tokenizer_init=True, **arguments).create_engine_config()


def test_another_attention_backend_is_refused():
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    with pytest.raises(ValueError, match="--attention-backend FLASH_ATTN"):
        current_platform.get_attn_backend_cls(AttentionBackendEnum.FLASH_ATTN, None)


@pytest.mark.parametrize("profile", ["gaudi2", "gaudi3"])
@pytest.mark.parametrize(
    ("usage", "given", "expected"),
    [
        ("OPENAI_API_SERVER", {}, (2048, 256)),
        ("LLM_CLASS", {}, (8192, 256)),
        ("OPENAI_API_SERVER", {"max_num_batched_tokens": 8192, "max_num_seqs": 512}, (8192, 512)),
    ],
)
def test_the_default_limits_are_those_of_vllm_gaudi(
    tiny_model, monkeypatch, profile, usage, given, expected
):
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    monkeypatch.setenv("HPU_ATTN_PROFILE", profile)
    arguments = EngineArgs(tiny_model(), skip_tokenizer_init=True, **given)
    limits = arguments.create_engine_config(UsageContext[usage]).scheduler_config
    assert (limits.max_num_batched_tokens, limits.max_num_seqs) == expected
