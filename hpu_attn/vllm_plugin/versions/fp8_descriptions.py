"""Has vLLM take the FP8 checkpoints of NVIDIA's ModelOpt and of Meta's FBGEMM for its own "fp8".

Their tensors are the same, and only the quantization_config is written in another way.
"""

from typing import Any

_MODELOPT_ACTIVATIONS = {"FP8": "static", "FP8_PER_CHANNEL_PER_TOKEN": "dynamic"}


def describe_as_fp8(model: Any) -> None:
    described = model.model_arch_config.quantization_config
    if described and (translated := _as_fp8(described)):
        if model.quantization == described["quant_method"]:
            model.quantization = "fp8"
        model.model_arch_config.quantization_config = translated
        model.hf_config.quantization_config = translated


def _as_fp8(described: dict[str, Any]) -> dict[str, Any] | None:
    if described["quant_method"] == "fbgemm_fp8":
        return _fp8("dynamic", described.get("modules_to_not_convert"))
    if described["quant_method"] == "modelopt":
        settings = described.get("quantization", described)  # as in hf_quant_config.json
        if activations := _MODELOPT_ACTIVATIONS.get(str(settings.get("quant_algo")).upper()):
            return _fp8(activations, settings.get("exclude_modules") or settings.get("ignore"))
    return None


def _fp8(activations: str, unquantized: list[str] | None) -> dict[str, Any]:
    return {"quant_method": "fp8", "activation_scheme": activations, "ignored_layers": unquantized}
