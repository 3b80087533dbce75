"""Mends vLLM's code for Granite 4.0-H: its pipeline stages, and the loading of single experts."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.models.utils import PPMissingLayer

from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.wrapping import replace

_Weights = Iterable[tuple[str, Tensor]]


def mend_granite(model: Any) -> None:
    """Call it between building the model and loading its weights."""
    load_weights = model.load_weights
    replace(model, "load_weights", lambda weights: load_weights(_for_this_rank(model, weights)))
    for layer in model.model.layers:
        if isinstance(layer, PPMissingLayer):
            replace(layer, "forward", _pass_on)
    if not since("0.30"):
        _find_routed_experts(model.model)


def _find_routed_experts(body: Any) -> None:
    mapping = [
        (parameter.replace(".experts.", ".experts.routed_experts."), stored, expert, shard)
        for parameter, stored, expert, shard in body.get_expert_mapping()
    ]
    replace(body, "get_expert_mapping", lambda: mapping)


def _for_this_rank(model: Any, weights: _Weights) -> Iterator[tuple[str, Tensor]]:
    # Not by vLLM's is_pp_missing_parameter, which keeps its answers by the id of a model.
    absent = [name for name, module in model.named_modules() if isinstance(module, PPMissingLayer)]
    of_other_stages = tuple(f"{name}." for name in absent)
    for name, stored in weights:
        if name.startswith(of_other_stages):
            continue
        layer, is_of_mixer, within_mixer = name.partition(".mamba.")
        if is_of_mixer:
            yield name, model.get_submodule(layer).mamba.with_copied_groups(within_mixer, stored)
        else:
            yield name, stored


def _pass_on(*_: Any, hidden_states: Tensor, residual: Tensor | None, **others: Any) -> Any:
    return hidden_states, residual
