"""Every setting that changes K or V changes the pool's key, and no other does."""

import dataclasses
import json
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from shutil import copytree
from unittest.mock import patch

import pytest
import yaml

from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import IDLE_FLAGS, Precision, Settings
from hpu_attn.engine.options import Options
from tests.mixtures import MIXTURES
from tests.pool.pooled import pool, spaces_of

SETTINGS = Path(__file__).parents[1] / "pool/settings.yaml"
CLASSES = yaml.safe_load(SETTINGS.read_text())
OURS = {kind.__name__: kind for kind in (Settings, Options, Profile)}


def names_in(section):
    import vllm.config
    import vllm.envs

    if section == "variables":  # The plugin declares those of its own flags that are set.
        names = vllm.envs.environment_variables.keys() - Settings.flags().keys() - set(IDLE_FLAGS)
        return [name for name in names if "_BUCKET_" not in name]
    kind = OURS.get(section) or getattr(vllm.config, section)
    return [field.name for field in dataclasses.fields(kind)]


@pytest.mark.parametrize("section", CLASSES)
def test_every_setting_is_classed_as_in_the_key_or_not(section):
    patterns = " ".join(CLASSES[section].values()).split()
    names = names_in(section)
    unclassed = [name for name in names if not any(fnmatchcase(name, x) for x in patterns)]
    assert names
    assert not unclassed, f"Do these change K or V? Class them under {section} in {SETTINGS}."
    assert len(patterns) == len(set(patterns))


@pytest.fixture
def configure(tiny_model, tmp_path):
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig

    def config_of(model=None, **arguments):
        transfer = KVTransferConfig(**pool(tmp_path / "pool")["kv_transfer_config"])
        arguments |= {"skip_tokenizer_init": True, "kv_transfer_config": transfer}
        return EngineArgs(model or tiny_model(), **arguments).create_engine_config()

    return config_of


def assert_apart(*engines):
    """No engine looks into a key space that another one looks into."""
    spaces = [space for own in engines for space in own]
    assert len(set(spaces)) == len(spaces)


def test_settings_that_change_k_or_v_share_no_key(configure, monkeypatch):
    llama = "vllm.model_executor.models.llama:LlamaForCausalLM"
    changes = [
        {},
        {"code_revision": "v1"},
        {"code_revision": "v2"},
        {"model_class_overrides": {"AnotherForCausalLM": llama}},
        {"ignore_patterns": ["*.safetensors"]},
        {"model_loader_extra_config": {"enable_multithread_load": True}},
        {"attention_config": {"use_non_causal": True}},
        {"kv_sharing_fast_prefill": True},
        {"enable_lora": True, "lora_target_modules": ["o_proj"]},
        {"worker_cls": "elsewhere.Worker"},
    ]
    engines = [spaces_of(configure(**change)) for change in changes]
    config = configure()
    monkeypatch.setattr("vllm.envs.VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    assert_apart(*engines, spaces_of(config))


def test_other_settings_keep_every_key(configure, monkeypatch):
    usual = spaces_of(configure())
    monkeypatch.setenv("HPU_ATTN_KERNEL", "portable")
    monkeypatch.setenv("HPU_ATTN_EXACT_LOGITS", "true")  # as the CPU always is
    changes = {"max_model_len": 64, "max_num_seqs": 2, "seed": 5, "trust_remote_code": True}
    changes |= {"enable_lora": True, "override_generation_config": {"temperature": 0.5}}
    assert spaces_of(configure(config_format="hf", **changes)) == usual


def test_the_format_counts_where_the_checkpoint_has_two(configure, tiny_model, tmp_path):
    model = copytree(tiny_model(), tmp_path / "both")
    config = configure(str(model), config_format="hf")
    (model / "params.json").write_text("{}")
    engines = []
    for config.model_config.config_format in ("auto", "hf", "mistral"):
        engines.append(spaces_of(config))
    assert_apart(*engines)


def test_llama_4s_tuning_counts_where_it_is_overridden(configure, tiny_model):
    kind, changes = MIXTURES["Llama 4"]
    model = tiny_model(kind, **changes)

    def tuned(value):
        override = {"attn_temperature_tuning": value}
        return spaces_of(configure(model, override_generation_config=override))

    assert tuned(changes["attn_temperature_tuning"]) == spaces_of(configure(model))
    assert_apart(tuned(True), tuned(False))


def test_a_corrected_model_misses_what_was_stored_without_the_correction(configure):
    from hpu_attn.vllm_plugin.versions.corrections import note_correction

    config = configure()
    before = spaces_of(config)
    note_correction(config.model_config, "rotary")
    assert_apart(before, spaces_of(config))


def test_fp8_weights_count_by_how_they_are_rounded(configure, tiny_model, tmp_path, monkeypatch):
    in_blocks = copytree(tiny_model(), tmp_path / "blocks")
    described = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [16, 16],
    }
    fields = json.loads((in_blocks / "config.json").read_text())
    (in_blocks / "config.json").write_text(json.dumps(fields | {"quantization_config": described}))

    def spaces(profile="gaudi3", by_channel="auto", **arguments):
        monkeypatch.setenv("VLLM_HPU_FORCE_CHANNEL_FP8", by_channel)
        monkeypatch.setenv("HPU_ATTN_PROFILE", profile)
        return spaces_of(configure(block_size=8, **arguments))

    plain, converted = spaces(), spaces(quantization="fp8")
    assert spaces("gaudi2", "false") == plain
    assert spaces(by_channel="true", quantization="fp8") == converted
    assert_apart(plain, converted, spaces("gaudi2", quantization="fp8"))
    kept = spaces(model=str(in_blocks))
    assert spaces(by_channel="false", model=str(in_blocks)) == kept
    assert_apart(kept, spaces(by_channel="true", model=str(in_blocks)))


