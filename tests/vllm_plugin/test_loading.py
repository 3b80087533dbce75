"""A checkpoint that lacks a tensor is refused, with the tensor's name, as is a wrongly tied one."""

import random
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.versions import since
from scripts.sweep.tiny import Family
from tests.engines import check_prompt_logprobs

LIMITS = {"max_model_len": 32}


def weights_of(model):
    return load_file(Path(model, "model.safetensors"))


def remove(model, prefix):
    weights = weights_of(model)
    kept = {name: weight.clone() for name, weight in weights.items() if not name.startswith(prefix)}
    assert len(kept) < len(weights)
    save_file(kept, Path(model, "model.safetensors"), {"format": "pt"})


@pytest.mark.parametrize("arguments", [{}, {"model_impl": "transformers"}, {"quantization": "fp8"}])
@pytest.mark.parametrize(
    "name",
    [
        "lm_head.weight",
        "model.layers.1.mlp.down_proj.weight",
        "model.layers.0.self_attn.k_proj.weight",
        "model.layers.1.input_layernorm.weight",
    ],
)
def test_the_missing_tensor_is_named_and_no_other(engine, tmp_path, name, arguments):
    model = Family("llama").save(tmp_path)
    remove(model, name)
    with (
        pytest.raises(InputError, match=rf"^LlamaForCausalLM .* lacks {re.escape(name)}\. "),
        engine(model, **LIMITS, **arguments),
    ):
        pass


@pytest.mark.parametrize(
    ("part", "named"), [("", "gate or up weight.*experts.5 .its down"), ("up_proj", "gate or up")]
)
def test_a_missing_expert_is_named(engine, tmp_path, part, named):
    model = Family("qwen3_moe").save(tmp_path)
    remove(model, f"model.layers.1.mlp.experts.5.{part}")
    with (
        pytest.raises(InputError, match=rf"lacks model.layers.1.mlp.experts.5 .its {named}"),
        engine(model, **LIMITS),
    ):
        pass


@pytest.mark.parametrize(
    "model_type", ["gpt2", "gpt_oss", "deepseek_v3", "gemma2", "opt", "laguna"]
)
def test_the_loss_of_each_of_a_sample_of_tensors_is_refused(engine, tmp_path, model_type):
    names = sorted(weights_of(Family(model_type).save(tmp_path)))
    for name in random.Random(model_type).sample(names, 4):
        model = Family(model_type).save(tmp_path)
        remove(model, name)
        with pytest.raises(InputError, match="Its checkpoint lacks"), engine(model, **LIMITS):
            pass


@pytest.mark.parametrize("change", [0, 0.1])
def test_a_tied_head_that_differs_from_the_embedding_is_not_dropped(engine, tmp_path, change):
    family = Family("llama")
    model = family.save(tmp_path, family.settings() | {"tie_word_embeddings": True})
    weights = {name: weight.clone() for name, weight in weights_of(model).items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1] += change  # as for a token that a fine-tune has added
    save_file(weights, Path(model, "model.safetensors"), {"format": "pt"})
    refused = pytest.raises(InputError, match=r"tie_word_embeddings.*LM head that differs")
    is_refused = change and not since("0.30")  # From there on vLLM unties such a head.
    with refused if is_refused else nullcontext(), engine(model, **LIMITS) as running:
        check_prompt_logprobs(running, model, [3, 255, 4])
