"""vLLM's description of a checkpoint in AWQ, GPTQ or MXFP4, with our layers."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig

from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.config.errors import InputError
from hpu_attn.cost.card import is_host
from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.device.registry import device_for
from hpu_attn.vllm_plugin.layers.fp8_checkpoint import is_widened
from hpu_attn.vllm_plugin.layers.gpt_oss_experts import GptOssExpertsMethod
from hpu_attn.vllm_plugin.layers.int4_layers import Int4ExpertsMethod, Int4Linears
from hpu_attn.vllm_plugin.translation.config import options_of
from hpu_attn.vllm_plugin.translation.four_bit import (
    NAMES,
    Described,
    described_group_size,
    description_of,
    four_bit_format,
)
from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides()
class FourBitFormat(QuantizationConfig):
    """`check_quantization` has refused every variant that we do not serve."""

    def __init__(self, described: Described) -> None:
        super().__init__()
        self._described = described
        [self._name] = [name for name in NAMES if described["quant_method"] in NAMES[name]]

    @classmethod
    def from_config(cls, config: Described) -> "FourBitFormat":
        return cls(config)

    def get_name(self) -> str:
        return self._name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            if self._name == "mxfp4":
                return gpt_oss_method(layer, is_mxfp4=True)
            names = [f"{prefix}.0.{layer.ckpt_down_proj_name}"]
        elif isinstance(layer, LinearBase):
            if self._name == "mxfp4":  # gpt-oss has only its experts in MXFP4.
                return UnquantizedLinearMethod()
            parent, _, leaf = prefix.rpartition(".")
            parts = self.packed_modules_mapping.get(leaf, [])
            names = [prefix, *(f"{parent}.{part}" for part in parts)]
        else:
            return None
        return int4_method(layer, prefix, described_group_size(self._described, names))


def read_four_bit(read: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    if four_bit_format(model_config) in NAMES:
        return FourBitFormat(description_of(model_config))
    return read(model_config, load_config)


def int4_method(layer: Any, prefix: str, described_group_size: int | None) -> Any:
    """For a linear layer, or a layer's routed experts."""
    if isinstance(layer, RoutedExperts):
        return Int4ExpertsMethod(layer, described_group_size)
    return UnquantizedLinearMethod() if is_widened(prefix) else Int4Linears(described_group_size)


def gpt_oss_method(layer: Any, is_mxfp4: bool) -> GptOssExpertsMethod:
    """For experts that stay in MXFP4, or that --quantization fp8 converts."""
    config = get_current_vllm_config()
    model = config.model_config
    device = config.device_config.device
    profile = options_of(config, device_for(device)).profile
    is_on_card = has_fused_layers(device) and not (device.type == "meta" and is_host(profile))
    if is_on_card and model.dtype != torch.bfloat16:
        raise InputError(
            f"A Gaudi runs gpt-oss's {model.quantization} experts only in bfloat16. "
            "Leave out --dtype."
        )
    maximum = fp8_max(profile) if model.quantization == "fp8" else None
    return GptOssExpertsMethod(layer, is_mxfp4, maximum)
