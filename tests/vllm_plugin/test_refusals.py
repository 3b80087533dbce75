"""A model that cannot be served is refused at start-up, by its name and with a way out."""

import logging
import re
import sys
from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions import since
from tests.engines import check_greedy
from tests.families import FAMILIES
from tests.models import random_prompts
from tests.pool.pooled import pool


def configure(folder, **arguments):
    from vllm import EngineArgs

    return EngineArgs(str(folder), skip_tokenizer_init=True, **arguments).create_engine_config()


def save_config(folder, kind, architecture, **changes):
    from transformers import AutoConfig

    AutoConfig.for_model(kind, architectures=[architecture], **changes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "architecture", "message"),
    [
        ("deepseek_v32", "DeepseekV32ForCausalLM", "sparse MLA"),
        ("whisper", "WhisperForConditionalGeneration", "multimodal"),
        ("llava", "LlavaForConditionalGeneration", "multimodal"),
        ("modernbert", "ModernBertModel", ""),
        ("mamba2", "Mamba2ForCausalLM", "state-space"),
    ],
)
def test_a_missing_kind_of_model_is_refused(tmp_path, monkeypatch, kind, architecture, message):
    from transformers import DeepseekV3Config

    # To read V3.2, vLLM renames this class's type for the whole process. Later tests need it back.
    monkeypatch.setattr(DeepseekV3Config, "model_type", "deepseek_v3")
    with pytest.raises(
        InputError, match=f"not support.*{message}.*{architecture}.*(Serve a|lists)"
    ):
        configure(save_config(tmp_path, kind, architecture))


def test_windowed_layers_need_a_window_unless_windows_are_off(tmp_path):
    """transformers sets this family's window to 0 unless `use_sliding_window` is true."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    with pytest.raises(InputError, match="sliding_attention, but a sliding_window of 0"):
        configure(save_config(tmp_path, "qwen2_moe", "Qwen2MoeForCausalLM", **layers))
    configure(save_config(tmp_path, "gemma2", "Gemma2ForCausalLM"), disable_sliding_window=True)


@pytest.mark.parametrize("layer_type", ["sliding_attention", "full_attention"])
def test_a_partial_rotation_that_transformers_ignores_in_gemma_4_is_refused(tmp_path, layer_type):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    ropes = {"sliding_attention": rope, "full_attention": rope}
    configure(save_config(tmp_path, "gemma4_text", "Gemma4ForCausalLM", rope_parameters=ropes))
    ropes[layer_type] = rope | {"partial_rotary_factor": 0.25}
    with pytest.raises(InputError, match=r"partial_rotary_factor=0\.25"):
        configure(save_config(tmp_path, "gemma4_text", "Gemma4ForCausalLM", rope_parameters=ropes))


def test_a_package_that_a_models_code_lacks_is_named(tmp_path, monkeypatch):
    from vllm import ModelRegistry

    (tmp_path / "needy_model.py").write_text("import torchvision")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    ModelRegistry.register_model("NeedyForCausalLM", "needy_model:NeedyForCausalLM")
    with pytest.raises(InputError, match=r"NeedyForCausalLM .*torchvision.* Install"):
        configure(save_config(tmp_path, "llama", "NeedyForCausalLM"))


def test_no_install_is_advised_for_a_family_that_is_not_served(tmp_path):
    with pytest.raises(InputError, match=r"Glm4vFor") as refusal:
        configure(save_config(tmp_path, "glm4v", "Glm4vForConditionalGeneration"))
    assert not re.search("torchvision|Install|--model-impl", str(refusal.value))


def test_sizes_by_layer_are_refused_where_the_code_has_one_size(engine, tiny_model):
    model = tiny_model()
    by_layer = {"hf_overrides": {"per_layer_config": {1: {"head_dim": 64}}}}
    message = r"^LlamaForCausalLM .*head_dim" if since("0.30") else r"Install 'transformers<5\.15'"
    with pytest.raises(InputError, match=message), engine(model, **by_layer):
        pass


@pytest.mark.parametrize(
    "arguments",
    [
        {"quantization": "inc"},
        {"quantization": "inc", "kv_cache_dtype": "fp8_inc"},
        {"hf_overrides": {"quantization_config": {"quant_method": "quark"}}},
    ],
)
def test_quantized_weights_are_refused_with_the_way_out(tiny_model, monkeypatch, arguments):
    monkeypatch.setenv("HPU_ATTN_DEVICE", "cpu")  # The advice depends on it.
    with pytest.raises(InputError, match=r"LlamaFor.*--quantization fp8.*--kv-cache-dtype fp8"):
        configure(tiny_model(), **arguments)


def twice(forward):
    return lambda *args, **kwargs: (forward(*args, **kwargs), forward(*args, **kwargs))[1]


@pytest.mark.parametrize(
    ("target", "change", "message"),
    [
        (
            "LlamaMLP.forward",
            lambda _: lambda self, x: torch.ops._C.a_gpu_kernel(x),
            "a_gpu_kernel",
        ),
        ("LlamaAttention.forward", twice, r"calls model\.layers\.0\.self_attn\.attn twice"),
        (
            "LlamaAttention.forward",
            lambda _: lambda self, positions, hidden_states: self.attn(*[hidden_states] * 3),
            "one query, key and value for each token",
        ),
        (
            "LlamaForCausalLM.compute_logits",
            lambda logits: lambda *args: logits(*args)[:, :100],
            r"logits of shape \[2, 100\], where \[2, 256\]",
        ),
    ],
    ids=["missing kernel", "attends twice", "other heads", "other vocabulary"],
)
def test_a_model_that_would_fail_in_its_first_step_is_refused(
    engine, tiny_model, monkeypatch, target, change, message
):
    from vllm.model_executor.models import llama

    kind, method = target.split(".")
    owner = getattr(llama, kind)
    monkeypatch.setattr(owner, method, change(getattr(owner, method)))
    with pytest.raises(InputError, match=f"^LlamaForCausalLM .*{message}"), engine(tiny_model()):
        pass


def test_a_scaling_of_logits_that_vllm_would_ignore_is_refused(engine, tiny_model):
    with (
        pytest.raises(InputError, match=r"^GraniteForCausalLM .*logits_scaling.*--model-impl vllm"),
        engine(tiny_model("granite", logits_scaling=2.0), model_impl="transformers"),
    ):
        pass


def test_a_pool_never_takes_different_ranks_for_copies(engine, tiny_model, tmp_path):
    kind, changes = FAMILIES["Gemma 4"]
    model = tiny_model(
        kind, **changes | {"num_key_value_heads": 1, "num_global_key_value_heads": 2}
    )
    arguments = pool(tmp_path / "pool") | {"tensor_parallel_size": 2}
    if since("0.30"):  # Its configuration names the most heads that any layer has.
        with engine(model, enable_prefix_caching=False, **arguments) as running:
            for _ in range(2):
                check_greedy(running, model, random_prompts([30]))
            assert running.pool_counters()["hit_blocks"] > 0
        return
    with (
        closing(logging.FileHandler(tmp_path / "log")) as workers_log,
        patch.object(logging.getLogger("vllm"), "handlers", [workers_log]),
        pytest.raises(RuntimeError, match="initialization failed"),
        engine(model, **arguments),
    ):
        pass
    assert "Gemma4ForCausalLM has up to 2 KV heads" in (tmp_path / "log").read_text()
