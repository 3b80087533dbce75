"""Four-bit checkpoints through vLLM, against transformers on the dequantized weights."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_attn.config.errors import InputError
from hpu_attn.cost.meter import Meter
from hpu_attn.ops import int4
from hpu_attn.vllm_plugin.layers.int4_checkpoint import Int4Reader
from tests.adapters import check_mixed_batch, save_adapter
from tests.engines import GRAPHS_ON_DEMAND, check_greedy, check_prompt_logprobs, greedy
from tests.four_bit import (
    CT,
    DENSE,
    EXPERTS,
    MXFP4,
    WEIGHTS,
    GptOssInFp8,
    Int4,
    check_bfloat16,
    save_int4,
    save_mxfp4,
)
from tests.images import check_images, picture, prompt_with, save_image_model
from tests.mixtures import save_mixture
from tests.models import random_prompts, save_tiny_model
from tests.pool.pooled import computed, pool

PROMPTS = random_prompts([24, 1], shared=16)
_MLA = {"kv_lora_rank": 32, "moe_intermediate_size": 32, "num_hidden_layers": 2}
_FEW = {"HPU_ATTN_DECODE_GRAPHS": "1", "HPU_ATTN_PROMPT_GRAPHS": "1", "VLLM_CONTIGUOUS_PA": "false"}


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("HPU_ATTN_DEVICE", "cpu")


@pytest.fixture(scope="module")
def awq(tmp_path_factory):
    home = tmp_path_factory.mktemp("awq")
    return save_int4(save_tiny_model(home / "plain", "qwen2", **DENSE), home, Int4("awq", 64))


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return save_mxfp4(tmp_path_factory.mktemp("mxfp4"))


def check(running, twins):
    check_prompt_logprobs(running, twins.dequantized, PROMPTS[0])
    check_greedy(running, twins.dequantized, PROMPTS, 4)


def parameters_of(running):
    model = running.llm.llm_engine.model_executor.driver_worker.worker.model
    return dict(model.module.named_parameters())


def changed_copy(folder, target, tensors=lambda tensors: tensors, **fields):
    """`fields` change the quantization_config."""
    config = json.loads(Path(folder, "config.json").read_text())
    config["quantization_config"] |= fields
    Path(target, "config.json").write_text(json.dumps(config))
    save_file(tensors(load_file(Path(folder, WEIGHTS))), Path(target, WEIGHTS))
    return str(target)


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        (Int4("gptq", 128), "llama"),  # The last group of a row is narrower.
        (Int4("gptq_v2", -1), "phi3"),  # Its projections are joined in the checkpoint.
        (Int4(CT, 32, symmetric=True), "gpt_neox"),  # vLLM reorders its rows.
    ],
    ids=str,
)
def test_each_int4_format_matches_transformers(engine, tmp_path, form, kind):
    changes = DENSE | ({"num_key_value_heads": 4} if kind == "gpt_neox" else {})
    twins = save_int4(save_tiny_model(tmp_path / "plain", kind, **changes), tmp_path, form)
    with engine(twins.stored) as running:
        check(running, twins)


@pytest.mark.parametrize(
    ("form", "family", "changes"),
    [
        (Int4("gptq", 32, symmetric=True), "DeepSeek V3", _MLA),
        (Int4(CT, 32), "Qwen3-MoE", EXPERTS),
    ],
    ids=["gptq", "compressed-tensors"],
)
def test_int4_experts_stay_packed_and_match_transformers(engine, tmp_path, form, family, changes):
    twins = save_int4(save_mixture(tmp_path / "plain", family, **changes), tmp_path, form)
    with engine(twins.stored) as running:
        check(running, twins)
        weights = parameters_of(running).items()
        matrices = [x for name, x in weights if name.endswith(("proj.weight", "_weight"))]
        assert {matrix.dtype for matrix in matrices} == {torch.uint8}


class HostMeter(Meter):
    def _hold(self, tensors):
        super()._hold([tensor for tensor in tensors if not tensor.is_meta])


@pytest.mark.parametrize("method", ["awq", "gptq", CT])
def test_a_matrix_is_read_and_repacked_within_three_times_its_size(method, monkeypatch):
    monkeypatch.setattr(int4, "_WORDS_AT_ONCE", 2**12)
    form = Int4(method, 128)
    torch.manual_seed(0)
    tensors, dequantized = form.quantize(torch.randn(4104, 256))
    reader = Int4Reader(method, form.described(), (), lambda _: False, torch.float32)
    weights = []

    def load():
        [(_, joined)] = reader.read((f"up_proj.{part}", tensors[part]) for part in tensors)
        weights.append(int4.repacked(joined, 128, torch.float32, torch.device("cpu")))

    peak = HostMeter(strict=False).measure(load).peak_bytes
    assert peak < 3 * sum(tensor.nbytes for tensor in tensors.values())
    torch.testing.assert_close(int4.int4_linear(torch.eye(256), *weights, 4104), dequantized.T)


def test_the_tensors_decide_which_layers_are_packed(engine, tmp_path):
    """The config is wrong both ways, and the routers and the LM head are quantized too."""
    plain = save_mixture(tmp_path / "plain", "Qwen3-MoE", **EXPERTS | {"num_experts": 8})
    left_out = r"layers\.0\.mlp\.experts|o_proj"
    twins = save_int4(plain, tmp_path, Int4("awq"), left_out, also=["lm_head.weight"])
    model = changed_copy(twins.stored, tmp_path, modules_to_not_convert=["model.layers.1."])
    with engine(model) as running:
        check(running, twins)
        packed = [name for name, x in parameters_of(running).items() if x.dtype == torch.uint8]
    assert [re.sub(r"\D*(\d).*\.(\w+_\w+).*", r"\1 \2", name) for name in packed] == [
        *("0 qkv_proj", "1 qkv_proj", "1 w13_weight", "1 w2_weight")
    ]


def test_two_ranks_divide_the_groups_that_they_would_cut(engine, tmp_path):
    plain = save_mixture(
        tmp_path / "plain", "Qwen2-MoE", **EXPERTS, shared_expert_intermediate_size=192
    )
    twins = save_int4(plain, tmp_path, Int4("awq", 64))
    with engine(twins.stored, tensor_parallel_size=2) as running:
        check(running, twins)


def test_graphs_and_adapters_run_over_int4(engine, awq, tmp_path):
    adapter = save_adapter(tmp_path, awq.dequantized, 0)
    with engine(awq.stored, GRAPHS_ON_DEMAND | _FEW, enable_lora=True, max_lora_rank=8) as running:
        check_mixed_batch(running, awq.dequantized, [adapter], PROMPTS, 3, logprobs=0)


def test_an_int4_tower_is_widened_beside_a_packed_text_model(engine, tmp_path):
    """Some of the tower's matrices have 48 columns, which no packed layer could have."""
    plain = save_image_model(tmp_path / "plain", "Qwen3-VL-MoE")
    twins = save_int4(plain, tmp_path, Int4("awq"))
    with engine(twins.stored, skip_tokenizer_init=False, max_model_len=256) as running:
        prompt = prompt_with("Qwen3-VL-MoE", 3, picture(16, 24), 2)
        check_images(running.llm, twins.dequantized, [prompt])
        packed = [name for name, x in parameters_of(running).items() if x.dtype == torch.uint8]
    assert {name.partition(".")[0] for name in packed} == {"language_model"}
    assert any(name.endswith("w2_weight") for name in packed)


