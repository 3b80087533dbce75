"""A sample of `python -m scripts.sweep`, and the faults that it has found."""

import random
import re

import pytest

from hpu_attn.vllm_plugin.translation.families import VERIFIED
from hpu_attn.vllm_plugin.versions import since
from scripts.sweep.family import sweep
from scripts.sweep.page import PAGE
from scripts.sweep.tiny import Family

SERVED = re.findall(r"^\| `(\S+)` \| \d+ \|", PAGE.read_text(), re.MULTILINE)
BEFORE_0_30 = ["mpt", "hunyuan_v1_moe"]


def named(*names):
    return lambda variants: [variant for variant in variants if variant.name in names]


def test_the_models_page_lists_the_families_that_are_served():
    listed = {Family(name).architecture for name in (*SERVED, *BEFORE_0_30)}
    other_names = {"MPTForCausalLM", "PixtralForConditionalGeneration"}
    assert listed == VERIFIED - other_names


def test_no_architecture_that_the_page_calls_unserved_is_among_the_served():
    section = PAGE.read_text().split("## What other models still need")[1].split("\n## ")[0]
    architectures = set(re.findall(r"\| `(\w+)` \|", section))
    assert architectures & VERIFIED == {"HunYuanMoEV1ForCausalLM"}  # It is served before 0.30.


@pytest.mark.parametrize("model_type", random.Random(0).sample(SERVED, 10))
def test_a_sample_of_variants_matches_transformers_or_is_refused(model_type):
    draw = random.Random(model_type)
    result = sweep(Family(model_type), lambda variants: draw.sample(variants, 4))
    assert result.base.verdict == "served", result.base
    assert not result.faults()


@pytest.mark.parametrize(
    ("model_type", "variants"),
    [
        ("llama", ["yarn, attention_factor", "yarn, mscale_all_dim", "dynamic", "longrope"]),
        ("phi3", ["longrope", "longrope, attention_factor"]),
        ("deepseek_v3", ["rope_interleave=False", "rms_norm_eps=0.3"]),
        ("deepseek_v2", ["topk_method=greedy", "yarn, mscale_all_dim"]),
        ("qwen2", [f"use_sliding_window=True, max_window_layers={n}" for n in (0, 2)]),
        ("gemma2", ["layer_types=['full_attention', 'full_attention']"]),
        ("smollm3", []),  # No layer uses its window.
        ("afmoe", ["rope_theta"]),
        ("laguna", []),  # Its router's bias is not zero.
        ("mellum", []),  # It has a window.
        ("apertus", []),  # Its activation has weights.
    ],
)
def test_what_vllm_alone_gets_wrong_matches_transformers(model_type, variants):
    names = [name if "=" in name else f"rope_parameters: {name}" for name in variants]
    result = sweep(Family(model_type), named(*names))
    assert result.base.verdict == "served", result.base
    verdicts = {name: outcome.verdict for name, outcome in result.variants.items()}
    assert verdicts == dict.fromkeys(names, "served"), result.variants


@pytest.mark.parametrize(
    ("model_type", "variant", "cause"),
    [
        ("gpt2", "scale_attn_weights=False", "scale_attn_weights=False"),
        ("qwen3", "attention_bias=True", "attention_bias=True.*--model-impl transformers"),
        ("mixtral", "hidden_act=gelu", "hidden_act=gelu"),
        ("deepseek_v3", "rope_parameters: yarn, attention_factor", "attention_factor=1.5"),
        ("llama", "is_causal=False", "not causal"),
    ],
)
def test_a_field_that_vllm_would_ignore_is_refused_by_name(model_type, variant, cause):
    """The sweep also follows the advice, and calls the outcome a failure if that does not work."""
    outcome = sweep(Family(model_type), named(variant)).variants[variant]
    assert outcome.verdict == "refused", outcome
    assert re.search(cause, outcome.detail)


def test_two_partial_rotary_factors_are_refused_where_the_libraries_pick_different_ones():
    variant = "rope_parameters: partial_rotary_factor"
    outcome = sweep(Family("glm4"), named(variant)).variants[variant]
    if since("0.36"):
        assert outcome.verdict == "served", outcome
    else:
        assert outcome.verdict == "refused", outcome
        assert "is 0.5, but 0.75" in outcome.detail


def test_an_unverified_family_is_refused_unless_the_flag_is_set(monkeypatch):
    """vLLM's code for this one starts, and the sweep finds it wrong."""
    family = Family("gemma3n_text")
    refused = sweep(family).base
    assert refused.verdict == "refused"
    assert re.match("Gemma3nForCausalLM .*HPU_ATTN_ALLOW_UNVERIFIED_MODEL", refused.detail)
    monkeypatch.setenv("HPU_ATTN_ALLOW_UNVERIFIED_MODEL", "true")
    assert sweep(family).base.verdict == "wrong"
