"""FP8 checkpoints with the names and shapes that their publishers use, and faulty ones."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_attn.config.errors import InputError
from scripts.sweep.fp8 import BY_BLOCK, BY_CHANNEL, WEIGHTS, quantize
from scripts.sweep.tiny import Family
from scripts.sweep.trial import hold
from tests.engines import greedy
from tests.fp8_oracle import CT, FP8, QWEN3_MOE, Checkpoint, Format
from tests.mixtures import MIXTURES, save_mixture
from tests.models import random_prompts, save_tiny_model
from tests.multimodal import MINISTRAL_ROPE, in_mistrals_format, rewrite_config

PROMPTS = random_prompts([3, 36])
STATIC = Format("fp8", "tensor", "static")


def rewrite_tensors(folder, change):
    file = Path(folder, WEIGHTS)
    save_file({name: x.clone() for name, x in change(load_file(file)).items()}, file)


def rename(folder, replacements):
    def renamed(name):
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        return name

    rewrite_tensors(folder, lambda tensors: {renamed(name): x for name, x in tensors.items()})


def lose(folder, name):
    def without_it(tensors):
        del tensors[name]
        return tensors

    rewrite_tensors(folder, without_it)


def describe(folder, described):
    rewrite_config(folder, lambda config: config | {"quantization_config": described})


def as_devstral(folder):
    rename(folder, {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"})
    described = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    unquantized = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    describe(folder, described | {"dequantize": False, "modules_to_not_convert": unquantized})


def as_ministral(folder):
    def with_a_tower(text):
        whole = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
        return whole | {"quantization_config": text.pop("quantization_config"), "text_config": text}

    as_devstral(folder)
    rename(folder, {"^": "language_model."})
    rewrite_tensors(folder, lambda tensors: tensors | {"vision_tower.ln_pre.weight": torch.ones(4)})
    rewrite_config(folder, with_a_tower)


def as_mistrals_own(folder):
    from transformers import Ministral3Config

    rename(folder, {"weight_scale": "qscale_weight", "input_scale": "qscale_act"})
    text = Ministral3Config.from_json_file(Path(folder, "config.json"))
    original = MINISTRAL_ROPE["original_max_position_embeddings"]
    yarn = {"factor": MINISTRAL_ROPE["factor"], "apply_scale": False, "beta": 32, "alpha": 1}
    params = {
        "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
        "yarn": yarn | {"original_max_position_embeddings": original},
        "llama_4_scaling": {"original_max_position_embeddings": original, "beta": 0.1},
    }
    in_mistrals_format(folder, load_file(Path(folder, WEIGHTS)), text, **params)


@pytest.mark.parametrize("publish", [as_devstral, as_ministral, as_mistrals_own])
def test_mistrals_checkpoints_match_transformers(engine, tmp_path, publish):
    sizes = {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE}
    checkpoint = Checkpoint(tmp_path, STATIC, "ministral3", **sizes)
    publish(checkpoint.folder)
    with engine(checkpoint.folder, language_model_only=True) as running:
        checkpoint.check(running, PROMPTS, 3)


def test_nvidias_checkpoints_match_transformers(engine, tmp_path):
    checkpoint = Checkpoint(tmp_path, Format("fp8", "tensor", "static", kv=True))
    rename(checkpoint.folder, {r"([kv])_scale": r"\1_proj.\1_scale"})
    describe(checkpoint.folder, None)
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    described = {"producer": {"name": "modelopt"}, "quantization": settings}
    Path(checkpoint.folder, "hf_quant_config.json").write_text(json.dumps(described))
    with engine(checkpoint.folder, quantization="modelopt", **checkpoint.arguments) as running:
        checkpoint.check(running, PROMPTS, 3)


def test_metas_checkpoints_match_transformers(engine, tmp_path):
    attention = [f"model.layers.{n}.self_attn.{part}_proj" for n in (0, 1) for part in "qkvo"]
    checkpoint = Checkpoint(tmp_path, Format(CT, ignore=tuple(attention)))
    described = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    describe(checkpoint.folder, described | {"modules_to_not_convert": attention})
    with engine(checkpoint.folder) as running:
        checkpoint.check(running, PROMPTS, 3)


def test_granites_stacked_experts_with_dynamic_activations_are_served(engine, tmp_path):
    kind, config = MIXTURES["Granite MoE"]
    checkpoint = Checkpoint(tmp_path, Format(CT), kind, **config)
    stored = load_file(Path(checkpoint.folder, WEIGHTS))
    assert stored["model.layers.0.block_sparse_moe.input_linear.weight_scale"].shape == (6, 192, 1)
    with engine(checkpoint.folder) as running:
        checkpoint.check(running, PROMPTS, 3)


def test_stacked_experts_with_a_scale_for_each_matrix_are_served(engine, tmp_path):
    """That is how transformers holds them."""

    def stacked(tensors):
        for experts in (f"model.layers.{layer}.mlp.experts" for layer in (0, 1)):
            taken = {
                f"{part}.{role}": torch.stack(
                    [tensors.pop(f"{experts}.{n}.{part}_proj.{role}") for n in range(4)]
                )
                for part in ("gate", "up", "down")
                for role in ("weight", "weight_scale", "input_scale")
            }
            weights = taken["gate.weight"], taken["up.weight"]
            scales = taken["gate.weight_scale"], taken["up.weight_scale"]
            tensors[f"{experts}.gate_up_proj"] = torch.cat(weights, 1)
            tensors[f"{experts}.gate_up_proj_scale_inv"] = torch.stack(scales, 1).view(4, 2, 1)
            tensors[f"{experts}.gate_up_proj_activation_scale"] = taken["gate.input_scale"]
            tensors[f"{experts}.down_proj"] = taken["down.weight"]
            tensors[f"{experts}.down_proj_scale_inv"] = taken["down.weight_scale"].view(4, 1, 1)
            tensors[f"{experts}.down_proj_activation_scale"] = taken["down.input_scale"]
        return tensors

    checkpoint = Checkpoint(tmp_path, STATIC, **QWEN3_MOE)
    rewrite_tensors(checkpoint.folder, stacked)
    with engine(checkpoint.folder) as running:
        checkpoint.check(running, PROMPTS, 3)


def quantized(home, model_type, layout, also=(), **changes):
    """Gives the folder in FP8, and transformers' model with the same weights."""
    family = Family(model_type)
    settings = family.settings()
    settings.get("text_config", settings).update(changes)
    stored, dequantized = quantize(family.save(home / "plain", settings), home, layout, also)
    return stored, family.load(dequantized)


