"""What a quantization_config says of four-bit weights: int4 in three formats, and MXFP4."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from hpu_attn.ops.int4_matrix import GROUP_SIZES

if TYPE_CHECKING:
    from vllm.config import ModelConfig

Described = dict[str, Any]  # a checkpoint's quantization_config
Format = Literal["awq", "gptq", "compressed-tensors", "mxfp4"]

WHOLE_ROW = -1  # the group size of weights with one scale for each row
# What --quantization may say of each format: its name here, in vLLM and in vllm-gaudi.
NAMES: dict[Format, tuple[str, ...]] = {
    "awq": ("awq", "auto_awq", "awq_hpu"),
    "gptq": ("gptq", "auto_gptq", "gptq_hpu"),
    "mxfp4": ("mxfp4", "gpt_oss_mxfp4"),
}


def description_of(model: "ModelConfig") -> Described:
    return model.model_arch_config.quantization_config or {}


def four_bit_format(model: "ModelConfig") -> Format | None:
    """The checkpoint's format, also where it is of a variant that is refused."""
    described = description_of(model)
    for name, spellings in NAMES.items():
        if described.get("quant_method") in spellings:
            return name
    if described.get("quant_method") == "compressed-tensors" and any(map(is_int4, _all(described))):
        return "compressed-tensors"
    return None


def is_int4(weights: Described) -> bool:
    """`weights` is that part of one of compressed-tensors' groups."""
    return weights.get("type", "int") == "int" and weights.get("num_bits") == 4


def is_symmetric(described: Described) -> bool:
    """Whether it says that every zero point is in the middle of the range."""
    if described["quant_method"] == "compressed-tensors":
        return all(weights.get("symmetric", True) for weights in _all(described))
    return all(settings.get("sym") for settings in _gptq_settings(described))


def zero_offset(described: Described) -> int:
    """GPTQ's first format stores each zero point less one."""
    return int(described["quant_method"] in NAMES["gptq"] and _gptq_layout(described) == "gptq")


def described_group_size(described: Described, names: list[str]) -> int | None:
    """That of the modules with these names in AWQ or GPTQ, or None if they are unquantized.

    The checkpoint's tensors have the last word, so this decides only where there are none.
    """
    for left_out in described.get("modules_to_not_convert") or ():
        if any(_holds(name, left_out) for name in names):
            return None
    listed: list[str] = []
    for entry in described.get("modules_in_block_to_quantize") or ():
        listed += [entry] if isinstance(entry, str) else entry
    if listed and not any(_holds(name, module) for name in names for module in listed):
        return None
    for pattern, changes in (described.get("dynamic") or {}).items():
        expression = pattern.removeprefix("-:").removeprefix("+:")
        if any(re.match(expression, name) for name in names):
            return None if pattern.startswith("-:") else _group_size(described | changes)
    return _group_size(described)


def unsupported_variants(model: "ModelConfig", stored: Format) -> Iterator[str]:
    described = description_of(model)
    model_type = model.hf_text_config.model_type
    if stored == "mxfp4":
        if model_type != "gpt_oss":
            yield f"mxfp4 in a {model_type} model"
        return
    if model_type in ("gpt_oss", "gpt2"):  # vLLM's loaders transpose their matrices.
        yield f"{stored} in a {model_type} model"
    parts = {"awq": _of_awq, "gptq": _of_gptq, "compressed-tensors": _of_compressed_tensors}
    yield from (f"{stored} with {part}" for part in parts[stored](described))


def _of_awq(described: Described) -> Iterator[str]:
    yield from _unless_served(described.get("bits", described.get("w_bit")), _group_size(described))
    layout = str(described.get("version") or described.get("format") or "gemm").lower()
    if layout != "gemm":
        yield f"version {layout}"
    if str(described.get("backend")).lower() in ("llm-awq", "llm_awq"):
        yield "the backend llm-awq"
    if not described.get("zero_point", True):
        yield "zero_point false"


def _of_gptq(described: Described) -> Iterator[str]:
    if (layout := _gptq_layout(described)) not in ("gptq", "gptq_v2"):
        yield f"checkpoint_format {layout}"
    if (dtype := described.get("pack_dtype", "int32")) != "int32":
        yield f"pack_dtype {dtype}"
    if described.get("rotation"):
        yield "rotation"
    for settings in _gptq_settings(described):
        group_size = _group_size(settings)
        yield from _unless_served(settings.get("bits"), group_size)
        keeps_order = group_size == WHOLE_ROW or settings.get("static_groups")
        if settings.get("desc_act") and not keeps_order:
            yield "desc_act"


def _of_compressed_tensors(described: Described) -> Iterator[str]:
    for group in described["config_groups"].values():
        weights = group.get("weights") or {}
        if not is_int4(weights):
            yield "int4 beside weights of another kind"
            continue
        if (layout := group.get("format") or described.get("format")) != "pack-quantized":
            yield f"int4 in the format {layout}"
        if (strategy := weights.get("strategy")) == "group":
            yield from _unless_served(4, weights.get("group_size"))
        elif strategy != "channel":
            yield f"int4 scaled by {strategy}"
        if weights.get("actorder") in (True, "group", "dynamic"):
            yield "actorder by group"
        if group.get("input_activations"):
            yield "int4 and quantized activations"
    if len({weights.get("symmetric", True) for weights in _all(described)}) > 1:
        yield "both symmetric and asymmetric weights"


def _unless_served(bits: object, group_size: object) -> Iterator[str]:
    if bits != 4:
        yield f"{bits} bits"
    larger = (256, 512, 1024)
    if group_size not in (WHOLE_ROW, *GROUP_SIZES, *larger):
        yield f"groups of {group_size}"


def _all(described: Described) -> list[Described]:
    """How each of compressed-tensors' groups has its weights."""
    return [group.get("weights") or {} for group in (described.get("config_groups") or {}).values()]


def _gptq_settings(described: Described) -> list[Described]:
    """The general ones, and those of each set of layers that departs from them."""
    departures = (described.get("dynamic") or {}).items()
    quantized = [changes for pattern, changes in departures if not pattern.startswith("-:")]
    return [described, *(described | changes for changes in quantized)]


def _gptq_layout(described: Described) -> str:
    if described.get("is_marlin_format"):
        return "marlin"
    return str(described.get("checkpoint_format") or described.get("format") or "gptq").lower()


def _group_size(settings: Described) -> int:
    size: Any = settings.get("group_size", settings.get("q_group_size", 128))
    return size


def _holds(name: str, module: str) -> bool:
    """Whether `name` is that module or within it. vLLM's names differ before "layers"."""
    module = re.sub(r"^(model\.|language_model\.)+", "", module).strip(".")
    return f".{module}." in f".{name}."
