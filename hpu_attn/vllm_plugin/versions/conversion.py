"""vLLM's conversion of a layer's weights while they load, as under --quantization fp8."""

from collections.abc import Callable

import torch
from torch import nn
from vllm.model_executor.model_loader.reload.layerwise import (
    _get_original_loader,
    _layerwise_process,
    get_layerwise_info,
    materialize_layer,
)


def load_unfinished_layers(model: nn.Module, unset_mark: Callable[[torch.dtype], float]) -> None:
    """Writes what did arrive into each layer that still waits, and the mark into the rest of it.

    vLLM holds a layer's tensors back until it has them all, which would hide which one is missing.
    """
    for layer in model.modules():
        held = get_layerwise_info(layer)
        if not held.loaded_weights:
            continue
        waiting = [name for name, x in layer.named_parameters(recurse=False) if x.is_meta]
        materialize_layer(layer, held)
        weights = [getattr(layer, name).data for name in waiting]
        for weight in weights:
            weight.fill_(unset_mark(weight.dtype))
        for name, call in held.loaded_weights:
            parameter = getattr(layer, name)
            call.arguments["param"] = parameter
            _get_original_loader(parameter)(*call.args, **call.kwargs)
        # A whole layer waits too if its bias came first. It is converted now, to free its memory.
        if not any((weight == unset_mark(weight.dtype)).any() for weight in weights):
            _layerwise_process(layer, held)
