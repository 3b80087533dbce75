"""Mends vLLM's code for Granite 4.0-H, which cannot run as a stage of a pipeline."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.models.utils import PPMissingLayer, is_pp_missing_parameter

from hpu_attn.vllm_plugin.versions.wrapping import replace

_Weights = Iterable[tuple[str, Tensor]]


def mend_granite(model: Any) -> None:
    """Call it between building the model and loading its weights."""
    load_weights = model.load_weights
    replace(model, "load_weights", lambda weights: load_weights(_for_this_rank(model, weights)))
    for layer in model.model.layers:
        if isinstance(layer, PPMissingLayer):
            replace(layer, "forward", _pass_on)


def _for_this_rank(model: Any, weights: _Weights) -> Iterator[tuple[str, Tensor]]:
    for name, stored in weights:
        if is_pp_missing_parameter(name, model):
            continue
        layer, is_of_mixer, within_mixer = name.partition(".mamba.")
        if is_of_mixer:
            yield name, model.get_submodule(layer).mamba.with_copied_groups(within_mixer, stored)
        else:
            yield name, stored


def _pass_on(*_: Any, hidden_states: Tensor, residual: Tensor | None, **others: Any) -> Any:
    return hidden_states, residual