def test_int4_has_the_pools_entries_after_a_restart(engine, awq, tmp_path):
    prompts = random_prompts([19])
    for expected in (19, 3):
        with engine(awq.stored, **pool(tmp_path)) as running:
            assert computed(running, awq.dequantized, prompts) == expected


def test_a_float16_checkpoint_runs_in_bfloat16_unless_told_otherwise(engine, awq):
    from vllm import EngineArgs

    in_float16 = {"hf_overrides": {"dtype": torch.float16}, "skip_tokenizer_init": True}
    asked = EngineArgs(awq.stored, dtype="float16", **in_float16).create_model_config()
    assert asked.dtype == torch.float16
    with engine(awq.stored, dtype="auto", quantization="awq", **in_float16) as running:
        assert parameters_of(running)["model.norm.weight"].dtype == torch.bfloat16
        check_bfloat16(running, awq.dequantized, PROMPTS[0])


def test_gpt_oss_stays_packed_and_shares_no_pool_entries_with_fp8(engine, gpt_oss, tmp_path):
    name = "model.layers.0.mlp.experts.routed_experts.w2_weight"
    [prompt] = random_prompts([19])
    for expected in (19, 3):
        with engine(gpt_oss.stored, **pool(tmp_path)) as running:
            assert computed(running, gpt_oss.dequantized, [prompt]) == expected
            check_prompt_logprobs(running, gpt_oss.dequantized, PROMPTS[0])
            assert parameters_of(running)[name].nbytes == 6 * 64 * 96 // 2
    with engine(gpt_oss.stored, quantization="fp8", **pool(tmp_path)) as running:
        GptOssInFp8(gpt_oss.dequantized, 448).check(running, [prompt], 4)
        assert running.pool_counters()["hit_blocks"] == 0
        assert parameters_of(running)[name].dtype == torch.float8_e4m3fn


def test_two_ranks_divide_three_blocks_of_gpt_oss(engine, gpt_oss):
    with engine(gpt_oss.stored, tensor_parallel_size=2) as running:
        check(running, gpt_oss)


