"""Makes vLLM take a multimodal checkpoint for a text model, and refuse a request's images."""

import logging
from typing import Any, NoReturn

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.families import HYBRIDS, TEXT_ARCHITECTURES
from hpu_attn.vllm_plugin.translation.validation import RequestError

_TEXT_MODELS = "hpu_attn.vllm_plugin.layers.text_model"


def register_text_models(registry: Any) -> None:
    for architecture in TEXT_ARCHITECTURES:
        registry.register_model(architecture, _class_for(architecture))


def _class_for(architecture: str) -> str:
    is_hybrid = TEXT_ARCHITECTURES[architecture] in HYBRIDS
    return f"{_TEXT_MODELS}:HybridTextModel" if is_hybrid else f"{_TEXT_MODELS}:TextModel"


def choose_text_model(model: Any, arguments: Any) -> None:
    """If the ModelConfig is multimodal, have every process build its text model, or refuse it."""
    name = model.architectures[0]
    if name not in TEXT_ARCHITECTURES:
        return
    if TEXT_ARCHITECTURES[name] == "MistralForCausalLM" and (model.is_moe or model.is_deepseek_mla):
        raise InputError(
            f"hpu_attn does not support a {name} whose text model has experts or MLA, such as "
            "Mistral Large 3. See docs/models.md for what is served."
        )
    if not (arguments.language_model_only or _allows_no_media(model, arguments)):
        raise InputError(
            f"hpu_attn does not support multimodal inputs, which {name} takes. Serve a checkpoint "
            "like this with --language-model-only, which loads its text model alone."
        )
    model.model_class_overrides = {name: _class_for(name)} | model.model_class_overrides


def _allows_no_media(model: Any, arguments: Any) -> bool:
    """Whether --limit-mm-per-prompt is 0 for all that the model takes, which vLLM reads so too."""
    modalities = ["image"]
    if getattr(model.hf_config, "video_token_id", None) is not None:
        modalities.append("video")
    if getattr(model.hf_config, "audio_config", None):
        modalities.append("audio")
    limits = [arguments.limit_mm_per_prompt.get(modality) for modality in modalities]
    return all((limit.get("count") if isinstance(limit, dict) else limit) == 0 for limit in limits)


def why_refused(architecture: str) -> str:
    """`architecture` names one of vLLM's multimodal classes."""
    if architecture.startswith("Transformers"):
        return (
            "hpu_attn does not support multimodal models by transformers' code. Use --model-impl "
            "vllm, with a checkpoint that docs/models.md lists for --language-model-only."
        )
    return (
        f"hpu_attn does not support the multimodal model {architecture}. docs/models.md lists "
        "those whose text is served."
    )


def refuse_media(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RequestError("hpu_attn serves text only. Leave out the request's image, video or audio.")


def hide_missing_decoder(record: logging.LogRecord) -> bool:
    return "torchcodec" not in record.getMessage()


def hide_replaced_class(record: logging.LogRecord) -> bool:
    return _TEXT_MODELS not in record.getMessage()
