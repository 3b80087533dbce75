"""Vision towers in buckets on the CPU, and the images that they take."""

import pytest
import torch

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.towers.families import family_of
from tests.engines import GRAPHS_ON_DEMAND
from tests.images import (
    _processor,
    check_images,
    mixed_prompts,
    picture,
    prompt_with,
    reference_inputs,
    save_image_model,
)
from tests.models import reference_model
from tests.towers import TowerTrial, reference_embeddings, seeded_cases, small_buckets, worker_of

ENGINE = {"skip_tokenizer_init": False, "max_model_len": 256}


def config_of(model, **arguments):
    from vllm import EngineArgs

    return EngineArgs(model, **ENGINE | arguments).create_engine_config()


def limits_of(model, **arguments):
    from hpu_attn.vllm_plugin.towers.limits import ImageLimits

    return ImageLimits(config_of(model, **arguments))


def test_a_tower_in_graphs_gives_transformers_embeddings(engine, tmp_path):
    model = save_image_model(tmp_path, "Qwen2.5-VL")
    with small_buckets(), engine(model, GRAPHS_ON_DEMAND, **ENGINE) as running:
        trial = TowerTrial(worker_of(running))
        assert trial.warm_up().captured == 2
        trial.check(seeded_cases(model, "Qwen2.5-VL"))


def test_ranks_that_each_hold_the_whole_tower_match_transformers(engine, tmp_path):
    model = save_image_model(tmp_path, "GLM-4.5V")
    ranks = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": "data"}
    with engine(model, **ENGINE, **ranks) as running:
        config = running.llm.llm_engine.model_config.multimodal_config
        assert config.mm_encoder_tp_mode == "data"  # vLLM has not fallen back.
        check_images(running.llm, model, mixed_prompts("GLM-4.5V"))


def test_buckets_grow_by_at_most_half_and_end_at_the_largest_image():
    from transformers import Qwen3VLConfig

    layout = family_of("Qwen3VLForConditionalGeneration").layout(Qwen3VLConfig(), torch.bfloat16)
    assert layout.sizes(20) == [32]
    assert layout.sizes(280) == [64, 128, 192, 256, 288]
    assert layout.sizes(16384)[-4:] == [6144, 8192, 12288, 16384]


@pytest.mark.parametrize(
    ("family", "settings", "most_tokens"),
    [("Qwen3-VL", {"max_pixels": 200 * 64}, 200), ("GLM-4.5V", {}, 24)],
)
def test_the_limit_is_the_largest_image_that_the_processor_gives(
    tmp_path, family, settings, most_tokens
):
    model = save_image_model(tmp_path, family)
    limits = limits_of(model, mm_processor_kwargs=settings)
    processor = _processor(model).image_processor
    counts = [
        processor.get_number_of_image_patches(height, width, settings) // 4
        for height in range(40, 200, 8)
        for width in range(40, 200, 8)
    ]
    assert max(counts) == limits.most_tokens == most_tokens
    limits.check(most_tokens, None)
    with pytest.raises(InputError, match=f"takes {most_tokens + 1} tokens.*up to {most_tokens}"):
        limits.check(most_tokens + 1, None)


@pytest.mark.parametrize(
    ("family", "settings", "most_tokens"),
    [("Gemma 4", {"max_soft_tokens": 140}, 140), ("Mistral 3", {}, 25), ("Qwen2.5-VL", {}, 24)],
)
def test_no_shape_of_picture_passes_the_limit(tmp_path, family, settings, most_tokens):
    model = save_image_model(tmp_path, family)
    limits = limits_of(model, mm_processor_kwargs=settings)
    counts = []
    for width, height in [(200, 200), (280, 200), (240, 160), (400, 30)]:
        prompt = prompt_with(family, picture(width, height)) | {"mm_processor_kwargs": settings}
        tokens = reference_inputs(model, prompt)["input_ids"]
        counts.append(int((tokens == reference_model(model).config.image_token_id).sum()))
    assert max(counts) == limits.most_tokens == most_tokens


def test_ranks_that_cannot_divide_the_towers_heads_are_told_to_hold_it_whole(tmp_path):
    from hpu_attn.vllm_plugin.towers.limits import check_ranks

    model = save_image_model(tmp_path, "GLM-4.5V")
    with pytest.raises(InputError, match=r"2 heads, which 4 ranks .* --mm-encoder-tp-mode data"):
        check_ranks(config_of(model, tensor_parallel_size=4))
    check_ranks(config_of(model, tensor_parallel_size=4, mm_encoder_tp_mode="data"))


@pytest.mark.parametrize(
    ("family", "pixels", "message"),
    [
        ("Qwen3-VL", torch.zeros(60, 384), "patches of 384 numbers, but the vision tower takes 96"),
        ("Qwen3-VL", torch.zeros(120, 96), "120 patches, not 6 by 10"),
        ("Mistral 3", torch.zeros(3, 12, 40), "3 by 10 patches, but the vision tower joins"),
        ("Mistral 3", torch.zeros(3, 16, 40), "15 tokens for an image of which .* makes 10"),
        ("Mistral 3", torch.zeros(1, 24, 40), "takes 3 channels"),
        ("SmolVLM", torch.zeros(5, 3, 8, 8), r"\[3, 8, 8\], but .* takes \[3, 16, 16\]"),
    ],
)
def test_pixels_that_the_tower_cannot_take_are_refused(tmp_path, family, pixels, message):
    model = save_image_model(tmp_path, family)
    limits = limits_of(model)
    fields, embeddings = reference_embeddings(model, family, picture(40, 24))
    limits.check(len(embeddings), fields)
    with pytest.raises(InputError, match=message):
        limits.check(len(embeddings), fields | {"pixel_values": pixels})
    with pytest.raises(InputError, match="not embeddings that were made elsewhere"):
        limits.check(len(embeddings), {"image_embeds": embeddings})
