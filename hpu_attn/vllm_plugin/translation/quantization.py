"""Which quantized checkpoints are served: those with FP8 (e4m3), int4 or MXFP4 weights."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card import is_host
from hpu_attn.device.cpu import CpuDevice
from hpu_attn.device.registry import device_for
from hpu_attn.vllm_plugin.translation.four_bit import NAMES, four_bit_format, unsupported_variants

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

    from hpu_attn.engine.options import Options


def check_quantization(model: "ModelConfig") -> None:
    if found := list(dict.fromkeys(_unsupported(model))):
        raise InputError(
            f"hpu_attn does not support weight quantization ({'; '.join(found)}), so it cannot "
            f"serve {model.architectures[0]} this way. {_way_out(model)}"
        )


def choose_cache_dtype(config: "VllmConfig") -> None:
    """A checkpoint can ask for an FP8 cache. vLLM heeds that only while it builds the layers."""
    asked = getattr(config.quant_config, "kv_cache_scheme", None)
    if asked and config.cache_config.cache_dtype == "auto":
        config.cache_config.cache_dtype = "fp8"


def fp8_blocks(model: "ModelConfig") -> list[tuple[int, int]]:
    """The rows and columns of each kind of block that has one scale in the checkpoint."""
    described = model.model_arch_config.quantization_config or {}
    blocks = [described.get("weight_block_size")]
    for group in _groups(described):
        weights = group.get("weights") or {}
        if weights.get("strategy") == "block":
            blocks.append(weights.get("block_structure"))
    return [_sizes(block) for block in blocks if block]


def has_fp8_blocks(model: "ModelConfig") -> bool:
    return bool(fp8_blocks(model))


def has_static_inputs(model: "ModelConfig") -> bool:
    """Whether the checkpoint must have an input scale for every one of its FP8 weights."""
    described = model.model_arch_config.quantization_config or {}
    if groups := _groups(described):
        inputs = [group.get("input_activations") for group in groups]
        return all(given and not given.get("dynamic") for given in inputs)
    return described.get("activation_scheme") == "static"


def keeps_fp8_blocks(options: "Options") -> bool:
    """Only a Gaudi gains by rounding such weights again: its FP8 product takes no blocks."""
    if options.settings.fp8_by_channel is None:
        # A dry run has only the profile to tell it which device it stands for.
        return isinstance(options.device, CpuDevice) or is_host(options.profile)
    return not options.settings.fp8_by_channel


def _way_out(model: "ModelConfig") -> str:
    """FP8 is advised only where the device has it."""
    stored = four_bit_format(model)
    if stored and not _fits_the_flag(model, stored):
        return "Serve it without that flag."
    if model.model_arch_config.quantization_config:
        advice = "Serve an unquantized checkpoint"
    else:
        advice = "Serve it without that flag"
    if _is_first_gaudi():
        return f"{advice}."
    others = "MXFP4" if model.hf_text_config.model_type == "gpt_oss" else "FP8 or int4"
    return (
        f"{advice}, with --quantization fp8 if it is too large, or serve an {others} checkpoint of "
        "a kind that docs/models.md lists. For an FP8 cache, use --kv-cache-dtype fp8."
    )


def _is_first_gaudi() -> bool:
    """It has neither FP8 nor operators for four-bit weights."""
    settings = Settings.from_env()
    name = settings.profile or device_for(settings.device or "hpu").runtime.profile_name()
    return load_profile(name).fp8_max is None


def _fits_the_flag(model: "ModelConfig", stored: str) -> bool:
    """Whether --quantization is left out, names this four-bit format, or converts MXFP4."""
    return model.quantization == stored or (stored, model.quantization) == ("mxfp4", "fp8")


def _groups(described: dict[str, Any]) -> list[dict[str, Any]]:
    """compressed-tensors has a scheme for each group of layers."""
    return list((described.get("config_groups") or {}).values())


def _sizes(block: Any) -> tuple[int, int]:
    """Older releases of compressed-tensors write "128x128"."""
    rows, columns = block.split("x") if isinstance(block, str) else block
    return int(rows), int(columns)


def _unsupported(model: "ModelConfig") -> Iterator[str]:
    described = model.model_arch_config.quantization_config or {}
    if stored := four_bit_format(model):
        yield from unsupported_variants(model, stored)
        if stored == "compressed-tensors":
            yield from (f"{stored} with {part}" for part in _unsupported_extras(described))
        if not _fits_the_flag(model, stored):
            yield f"--quantization {model.quantization} for a checkpoint in {stored}"
        if _is_first_gaudi():
            yield f"{stored} on a first Gaudi"
    elif model.quantization == "fp8":
        for key in ("fmt", "store_dtype"):
            if described.get(key) not in (None, "e4m3", "float8_e4m3fn"):
                yield f"fp8 with {key} {described[key]}"
    elif model.quantization == "compressed-tensors":
        yield from (f"compressed-tensors with {part}" for part in _unsupported_parts(described))
    elif model.quantization and not described and model.quantization in NAMES:
        yield f"{model.quantization} without a quantization_config in config.json"
    elif model.quantization:
        yield model.quantization
    if model.quantization_config is not None:
        yield "--quantization-config or a shorthand for it"


def _unsupported_extras(described: dict[str, Any]) -> Iterator[str]:
    """What compressed-tensors may describe beside its weights and their inputs."""
    if described.get("transform_config"):
        yield "transforms"
    if (described.get("sparsity_config") or {}).get("targets"):
        yield "sparsity"
    yield from _unless_fp8("KV cache", described.get("kv_cache_scheme"), "tensor")
    if any(group.get("output_activations") for group in _groups(described)):
        yield "quantized outputs"


def _unsupported_parts(described: dict[str, Any]) -> Iterator[str]:
    yield from _unsupported_extras(described)
    for group in _groups(described):
        yield from _unless_fp8("weights", group.get("weights"), "tensor", "channel", "block")
        inputs = group.get("input_activations") or {}
        dynamic = ("token", "group") if inputs.get("dynamic") else ()
        yield from _unless_fp8("activations", inputs, "tensor", *dynamic)


def _unless_fp8(what: str, numbers: dict[str, Any] | None, *strategies: str) -> Iterator[str]:
    if not numbers:
        return
    if (kind := f"{numbers.get('type', 'int')}{numbers.get('num_bits', 8)}") != "float8":
        yield f"{kind} {what}"
    elif not numbers.get("symmetric", True):
        yield f"asymmetric {what}"
    elif (strategy := numbers.get("strategy")) not in strategies:
        yield f"{what} scaled by {strategy}"
