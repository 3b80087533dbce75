"""Which quantized checkpoints are served: those with FP8 (e4m3) weights, KV scales or both."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hpu_attn.errors import InputError

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_WAY_OUT = (
    "Serve an FP8 checkpoint (fp8 or compressed-tensors) or an unquantized one, which "
    "--quantization fp8 converts as it is loaded. For an FP8 cache, use --kv-cache-dtype fp8."
)


def check_quantization(model: "ModelConfig") -> None:
    if found := list(dict.fromkeys(_unsupported(model))):
        raise InputError(
            f"hpu_attn does not support weight quantization ({'; '.join(found)}), so it cannot "
            f"serve {model.architectures[0]} this way. {_WAY_OUT}"
        )


def choose_cache_dtype(config: "VllmConfig") -> None:
    """A checkpoint can ask for an FP8 cache. vLLM heeds that only while it builds the layers."""
    asked = getattr(config.quant_config, "kv_cache_scheme", None)
    if asked and config.cache_config.cache_dtype == "auto":
        config.cache_config.cache_dtype = "fp8"


def _unsupported(model: "ModelConfig") -> Iterator[str]:
    described = model.model_arch_config.quantization_config or {}
    if model.quantization == "fp8":
        for key in ("fmt", "store_dtype"):
            if described.get(key) not in (None, "e4m3", "float8_e4m3fn"):
                yield f"fp8 with {key} {described[key]}"
    elif model.quantization == "compressed-tensors":
        yield from (f"compressed-tensors with {part}" for part in _unsupported_parts(described))
    elif model.quantization:
        yield model.quantization
    if model.quantization_config is not None:
        yield "--quantization-config or a shorthand for it"


def _unsupported_parts(described: dict[str, Any]) -> Iterator[str]:
    if described.get("transform_config"):
        yield "transforms"
    if (described.get("sparsity_config") or {}).get("targets"):
        yield "sparsity"
    yield from _unless_fp8("KV cache", described.get("kv_cache_scheme"), "tensor")
    for group in (described.get("config_groups") or {}).values():
        yield from _unless_fp8("weights", group.get("weights"), "tensor", "channel", "block")
        inputs = group.get("input_activations") or {}
        dynamic = ("token", "group") if inputs.get("dynamic") else ()
        yield from _unless_fp8("activations", inputs, "tensor", *dynamic)
        if group.get("output_activations"):
            yield "quantized outputs"


def _unless_fp8(what: str, numbers: dict[str, Any] | None, *strategies: str) -> Iterator[str]:
    if not numbers:
        return
    if (kind := f"{numbers.get('type', 'int')}{numbers.get('num_bits', 8)}") != "float8":
        yield f"{kind} {what}"
    elif not numbers.get("symmetric", True):
        yield f"asymmetric {what}"
    elif (strategy := numbers.get("strategy")) not in strategies:
        yield f"{what} scaled by {strategy}"
