"""Runs a loaded model's linears, norms, rotations and gates on the CPU's compiled layers."""

from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hpu_attn import native
from hpu_attn.engine.options import Options
from hpu_attn.native import layers
from hpu_attn.native.layers import PackedLinear
from hpu_attn.vllm_plugin.layers.rotary import rotates_plainly
from hpu_attn.vllm_plugin.versions.wrapping import replace


class _Packed(NamedTuple):
    """Stands in for a layer's `quant_method`, through which vLLM multiplies."""

    linear: PackedLinear

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear(x, bias)


def use_cpu_layers(model: nn.Module, config: VllmConfig, options: Options) -> None:
    """It does nothing on another device, for graphs, in float16, or without the library."""
    dtype = config.model_config.dtype
    on_cpu = options.device.torch_device.type == "cpu"
    if not on_cpu or options.graphs or dtype not in layers.DTYPES:
        return
    build = native.build()
    if build is None:
        return
    # Torch's own products use the matrix unit, and the wider vectors of other architectures.
    multiplies = build != "baseline" and (build, dtype) != ("amx", torch.bfloat16)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if multiplies and isinstance(module, LinearBase):
            _pack_linear(module, build)
        elif multiplies and isinstance(module, VocabParallelEmbedding) and not config.quant_config:
            _pack_if_lm_head(module, build)
        elif type(module) is RMSNorm:
            _replace_norm(module, build)
        elif type(module) is SiluAndMul:
            own = copy(module)  # vLLM may give one such module to every model of the process.
            replace(own, "forward", partial(layers.silu_and_multiply, build=build))
            model.set_submodule(name, own)
        elif rotates_plainly(type(module)):
            _replace_rotation(module, build)


def _pack_linear(layer: Any, build: str) -> None:
    if layer.weight.dtype in layers.DTYPES and layer.weight.numel():
        replace(layer, "quant_method", _Packed(PackedLinear(layer.weight, build)))
        layer.weight.data = layer.weight.new_empty(0)


def _pack_if_lm_head(layer: Any, build: str) -> None:
    """Only its first product shows that it is one. Its weight stays, as the embedding may be it."""
    packed = cache(lambda: PackedLinear(layer.weight, build))

    def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return packed()(x, bias)

    if "apply" not in vars(layer.quant_method):  # A draft head shares the model's.
        replace(layer.quant_method, "apply", apply)


def _replace_norm(norm: Any, build: str) -> None:
    if not norm.has_weight or norm.variance_size_override is not None:
        return
    weight = norm.weight
    eps = norm.variance_epsilon

    def forward(x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        return layers.rms_norm(x, residual, weight, eps, build)

    replace(norm, "forward", forward)


def _replace_rotation(rotary: Any, build: str) -> None:
    table = rotary.cos_sin_cache.contiguous()
    settings = (table, rotary.head_size, rotary.is_neox_style, build)

    def forward(
        positions: Tensor, query: Tensor, key: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        query = layers.rotate(query, positions, *settings)
        if key is not None:
            key = layers.rotate(key, positions, *settings)
        return query, key

    replace(rotary, "forward", forward)