def assert_served(folder, oracle):
    outcome = hold(folder, oracle, language_model_only=True)
    assert outcome.verdict == "served", outcome.detail


def test_qwens_transposed_experts_are_served_with_scales_from_an_earlier_file(tmp_path):
    folder, oracle = quantized(tmp_path, "qwen3_vl_moe", BY_BLOCK)
    tensors = load_file(Path(folder, WEIGHTS))
    experts = "model.language_model.layers.0.mlp.experts"
    assert tensors[f"{experts}.gate_up_proj"].shape == (8, 64, 48)
    assert tensors[f"{experts}.gate_up_proj_scale_inv"].shape == (8, 3, 6)
    scales = {name: tensors.pop(name) for name in [*tensors] if name.endswith("_scale_inv")}
    save_file(scales, Path(folder, "model-00001-of-00002.safetensors"))
    save_file(tensors, Path(folder, "model-00002-of-00002.safetensors"))
    Path(folder, WEIGHTS).unlink()
    assert_served(folder, oracle)


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_neox"])
def test_scales_by_block_follow_the_rows_that_vllm_reorders(tmp_path, model_type):
    assert_served(*quantized(tmp_path, model_type, BY_BLOCK))


def test_a_router_and_an_lm_head_in_fp8_are_widened(tmp_path):
    also = ("gate.weight", "lm_head.weight")
    assert_served(*quantized(tmp_path, "mixtral", BY_CHANNEL, also))


def test_experts_that_vllm_builds_unquantized_are_widened(tmp_path):
    assert_served(*quantized(tmp_path, "flex_olmo", BY_BLOCK))


