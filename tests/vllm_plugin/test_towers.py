"""Vision towers in buckets on the CPU, and the images that they take."""

import pytest
import torch

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.towers.families import family_of
from tests.engines import GRAPHS_ON_DEMAND
from tests.images import _processor, picture, save_image_model
from tests.towers import TowerTrial, reference_embeddings, seeded_cases, small_buckets, worker_of

ENGINE = {"skip_tokenizer_init": False, "max_model_len": 256}


def limits_of(model, **arguments):
    from vllm import EngineArgs

    from hpu_attn.vllm_plugin.towers.limits import ImageLimits

    return ImageLimits(EngineArgs(model, **ENGINE | arguments).create_engine_config())


def test_a_tower_in_graphs_gives_transformers_embeddings(engine, tmp_path):
    model = save_image_model(tmp_path, "Qwen2.5-VL")
    with small_buckets(), engine(model, GRAPHS_ON_DEMAND, **ENGINE) as running:
        trial = TowerTrial(worker_of(running))
        assert trial.warm_up().captured == 2
        trial.check(seeded_cases(model, "Qwen2.5-VL"))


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
