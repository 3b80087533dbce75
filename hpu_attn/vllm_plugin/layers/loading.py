"""Loads a model's weights, and refuses a checkpoint that leaves any of them unset.

vLLM's own check passes over linear layers, embeddings and experts, and cannot see a missing part
of a joined weight. So each parameter is filled with a mark first, which loading must overwrite.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.layers.checkpoint_formats import reading_quantized_layouts
from hpu_attn.vllm_plugin.layers.experts import first_expert
from hpu_attn.vllm_plugin.layers.parameters import unset_mark
from hpu_attn.vllm_plugin.layers.tied_head import check_tied_head
from hpu_attn.vllm_plugin.versions.conversion import load_unfinished_layers
from hpu_attn.vllm_plugin.versions.mends import mend_modules
from hpu_attn.vllm_plugin.versions.wrapping import replace, wrap

# The FP8 layers check their own scales, and those of the KV cache are optional.
_SCALES = re.compile(r"((weight|input)_scale(_inv)?|\.(q|k|v|prob)_(scale|zero_point))$")
_MOST_NAMES = 12


def load_whole_model(
    config: VllmConfig, before_loading: Callable[[nn.Module], None] | None = None
) -> nn.Module:
    loader = get_model_loader(config.load_config)

    def load_and_check(
        load_weights: Callable[..., None], model: nn.Module, model_config: Any
    ) -> None:
        mend_modules(model, model_config)
        check_tied_head(model, model_config.dtype)
        if before_loading:
            before_loading(model)
        for _, parameter in _needed_parameters(model):
            parameter.data.fill_(unset_mark(parameter.dtype))
        with reading_quantized_layouts(model, config):
            load_weights(model, model_config)
        load_unfinished_layers(model, unset_mark)
        _refuse_unless_loaded(model)

    if not isinstance(loader, DummyModelLoader):
        wrap(loader, "load_weights", load_and_check)
    if isinstance(loader, DefaultModelLoader):
        replace(loader, "enable_weights_track", False)
    return loader.load_model(vllm_config=config, model_config=config.model_config)


def _needed_parameters(model: nn.Module) -> list[tuple[str, Tensor]]:
    """In MXFP4 every byte is an ordinary value, so its loader checks for itself."""
    return [
        (name, tensor)
        for name, tensor in model.named_parameters()
        if not (_SCALES.search(name) or tensor.dtype == torch.uint8)
    ]


def _refuse_unless_loaded(model: nn.Module) -> None:
    missing: list[str] = []
    for name, parameter in _needed_parameters(model):
        unset = _unset_rows(parameter.data)
        if unset.any():
            missing += _names_of_unset_parts(model, name, unset)
    if not missing:
        return
    names = ", ".join(missing[:_MOST_NAMES])
    if len(missing) > _MOST_NAMES:
        names += f" and {len(missing) - _MOST_NAMES} more"
    raise InputError(f"Its checkpoint lacks {names}.")


def _unset_rows(tensor: Tensor) -> Tensor:
    """Whether each row of the first axis holds the mark, on the host.

    A part of a joined weight spans the last axis or reaches one of its ends, so those suffice.
    """
    tensor = torch.atleast_1d(tensor)
    if tensor.is_meta:  # A weight that is converted as it is loaded stays there until it is whole.
        return torch.ones(len(tensor), dtype=torch.bool)
    if tensor.dim() == 1:
        ends = tensor.cpu().unsqueeze(1)
    elif tensor.dtype == torch.int32:  # A row of int4 ends with a scale, and begins with any bits.
        ends = tensor[..., -1:].cpu().flatten(1)
    else:
        ends = torch.cat([tensor[..., :1].cpu(), tensor[..., -1:].cpu()], dim=-1).flatten(1)
    if tensor.dtype == FP8:
        return ends.float().isnan().any(dim=1)
    return (ends == unset_mark(tensor.dtype)).any(dim=1)


def _names_of_unset_parts(model: nn.Module, name: str, unset: Tensor) -> Iterator[str]:
    """vLLM joins projections and stacks experts. These names are nearer to the checkpoint's."""
    path, _, kind = name.rpartition(".")
    layer: Any = model.get_submodule(path)
    parent, _, layer_name = path.rpartition(".")
    parts = getattr(model, "packed_modules_mapping", {}).get(layer_name, [])
    sizes = getattr(layer, "output_partition_sizes", [])
    if len(parts) == len(sizes) > 1 and sum(sizes) == len(unset):
        for part, rows in zip(parts, unset.split(sizes), strict=True):
            if rows.any():
                yield f"{parent}.{part}.{kind}"
    elif kind.startswith(("w13_", "w2_")):
        experts = path.removesuffix(".routed_experts")
        projection = "down" if kind.startswith("w2_") else "gate or up"
        first = first_expert(layer)
        for index in unset.nonzero().flatten().tolist():
            yield f"{experts}.{first + index} (its {projection} {kind.partition('_')[2]})"
    else:
        yield name
