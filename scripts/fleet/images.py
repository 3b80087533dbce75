"""What a deployment that takes images adds: a tower's settings, a processor, and pictures."""

import json
from pathlib import Path

from tests.images import IMAGE_MODELS, picture, prompt_with, reference_inputs, save_processor

TINY_POSITIONS = 256  # An image of Gemma 4 has up to 70 tokens.


def family_of(model):
    """Give the name of the model's type among the tests' tiny models with images."""
    return next(name for name, kind in IMAGE_MODELS.items() if kind.model_type == model.type)


def tiny_tower_settings(model):
    kind = IMAGE_MODELS[family_of(model)]
    return {"vision_config": dict(kind.tower), **kind.outer}


def full_tower_settings(model):
    """The ids of the special tokens are those of the tiny tokenizer."""
    return tiny_tower_settings(model) | {"vision_config": dict(model.tower)}


def save_full_processor(model, folder):
    save_processor(folder, family_of(model))
    file = Path(folder, "processor_config.json")
    settings = json.loads(file.read_text())
    # vLLM sizes a video too, though none is served.
    for part in (settings, settings["image_processor"], settings.get("video_processor", {})):
        part.update({name: value for name, value in model.pixels.items() if name in part})
    file.write_text(json.dumps(settings))


def image_prompts(row):
    """One has two images, and is longer than a step. The other begins with the second of them."""
    if not row.images:
        return []
    family = family_of(row.model)
    shared = picture(16, 40, seed=2)
    return [
        prompt_with(family, 17, picture(32, 32, seed=1), 2, shared, 3),
        prompt_with(family, shared, 2),
    ]


def image_arguments(folder, prompt, tokens):
    """Give what transformers takes beside `tokens`, which are the prompt's and an output."""
    if "multi_modal_data" not in prompt:
        return {}
    length = reference_inputs(folder, prompt)["input_ids"].shape[1]
    arguments = dict(reference_inputs(folder, prompt, tokens[length:]))
    assert arguments.pop("input_ids")[0].tolist() == tokens, "transformers has other tokens."
    return arguments