def test_scales_that_start_up_chose_count(configure):
    config = configure(kv_cache_dtype="fp8")
    scales = [{}, {"a": (4.0, 1.0)}, {"a": (1.0, 4.0)}, {"b": (4.0, 1.0)}]
    assert_apart(*(spaces_of(config, kv_scales=chosen) for chosen in scales))


def test_a_card_shares_no_key_with_the_cpu_or_the_first_releases(configure):
    from hpu_attn.vllm_plugin.platform import DEVICE

    config = configure()
    on_cpu = spaces_of(config)
    with patch.object(type(DEVICE.ops), "hpu", object()):
        assert_apart(on_cpu, spaces_of(config))


def test_a_cards_level_of_precision_counts(configure, tiny_model):
    llama = configure(dtype="bfloat16")
    qwen = configure(tiny_model("qwen2"), dtype="bfloat16")
    stored = {"llama": spaces_of(llama), "qwen": spaces_of(qwen)}
    with patch("hpu_attn.vllm_plugin.connector.identity._has_levels", return_value=True):
        default, *higher = (spaces_of(llama, precision=level) for level in Precision)
        assert default == stored["llama"]
        assert_apart(default, *higher)
        assert_apart(stored["qwen"], *(spaces_of(qwen, precision=level) for level in Precision))


def test_a_library_that_may_compute_otherwise_counts(configure, monkeypatch):
    def spaces_with(config, **versions):
        with patch("hpu_attn.vllm_plugin.connector.code.version") as installed:
            installed.side_effect = lambda name: versions.get(name) or version(name)
            return spaces_of(config)

    config = configure()
    usual = spaces_of(config)
    for tested in ("0.26.0", "0.27.1+empty", "0.30.0", "0.35.0", "0.36.0"):
        assert spaces_with(config, vllm=tested, transformers="5.99.0") == usual
    assert_apart(usual, spaces_with(config, vllm="0.27.2"), spaces_with(config, vllm="0.37.0"))
    config = configure(model_impl="transformers")
    assert_apart(*(spaces_with(config, transformers=x) for x in ("5.14.1", "5.16.1")))
    monkeypatch.setenv("HPU_ATTN_ALLOW_UNVERIFIED_MODEL", "true")
    config = configure()
    assert_apart(usual, *(spaces_with(config, vllm=x) for x in ("0.26.0", "0.27.1")))