def test_an_unquantized_gpt_oss_is_converted_to_fp8(engine, gpt_oss):
    with engine(gpt_oss.dequantized, quantization="fp8") as running:
        assert len(greedy(running, PROMPTS, 2)[0]) == 2
        held = parameters_of(running)
    stored = load_file(Path(gpt_oss.dequantized, WEIGHTS))
    for ours, theirs in (("w13", "gate_up_proj"), ("w2", "down_proj")):
        name = f"model.layers.1.mlp.experts.routed_experts.{ours}"
        served = held[f"{name}_weight"].float() * held[f"{name}_weight_scale"][..., None]
        exact = stored[f"model.layers.1.mlp.experts.{theirs}"].mT
        torch.testing.assert_close(served, exact, rtol=2**-4, atol=1e-5)
        assert torch.equal(
            held[f"{name}_bias"], stored[f"model.layers.1.mlp.experts.{theirs}_bias"]
        )


def compressed(group=(), **weights):
    described = Int4(CT).described()
    described["config_groups"]["group_0"]["weights"] |= weights
    described["config_groups"]["group_0"] |= dict(group)
    return described


AWQ = Int4("awq").described()
GPTQ = Int4("gptq").described()


@pytest.mark.parametrize(
    ("described", "named"),
    [
        (AWQ | {"version": "GEMV"}, "awq with version gemv"),
        (AWQ | {"zero_point": False}, "awq with zero_point false"),
        (AWQ | {"group_size": 16}, "awq with groups of 16"),
        (GPTQ | {"bits": 8}, "gptq with 8 bits"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "gptq with 3 bits"),
        (GPTQ | {"desc_act": True}, "gptq with desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq with checkpoint_format marlin"),
        (compressed(actorder="group"), "with actorder by group"),
        (compressed(strategy="tensor"), "with int4 scaled by tensor"),
        (compressed({"format": "marlin-24"}), "with int4 in the format marlin-24"),
        (compressed({"input_activations": {"num_bits": 8}}), "int4 and quantized activations"),
        (MXFP4, "mxfp4 in a llama model"),
    ],
)
def test_other_variants_are_refused_by_name(tiny_model, described, named):
    from vllm import EngineArgs

    arguments = EngineArgs(tiny_model(), hf_overrides={"quantization_config": described})
    with pytest.raises(InputError, match=rf"{named}\).*--quantization fp8"):
        arguments.create_model_config()


@pytest.mark.parametrize(
    ("flag", "profile", "message"),
    [
        ("fp8", "cpu", r"--quantization fp8 for a checkpoint in awq\).*without that flag\.$"),
        ("awq_marlin", "cpu", r"--quantization awq_marlin for a checkpoint in awq\)"),
        (None, "gaudi1", r"awq on a first Gaudi\).*Serve an unquantized checkpoint\.$"),
    ],
)
def test_a_flag_or_card_that_does_not_fit_is_refused(awq, monkeypatch, flag, profile, message):
    from vllm import EngineArgs

    monkeypatch.setenv("HPU_ATTN_PROFILE", profile)
    with pytest.raises(InputError, match=message):
        EngineArgs(awq.stored, quantization=flag).create_model_config()


KEYS = "model.layers.1.self_attn.k_proj"
DOWN = "model.layers.1.mlp.experts.down_proj"
_PARTS = [f"{KEYS}.{part}" for part in ("qweight", "qzeros", "scales")]


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("awq", {f"{KEYS}.qzeros": None}, f"lacks {KEYS}.qzeros."),
        ("awq", dict.fromkeys(_PARTS), f"lacks {KEYS}.weight."),
        ("awq", {f"{KEYS}.scales": torch.ones(1, 16)}, f"{KEYS} is no int4 matrix of awq"),
        ("awq", {f"{KEYS}.scales": torch.ones(1, 32) / 0}, f"{KEYS}.scales is not finite"),
        ("awq", {f"{KEYS}.g_idx": torch.arange(64) % 2}, "groups whose columns lie apart"),
        (
            "awq",
            dict.fromkeys(_PARTS) | {f"{KEYS}.weight": torch.ones(32, 64)},
            "model.layers.1.self_attn.qkv_proj are not quantized alike",
        ),
        ("awq", {"model.layers.1.mlp.experts.0.up_proj.bias": torch.ones(8)}, "with biases, such"),
        ("gpt_oss", {f"{DOWN}_scales": None}, f"lacks {DOWN}_scales."),
        ("gpt_oss", {f"{DOWN}_scales": torch.ones(6, 64, 3)}, "[6, 64, 3] of bytes is needed"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(engine, request, tmp_path, model, changes, message):
    def change(tensors):
        return {name: x for name, x in (tensors | changes).items() if x is not None}

    folder = changed_copy(request.getfixturevalue(model).stored, tmp_path, change)
    with pytest.raises(InputError, match=re.escape(message)), engine(folder):
        pass