def test_unquantized_layers_that_the_configuration_does_not_list_are_served(tmp_path):
    folder, oracle = quantized(tmp_path, "qwen3_moe", BY_BLOCK)
    dequantized = load_file(tmp_path / "dequantized" / WEIGHTS)

    def with_one_plain_layer(tensors):
        kept = {name: x for name, x in tensors.items() if ".layers.1." not in name}
        return dequantized | kept

    rewrite_tensors(folder, with_one_plain_layer)
    assert_served(folder, oracle)


def assert_refused(engine, folder, message, **arguments):
    with pytest.raises(InputError, match=re.escape(message)), engine(folder, **arguments):
        pass


@pytest.mark.parametrize(
    "lost",
    [
        "self_attn.k_proj.weight",
        "self_attn.k_proj.weight_scale_inv",
        "self_attn.o_proj.activation_scale",
        "mlp.experts.2.up_proj.weight_scale_inv",
        "mlp.experts.2.gate_proj.activation_scale",
    ],
)
def test_a_missing_tensor_is_named_as_in_the_checkpoint(engine, tmp_path, lost):
    folder = Checkpoint(tmp_path, STATIC, **QWEN3_MOE).folder
    as_devstral(folder)
    lose(folder, f"model.layers.1.{lost}")
    assert_refused(engine, folder, f"lacks model.layers.1.{lost}.")


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("input_layernorm.weight", "input_layernorm.weight."),
        ("self_attn.o_proj.weight", "self_attn.o_proj.weight."),
        ("self_attn.k_proj.weight", "self_attn.k_proj.weight."),
        ("mlp.experts.2.down_proj.weight", "mlp.experts.2 (its down weight)."),
    ],
)
def test_a_missing_tensor_is_named_under_conversion(engine, tmp_path, lost, named):
    folder = save_tiny_model(tmp_path, **QWEN3_MOE)
    lose(folder, f"model.layers.1.{lost}")
    assert_refused(engine, folder, f"lacks model.layers.1.{named}", quantization="fp8")


GATE = "model.layers.0.mlp.gate_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(96, 64)}, f"{GATE}.input_scale, but the weight that it scales is"),
        ({"weight_scale": torch.ones(6, 4)}, f"{GATE}.weight_scale has the shape [6, 4]"),
        ({"weight_scale": torch.tensor(torch.inf)}, f"{GATE}.weight_scale does not consist of"),
        ({"input_scale": torch.ones(64)}, f"{GATE}.input_scale has the shape [64]"),
        (
            {"weight": torch.ones(96, 64), "weight_scale": None, "input_scale": None},
            "only some of the matrices of model.layers.0.mlp.gate_up_proj in FP8",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused(engine, tmp_path, changes, message):
    def changed(tensors):
        assert tensors[f"{GATE}.weight"].dtype == FP8
        tensors |= {f"{GATE}.{name}": x for name, x in changes.items()}
        return {name: x for name, x in tensors.items() if x is not None}

    folder = Checkpoint(tmp_path, STATIC).folder
    rewrite_tensors(folder, changed)
    assert_refused(engine, folder, message)


@pytest.mark.parametrize(
    ("family", "profile", "converts"),
    [("Mixtral", "gaudi2", True), ("gpt-oss", "cpu", True), ("Mixtral", "gaudi1", False)],
)
def test_a_refusal_advises_only_what_starts(engine, tmp_path, family, profile, converts):
    model, flags = save_mixture(tmp_path, family), {"HPU_ATTN_PROFILE": profile}
    described = {"quantization_config": {"quant_method": "quark"}}
    with pytest.raises(InputError) as refusal, engine(model, flags, hf_overrides=described):
        pass
    advice = str(refusal.value).partition("Serve an unquantized checkpoint")[2]
    assert advice
    assert ("--quantization fp8" in advice) == ("docs/models.md" in advice) == converts
    advised = {
        flag.replace("-", "_"): value for flag, value in re.findall(r"--([\w-]+) (\w+)", advice)
    }
    with engine(model, flags, **advised) as running:
        assert len(greedy(running, PROMPTS[:1], 2)[0]) == 2
