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


@pytest.mark.parametrize("other", ["0.25.1", "0.28.0", "0.34.0", "0.37.0rc1", "0.3.5", "1.35.0"])
def test_another_release_of_vllm_is_refused_with_the_tested_ones(monkeypatch, other):
    monkeypatch.setattr(versions, "version", lambda _: other)
    monkeypatch.setenv("HPU_ATTN_TRY_VLLM", "0.31.0")
    with pytest.raises(ValueError, match=rf"vLLM {other} is not .* 0.30.0, 0.35.0 and 0.36.0\."):
        versions.check_version()
    monkeypatch.setenv("HPU_ATTN_TRY_VLLM", other)
    versions.check_version()


@pytest.mark.parametrize("patched", ["0.26.1", "0.27.0", "0.30.2+empty"])
def test_any_patch_version_of_a_tested_release_is_accepted(monkeypatch, patched):
    monkeypatch.setattr(versions, "version", lambda _: patched)
    assert versions.check_version() is None


_OPTIONS_OF_0_30 = {
    "--watermark-config": {"watermark_config": {"key": 5}},
    "--enable-trace-replay": {"enable_trace_replay": True},
    "--return-sampling-mask": {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"},
}
_OPTIONS_OF_0_35 = {
    "--masked-token-ids": {"masked_token_ids": [5]},
    "--async-scheduling-depth": {"async_scheduling_depth": 3},
}
_NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
_OPTIONS_OF_0_36 = {
    "--model-share-config": {"model_share_config": {"token": "shared-s3cret-of-the-engines"}},
    "--release-weight-page-cache": {"release_weight_page_cache": True},
    "prefill_skip_draft": {
        "speculative_config": _NGRAM | {"prefill_skip_draft_verification": True}
    },
}


def test_the_options_of_this_release_alone_are_refused_by_name(tiny_model):
    from vllm import EngineArgs

    options = {"--calculate-kv-scales": {"calculate_kv_scales": True}}
    if versions.since("0.30"):
        options = _OPTIONS_OF_0_30
    if versions.since("0.35"):
        options = options | _OPTIONS_OF_0_35
    if versions.since("0.36"):
        options = options | _OPTIONS_OF_0_36
    for flag, arguments in options.items():
        with pytest.raises(ValueError, match=f"hpu_attn does not support .*{flag}"):
            EngineArgs(tiny_model(), skip_tokenizer_init=True, **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("flags", "arguments", "message"),
    [
        ({}, {"enable_lora": True, "fully_sharded_loras": True}, "--fully-sharded-loras"),
        ({}, {"runner": "draft"}, "draft models"),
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
