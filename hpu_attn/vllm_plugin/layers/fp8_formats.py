"""vLLM's two formats of FP8 checkpoints, with our layers in place of its GPU kernels."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.config.errors import InputError
from hpu_attn.device.registry import device_for
from hpu_attn.vllm_plugin.layers.four_bit_formats import gpt_oss_method, int4_method
from hpu_attn.vllm_plugin.layers.fp8_experts import Fp8ExpertsMethod
from hpu_attn.vllm_plugin.layers.fp8_linears import Fp8Linears
from hpu_attn.vllm_plugin.layers.fp8_scheme import Scheme
from hpu_attn.vllm_plugin.translation.config import options_of
from hpu_attn.vllm_plugin.translation.four_bit import WHOLE_ROW, four_bit_format
from hpu_attn.vllm_plugin.translation.quantization import keeps_fp8_blocks
from hpu_attn.vllm_plugin.versions.patch_record import When
from hpu_attn.vllm_plugin.versions.wrapping import apply, overrides, replace

_KV_SCALE = re.compile(r"\.self_attn\.(?:mla_attn\.)*attn\.([qkv]_(?:scale|zero_point))$")


@overrides()
class _LatentScales(QuantizationConfig):
    def get_cache_scale_mapper(self) -> WeightsMapper:
        """vLLM renames KV scales to where plain attention has them, so MLA would lose its own."""
        mapper = super().get_cache_scale_mapper()
        if not get_current_vllm_config().model_config.use_mla:
            return mapper
        renamed = {_KV_SCALE: r".self_attn.mla_attn.mla_attn.\1"}
        return mapper | WeightsMapper(orig_to_new_regex=renamed)


@overrides()
class Fp8Format(_LatentScales, Fp8Config):
    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [*super().get_supported_act_dtypes(), torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return super().get_quant_method(layer, prefix)  # It loads the KV scales.
        if is_layer_skipped(prefix, self.ignored_layers, self.packed_modules_mapping):
            return _unquantized(layer)
        if self.is_checkpoint_fp8_serialized:
            return _quantized(layer, self.activation_scheme, self.weight_block_size)
        if isinstance(layer, RoutedExperts) and layer.moe_config.has_bias:
            return gpt_oss_method(layer, is_mxfp4=False)
        # A router is small, and its rounding would change which experts a token gets. So are
        # the gates of Gated DeltaNet, whose errors would add up in the state.
        if prefix.endswith((".gate", ".router", ".in_proj_ba")):
            return _unquantized(layer)
        return _quantized(layer, "dynamic", converts=True)


@overrides(adds=["_scheme_of"])
class CompressedTensorsFormat(_LatentScales, CompressedTensorsConfig):
    """`check_quantization` has refused every scheme but those of FP8 and int4."""

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, VocabParallelEmbedding):  # If it is stored in FP8, it is widened.
            return None
        if not isinstance(layer, LinearBase | RoutedExperts):
            return super().get_quant_method(layer, prefix)
        found = self._scheme_of(layer, prefix)
        if four_bit_format(get_current_vllm_config().model_config):
            group_size = (found["weights"].group_size or WHOLE_ROW) if found else None
            return int4_method(layer, prefix, group_size)
        if not found:
            return _unquantized(layer)
        weights = found["weights"]
        given = found["input_activations"]
        inputs = "unquantized" if given is None else "dynamic" if given.dynamic else "static"
        return _quantized(layer, inputs, weights.block_structure)

    def _scheme_of(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return self.get_scheme_dict(layer, prefix)
        # The checkpoint knows each expert as three linear layers.
        parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        linear = torch.nn.Linear(1, 1, device="meta")
        first, *others = (self.get_scheme_dict(linear, f"{prefix}.0.{part}") for part in parts)
        if any(other != first for other in others):
            raise InputError(f"The projections of the experts in {prefix} are not quantized alike.")
        return first


@cache
def register_formats() -> None:
    register_quantization_config("fp8")(Fp8Format)
    register_quantization_config("compressed-tensors")(CompressedTensorsFormat)
    apply(When.QUANTIZATION_IS_CHOSEN)


def read_or_convert(read: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    """The checkpoint's own format, or ours if --quantization fp8 is to convert its weights."""
    if model_config.quantization != "fp8" or model_config.model_arch_config.quantization_config:
        return read(model_config, load_config)
    config = Fp8Format()
    replace(config, "is_checkpoint_fp8_serialized", False)
    return config


def _unquantized(layer: Any) -> Any:
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _quantized(layer: Any, inputs: Any, block: Any = None, *, converts: bool = False) -> Any:
    config = get_current_vllm_config()
    options = options_of(config, device_for(config.device_config.device))
    scheme = Scheme(
        converts=converts,
        inputs=inputs,
        stored_block_width=block[1] if block else None,
        maximum=fp8_max(options.profile),
        keeps_blocks=keeps_fp8_blocks(options),
    )
    return Fp8Linears(scheme) if isinstance(layer, LinearBase) else Fp8ExpertsMethod(layer, scheme)
