"""Holds a vision tower against transformers' own, over pictures of seeded sizes."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from hpu_attn.attention.kernels import patches
from hpu_attn.device.graphs.eager import Eager
from hpu_attn.device.graphs.graph_set import GraphSet
from hpu_attn.engine.towers.encoder import ImageEncoder
from hpu_attn.vllm_plugin.towers import layouts
from tests.images import _processor, picture, prompt_with
from tests.models import reference_model

# One family for each tower, and for each way in which one is configured.
TOWERS = [
    *("Gemma 3", "Gemma 4", "GLM-4.5V", "Llama 4", "Mistral 3"),
    *("Qwen2.5-VL", "Qwen3-VL", "Qwen3.5", "SmolVLM"),
]
# In these families the processor gives its tensors an axis for the images.
_HAVE_AN_AXIS_OF_IMAGES = ("Gemma 4", "Mistral 3", "SmolVLM")
_CACHE_ROWS = 100
# One step has to hold the 70 tokens of Gemma 4's largest image.
ENGINE = {"max_model_len": 128, "max_num_batched_tokens": 80, "skip_tokenizer_init": False}
ENGINE["enable_prefix_caching"] = False  # Before vLLM 0.30, Qwen3.5's images are refused with it.


@contextmanager
def small_buckets():
    """Tiny pictures then fill several buckets, and the largest takes several calls of FusedSDPA."""
    with (
        patch.multiple(layouts, _SMALLEST_BUCKET=12, _ALIGNMENT=2, _MOST_TILES=2),
        patch.object(patches, "_MOST_PAIRS", 80 * 80),
    ):
        yield


def seeded_cases(model, family):
    """Gives `reference_embeddings` for the extremes of size and shape, and for seeded sizes."""
    sides = [[9, 9], [96, 9], [9, 96], [200, 140]]
    sides += np.random.default_rng(0).integers(9, 60, (4, 2)).tolist()
    pictures = [picture(width, height, seed) for seed, (width, height) in enumerate(sides)]
    return [reference_embeddings(model, family, image) for image in pictures]


def reference_embeddings(model, family, image):
    """Gives the image's tensors as vLLM hands them on, and what transformers' text model gets."""
    prompt = prompt_with(family, image)["prompt"]
    inputs = _processor(model)(text=[prompt], images=[[image]], return_tensors="pt")
    inputs["pixel_values"] = inputs["pixel_values"].float()  # Llama 4 gets them in bfloat16.
    reference = reference_model(model)
    given = {}

    def keep_inputs(module, args, kwargs):
        given.update(kwargs)

    hook = reference.get_decoder().register_forward_pre_hook(keep_inputs, with_kwargs=True)
    with hook, torch.inference_mode():
        reference(**inputs)
    is_image = inputs["input_ids"] == reference.config.image_token_id
    levels = [given["inputs_embeds"][is_image], *(given.get("deepstack_visual_embeds") or ())]

    fields = {"pixel_values": inputs["pixel_values"]}
    if family in _HAVE_AN_AXIS_OF_IMAGES:
        fields["pixel_values"] = inputs["pixel_values"][0]
    if "image_grid_thw" in inputs:
        fields["image_grid_thw"] = inputs["image_grid_thw"][0]
    if "image_position_ids" in inputs:
        fields["pixel_position_ids"] = inputs["image_position_ids"][0]
    return fields, torch.cat(levels, 1)


class TowerTrial:
    """Runs the tower of a started worker alone. With `full_warmup`, compiling late is an error."""

    def __init__(self, worker, full_warmup=True):
        options = worker.options
        device = options.device
        self.tower = worker.model.images.tower
        with torch.inference_mode(False):
            self.cache = torch.zeros(_CACHE_ROWS + 1, self.tower.width, dtype=worker.model.dtype)
        self.graphs = Eager(device)
        if options.bucketing:
            settings = replace(options.settings, skip_warmup=False, full_warmup=full_warmup)
            self.graphs = GraphSet(device, settings, options.graphs)
        self.encoder = ImageEncoder(self.tower, self.cache, options, self.graphs)

    @torch.inference_mode()
    def warm_up(self):
        return self.graphs.warm_up(self.encoder.graphs(), 2**30, progress=False)

    @torch.inference_mode()
    def embeddings(self, fields, count):
        """They go to scattered rows of the cache, and no other row may change."""
        rows = np.random.default_rng(count).permutation(_CACHE_ROWS)
        before = self.cache.clone()
        self.encoder.encode(fields, rows[:count])
        torch.testing.assert_close(self.cache[rows[count:]], before[rows[count:]], atol=0, rtol=0)
        return self.cache[rows[:count]]

    def check(self, cases):
        for fields, expected in cases:
            ours = self.embeddings(fields, len(expected))
            torch.testing.assert_close(ours, expected, atol=2e-5 * expected.abs().max(), rtol=0)


def worker_of(engine):
    return engine.llm.llm_engine.model_executor.driver_worker.worker
