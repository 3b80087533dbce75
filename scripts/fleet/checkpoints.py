"""A deployment's checkpoint: its configuration at full size, or a tiny one with its oracle."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from scripts.fleet import images
from scripts.sweep.tiny import Family
from scripts.sweep.trial import logprobs_of
from tests.four_bit import MXFP4, save_mxfp4
from tests.fp8_oracle import CT, Checkpoint, Format
from tests.images import avoid_image_tokens, save_processor
from tests.pooling import word_tokenizer

_GAUDI_2_FP8_MAX = 240
_TINY_BLOCK = (16, 16)
_FP8 = {
    "FP8 by block": Format("fp8", "block", block=(128, 128)),
    "FP8 by channel": Format(CT, "channel"),
    "FP8 by tensor": Format("fp8", "tensor", "static"),
}
_DESCRIBED = {name: form.described() for name, form in _FP8.items()}
_DESCRIBED["MXFP4"] = MXFP4


def full_config(row):
    family = Family(row.model.type)
    sizes = row.model.full_sizes()
    settings = {"text_config": sizes} if family.is_multimodal else sizes
    if row.images:
        settings |= images.full_tower_settings(row.model)
    return family.config_class(**settings)


def tiny_config(row):
    return Family(row.model.type).config_class(**_tiny_settings(row))


def save_config(row, config, folder):
    config.architectures = [Family(row.model.type).architecture]
    config.dtype = torch.bfloat16
    if row.weights != "bfloat16":
        config.quantization_config = _DESCRIBED[row.weights]
    config.save_pretrained(folder)
    return str(folder)


def tiny_checkpoint(row, home, ranks, dtype):
    """It has a `folder`, and transformers' `logprobs` in this dtype."""
    family = Family(row.model.type)
    plain = _save_unquantized(row, home / "plain")
    load = partial(family.load, dtype=dtype)
    if row.weights == "bfloat16":
        return Unquantized(plain, load(plain))
    if row.weights == "MXFP4":
        twins = save_mxfp4(home, plain)
        return Unquantized(twins.stored, load(twins.dequantized))
    form = replace(_FP8[row.weights], block=_TINY_BLOCK, ignore=_tower_layers(plain))
    # With expert parallelism a rank holds whole experts, and so rounds whole rows.
    expert_ranks = 1 if "--enable-expert-parallel" in row.flags else ranks
    checkpoint = Checkpoint(
        home,
        form,
        maximum=_GAUDI_2_FP8_MAX,
        ranks=ranks,
        expert_ranks=expert_ranks,
        plain=plain,
        load=load,
    )
    if form.inputs == "static":
        _name_scales_as_mistral_does(checkpoint.folder)
    if row.images:
        save_processor(checkpoint.folder, images.family_of(row.model))
    return checkpoint


class Unquantized:
    def __init__(self, folder, oracle):
        self.folder, self._oracle = folder, oracle

    def logprobs(self, tokens, **pictures):
        if pictures and self._oracle.config.model_type == "llama4":  # The others convert them.
            pictures["pixel_values"] = pictures["pixel_values"].to(self._oracle.dtype)
        return logprobs_of(self._oracle, tokens, **pictures)

    @torch.inference_mode()
    def last_state(self, tokens, **pictures):
        body = self._oracle.base_model
        outputs = body(input_ids=torch.tensor([tokens]), use_cache=False, **pictures)
        return outputs.last_hidden_state[0, -1].float()


def _tiny_settings(row):
    settings = Family(row.model.type).settings()
    text = settings.get("text_config", settings)
    text.update(deepcopy(row.model.tiny))
    if row.images:
        text["max_position_embeddings"] = images.TINY_POSITIONS
        settings |= images.tiny_tower_settings(row.model)
    return settings


def _save_unquantized(row, folder):
    model = Family(row.model.type).build(_tiny_settings(row))
    if row.images:
        avoid_image_tokens(model)
        save_processor(folder, images.family_of(row.model))
    elif row.pools:
        word_tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def _tower_layers(folder):
    """The publishers' FP8 checkpoints leave them unquantized."""
    names = load_file(Path(folder, "model.safetensors"))
    return tuple(name.removesuffix(".weight") for name in names if "visual." in name)


def _name_scales_as_mistral_does(folder):
    file = Path(folder, "model.safetensors")
    renamed = {}
    for name, tensor in load_file(file).items():
        name = name.replace("weight_scale", "weight_scale_inv")
        renamed[name.replace("input_scale", "activation_scale")] = tensor
    save_file(renamed, file)
