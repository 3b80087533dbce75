"""A sample of the sweep of LoRA over families and targets."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hpu_attn.config.errors import InputError
from scripts.sweep.lora import sweep_family
from scripts.sweep.tiny import Family
from tests.adapters import WEIGHTS, Adapter, assert_matches, generate, save_adapter, write_adapter
from tests.models import random_prompts
from tests.multimodal import save_multimodal_model

LORA = {"enable_lora": True, "max_lora_rank": 8}
PROMPTS = random_prompts([20])
# Gemma 4 has one projection for K and V, and Phi-3 has its projections joined in the checkpoint.
ALWAYS = ["gemma4", "phi3"]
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
