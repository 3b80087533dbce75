"""A sample of the sweep of LoRA over families and targets."""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.lora.files import read_adapter
from scripts.sweep.lora import sweep_family
from scripts.sweep.tiny import Family
from tests.adapters import (
    WEIGHTS,
    Adapter,
    assert_matches,
    check_mixed_batch,
    generate,
    save_adapter,
    write_adapter,
)
from tests.four_bit import save_mxfp4
from tests.hybrids import TWO_LAYERS, save_hybrid
from tests.mixtures import save_mixture
from tests.models import random_prompts
from tests.multimodal import save_multimodal_model

LORA = {"enable_lora": True, "max_lora_rank": 8}
PROMPTS = random_prompts([20])
# Gemma 4 has one projection for K and V, and Phi-3 has its projections joined in the checkpoint.
# transformers renames Laguna's shared experts.
ALWAYS = ["gemma4", "laguna", "phi3"]
OTHERS = """arcee cohere cohere2 ernie4_5 exaone4 gemma gemma2 glm4 gpt_bigcode granite mistral3
    nemotron olmo2 opt phi qwen2_5_vl qwen3 qwen3_vl seed_oss smollm3"""


@pytest.mark.parametrize("model_type", ALWAYS + random.Random(0).sample(OTHERS.split(), 3))
def test_each_target_matches_transformers_with_merged_weights(tmp_path, model_type):
    outcomes = sweep_family(Family(model_type), tmp_path)
    assert "all-linear" in outcomes, outcomes
    assert "the LM head takes no adapter" in outcomes.pop("lm_head").detail
    assert {target: x for target, x in outcomes.items() if x.verdict != "served"} == {}


def test_what_an_adapter_has_for_the_towers_is_left_out(engine, tmp_path):
    """Also under the names of transformers 4, and in forms that a text layer could not have."""
    model = save_multimodal_model(tmp_path / "model", "Gemma 3")
    adapter = save_adapter(tmp_path / "adapter", model, 0)
    tensors = load_file(Path(adapter.path, WEIGHTS))
    assert any("vision_tower" in name for name in tensors)
    older = {
        name.replace("model.language_model", "language_model.model").replace(
            "model.vision_tower", "vision_tower"
        ): tensor
        for name, tensor in tensors.items()
    }
    older["base_model.model.multi_modal_projector.mm_input_projection_weight"] = torch.ones(16, 64)
    config = {"r": 4, "lora_alpha": 8, "modules_to_save": ["multi_modal_projector"]}
    paths = adapter.path, write_adapter(tmp_path / "older", older, **config)
    with engine(model, language_model_only=True, **LORA) as running:
        for number, path in enumerate(paths, 1):
            request = Adapter(path, adapter.merged).named(str(number), number)
            assert_matches(adapter.merged, generate(running, PROMPTS, request, logprobs=0)[0])


def test_the_target_that_a_refusal_asks_for_makes_the_adapter_load(engine, tiny_model, tmp_path):
    model = tiny_model()
    adapter = save_adapter(tmp_path, model, 0, targets=("o_proj", "up_proj"))
    with (
        engine(model, lora_target_modules=["o_proj"], **LORA) as running,
        pytest.raises(InputError, match=r"--lora-target-modules leaves out\. Add up_proj there"),
    ):
        running.llm.llm_engine.add_lora(adapter.named("a", 1))
    with engine(model, lora_target_modules=["o_proj", "up_proj"], **LORA) as running:
        [result] = generate(running, PROMPTS, adapter.named("a", 1), logprobs=0)
    assert_matches(adapter.merged, result)


@pytest.mark.parametrize(
    ("save", "ranks"),
    [
        (partial(save_mixture, family="DeepSeek V3", q_lora_rank=24), 2),
        (partial(save_mixture, family="Llama 4"), 1),
        (partial(save_hybrid, family="Qwen3.5-MoE", **TWO_LAYERS), 1),
        (partial(save_hybrid, family="Granite 4.0-H", **TWO_LAYERS), 2),
    ],
    ids=["MLA", "Llama 4", "Qwen3.5-MoE", "Granite 4.0-H"],
)
def test_adapters_beside_routed_experts_match_the_merged_models_in_one_batch(
    engine, tmp_path, save, ranks
):
    model = save(tmp_path / "model")
    adapters = [save_adapter(tmp_path / str(rank), model, rank, rank, scale=0.5) for rank in (2, 8)]
    prompts = random_prompts([5, 9, 2], shared=40)
    with engine(model, tensor_parallel_size=ranks, max_loras=2, **LORA) as running:
        for _ in range(2):  # The second time, each adapter has its own cached prefix.
            check_mixed_batch(running, model, adapters, prompts, 3, logprobs=0)


def test_an_adapter_is_right_beside_packed_mxfp4_experts(engine, tmp_path):
    twins = save_mxfp4(tmp_path)
    adapter = save_adapter(tmp_path / "adapter", twins.dequantized, seed=0, scale=0.5)
    with engine(twins.stored, **LORA) as running:
        check_mixed_batch(running, twins.dequantized, [adapter], PROMPTS * 2, 3, logprobs=0)


@pytest.mark.parametrize(
    ("module", "config"),
    [
        ("mlp.experts.3.down_proj", {}),
        ("block_sparse_moe.experts.0.w1", {}),
        ("mlp.experts.base_layer", {"target_parameters": ["mlp.experts.gate_up_proj"]}),
    ],
)
def test_an_adapter_on_routed_experts_is_refused_by_name(tmp_path, module, config):
    stem = f"base_model.model.model.layers.1.{module}"
    tensors = {f"{stem}.lora_A.weight": torch.ones(4, 8), f"{stem}.lora_B.weight": torch.ones(8, 4)}
    path = write_adapter(tmp_path, tensors, r=4, lora_alpha=4, **config)
    with pytest.raises(InputError, match=r"changes .*\.experts\..*routed experts take no adapter"):
        read_adapter(path, 8, torch.float32)
