"""FP8 checkpoints through vLLM, against transformers with the same weights and rounding."""

import json
from pathlib import Path

import pytest
import torch

from hpu_attn.config.errors import InputError
from tests.engines import GRAPHS_ON_DEMAND, vllm_metric
from tests.fp8_oracle import CT, FP8, QWEN3_MOE, Checkpoint, Format
from tests.mixtures import MIXTURES, save_mixture
from tests.models import random_prompts

PROMPTS = random_prompts([1, 9, 20, 5], shared=9)
TIGHT = {"max_model_len": 40, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 8}
GAUDI_2 = {"HPU_ATTN_PROFILE": "gaudi2"}
BY_CHANNEL = {"VLLM_HPU_FORCE_CHANNEL_FP8": "true"}  # On the CPU the blocks are otherwise kept.
_MLP = tuple(f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up"))
_FEW = {"HPU_ATTN_DECODE_GRAPHS": "1", "HPU_ATTN_PROMPT_GRAPHS": "1", "VLLM_CONTIGUOUS_PA": "false"}
CASES = {
    "tensor-static-kv": (Format("fp8", "tensor", "static", kv=True, ignore=_MLP), "qwen2", {}),
    "tensor-dynamic-joined-on-disk": (Format("fp8", "tensor"), "phi3", GAUDI_2),
    "block": (Format("fp8", "block"), "llama", GAUDI_2 | BY_CHANNEL),
    "block-kept": (Format(CT, "block"), "qwen2", {}),
    "channel-static-kv": (Format(CT, "channel", "static", kv=True), "llama", GAUDI_2),
    "channel-dynamic-graphs": (Format(CT, ignore=_MLP), "llama", GRAPHS_ON_DEMAND | _FEW),
    "weights-only": (Format(CT, inputs=None), "llama", {}),
    "converted": (Format(None), "qwen2", GAUDI_2),
}


def checkpoint_for(home, form, flags, kind, **others):
    maximum = 240 if flags.items() >= GAUDI_2.items() else 448
    keeps_blocks = not flags.items() >= BY_CHANNEL.items()
    return Checkpoint(home, form, kind, maximum=maximum, keeps_blocks=keeps_blocks, **others)


def check_under_pressure(running, checkpoint):
    checkpoint.check(running, PROMPTS, 10)
    assert vllm_metric(running, "vllm:num_preemptions") > 0
    assert vllm_metric(running, "vllm:prefix_cache_hits") > 0


def model_of(running):
    return running.llm.llm_engine.model_executor.driver_worker.worker.model


@pytest.mark.parametrize("case", CASES)
def test_each_format_matches_transformers_and_stays_in_fp8(engine, tmp_path, case):
    from hpu_attn.vllm_plugin.layers.linears import dense_weight

    form, kind, flags = CASES[case]
    checkpoint = checkpoint_for(tmp_path, form, flags, kind)
    with engine(checkpoint.folder, flags, **TIGHT, **checkpoint.arguments) as running:
        check_under_pressure(running, checkpoint)
        model = model_of(running).module
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight") and not (form.ignore and "1.mlp.gate_up" in name):
            assert weight.dtype == FP8
            assert weight.float().abs().max() == (
                (224 if form.method and form.weights != "block" else 240)
                if flags.items() >= GAUDI_2.items()
                else 448
            )
    name = "model.layers.0.self_attn.o_proj"
    expected = checkpoint.served[f"{name}.weight"]
    torch.testing.assert_close(dense_weight(model.get_submodule(name)), expected)


_MIXTRAL = {"kind": "mixtral"} | MIXTURES["Mixtral"][1]
_DEEPSEEK = {"kind": "deepseek_v3"} | MIXTURES["DeepSeek V3"][1] | {"num_hidden_layers": 2}
_DEEPSEEK |= {"moe_intermediate_size": 32, "q_lora_rank": 32, "kv_lora_rank": 32}
EXPERT_CASES = {
    "tensor-static": (Format("fp8", "tensor", "static"), _MIXTRAL, GAUDI_2),
    "channel-dynamic": (Format(CT), QWEN3_MOE, {}),
    "block-mla": (Format("fp8", "block"), _DEEPSEEK, GAUDI_2 | BY_CHANNEL),
    "block-kept": (Format(CT, "block"), QWEN3_MOE, {}),
    "converted": (Format(None), QWEN3_MOE, {}),
}


@pytest.mark.parametrize("case", EXPERT_CASES)
def test_experts_match_transformers_and_stay_in_fp8(engine, tmp_path, case):
    form, config, flags = EXPERT_CASES[case]
    checkpoint = checkpoint_for(tmp_path, form, flags, **config)
    with engine(checkpoint.folder, flags, **TIGHT, **checkpoint.arguments) as running:
        check_under_pressure(running, checkpoint)
        weights = model_of(running).module.named_parameters()
    assert {x.dtype for name, x in weights if name.endswith(("w13_weight", "w2_weight"))} == {FP8}


@pytest.mark.parametrize("method", ["fp8", CT])
def test_a_latent_cache_takes_the_scale_of_the_keys(engine, tmp_path, method):
    checkpoint = Checkpoint(tmp_path, Format(method, "tensor", kv=True), **_DEEPSEEK)
    with engine(checkpoint.folder, **checkpoint.arguments) as running:
        scales = [layer.cache.key_scale for layer in model_of(running).layers.values()]
    assert scales == pytest.approx([key.item() for key, _ in checkpoint.kv_scales])


def test_two_ranks_convert_their_own_experts(engine, tmp_path):
    """One rank has all of its experts before the checkpoint's layer ends."""
    checkpoint = Checkpoint(tmp_path, Format(None), ranks=2, expert_ranks=1, **QWEN3_MOE)
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with engine(checkpoint.folder, **TIGHT, **ranks, **checkpoint.arguments) as running:
        check_under_pressure(running, checkpoint)


def test_a_checkpoint_of_fp8_experts_with_biases_is_refused(engine, tmp_path):
    model = save_mixture(tmp_path, "gpt-oss")
    described = {"quantization_config": Format("fp8").described()}
    with pytest.raises(InputError, match="with biases"), engine(model, hf_overrides=described):
        pass


def test_two_ranks_round_the_norm_in_the_fused_all_reduce(engine, tmp_path):
    form = Format("fp8", "tensor", "static", kv=True)
    checkpoint = checkpoint_for(tmp_path, form, GAUDI_2, "qwen2", ranks=2)
    arguments = TIGHT | checkpoint.arguments | {"tensor_parallel_size": 2}
    with engine(checkpoint.folder, GAUDI_2, **arguments) as running:
        check_under_pressure(running, checkpoint)
        # All but the last, whose norm the LM head reads.
        assert [report["fp8_all_reduces"] for report in running.reports()] == [3, 3]


def test_blocks_may_be_taller_than_the_matrices_that_vllm_joins(engine, tmp_path):
    checkpoint = Checkpoint(tmp_path, Format("fp8", "block", block=(64, 64)), keeps_blocks=True)
    with engine(checkpoint.folder) as running:
        checkpoint.check(running, PROMPTS[:2], 3)


def test_a_share_that_cuts_blocks_is_refused():
    from hpu_attn.vllm_plugin.layers.fp8_scheme import Scheme

    scheme = Scheme(False, "dynamic", stored_block_width=128, maximum=448, keeps_blocks=True)
    scheme.check_share("o_proj", 256, "fewer ranks")
    with pytest.raises(InputError, match=r"192 columns of o_proj.*blocks of 128. Use fewer ranks"):
        scheme.check_share("o_proj", 192, "fewer ranks")


def changed(part, **changes):
    described = Format(CT, kv=True).described()
    owner = described if part == "kv_cache_scheme" else described["config_groups"]["group_0"]
    owner[part] = owner.get(part, {}) | changes
    return described


@pytest.mark.parametrize(
    ("described", "named"),
    [
        (changed("weights", type="int"), "int8 weights"),
        (changed("weights", num_bits=4), "float4 weights"),
        (changed("weights", strategy="group"), "weights scaled by group"),
        (changed("input_activations", type="int"), "int8 activations"),
        (changed("input_activations", symmetric=False), "asymmetric activations"),
        (changed("input_activations", dynamic=False), "activations scaled by token"),
        (changed("output_activations", type="float"), "quantized outputs"),
        (changed("kv_cache_scheme", strategy="attn_head"), "KV cache scaled by attn_head"),
        (Format(CT).described() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (Format(CT).described() | {"sparsity_config": {"targets": ["Linear"]}}, "sparsity"),
        (Format("fp8").described() | {"fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "torchao"}, "torchao"),
    ],
)
def test_other_quantizations_are_refused_by_name(engine, tiny_model, tmp_path, described, named):
    config = json.loads(Path(tiny_model(), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    with pytest.raises(InputError, match=rf"{named}\).*--quantization fp8"), engine(str(tmp_path)):
        pass


def test_a_first_gaudi_is_refused(engine, tiny_model):
    with (
        pytest.raises(InputError, match="gaudi1 profile has no FP8"),
        engine(tiny_model(), {"HPU_ATTN_PROFILE": "gaudi1"}, quantization="fp8"),
    ):
        pass
