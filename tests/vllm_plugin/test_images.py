"""Prompts with images, against transformers."""

import pytest

from tests.images import IMAGE_MODELS, check_images, picture, prompt_with, save_image_model


def limits(family, **changes):
    """An image of Gemma 4 has up to 70 tokens, which one step has to hold."""
    arguments = {"skip_tokenizer_init": False, "max_model_len": 256}
    if "Gemma 4" in family:
        arguments |= {"max_num_batched_tokens": 80, "num_gpu_blocks_override": 256}
    return arguments | changes


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = save_image_model(tmp_path_factory.mktemp("images"), family)
        return folders[family]

    return folder


def mixed_prompts(family):
    """The steps of 32 tokens end within images, and hold text requests beside them."""
    wide = picture(48, 24, seed=1)
    return [
        prompt_with(family, 5, seed=1),
        prompt_with(family, 19, wide, 3, picture(16, 40, seed=2), 4, seed=2),
        prompt_with(family, picture(32, 32, seed=3), wide, 2, seed=3),
        prompt_with(family, 13, seed=4),
    ]


@pytest.mark.parametrize("family", IMAGE_MODELS)
def test_images_and_text_in_shared_steps_match_transformers(engine, image_model, family):
    model = image_model(family)
    with engine(model, **limits(family)) as running:
        check_images(running.llm, model, mixed_prompts(family))
