"""Makes vLLM take a multimodal checkpoint for a text model, and refuse a request's images."""

import logging
from functools import partial
from typing import Any, NoReturn

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.families import TEXT_ARCHITECTURES
from hpu_attn.vllm_plugin.translation.validation import RequestError
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.wrapping import filter_log, replace

_TEXT_MODEL = "hpu_attn.vllm_plugin.layers.text_model:TextModel"


def register_text_models() -> None:
    """Call it before the front end reads a model's configuration."""
    from vllm import ModelRegistry
    from vllm.renderers.base import BaseRenderer

    if since("0.35"):
        from vllm.renderers.chat_utils.item_tracker import BaseMultiModalItemTracker
    else:
        from vllm.entrypoints.chat_utils import BaseMultiModalItemTracker

    for architecture in TEXT_ARCHITECTURES:
        ModelRegistry.register_model(architecture, _TEXT_MODEL)
    # vLLM's own answer would be that the checkpoint is not multimodal.
    replace(BaseMultiModalItemTracker, "_validate_add", refuse_media)
    replace(BaseRenderer, "_process_multimodal", refuse_media)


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
    model.model_class_overrides = {name: _TEXT_MODEL} | model.model_class_overrides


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


def hide_idle_warnings() -> None:
    """Each process would warn that a replaced model class is meant for debugging.

    From 0.35 vLLM would also print a traceback because a decoder of video is not installed.
    """
    filter_log("vllm.utils.import_utils", "torchcodec", partial(_lacks, "torchcodec"))
    filter_log("vllm.config.model", "model_class_overrides", partial(_lacks, _TEXT_MODEL))


def _lacks(text: str, record: logging.LogRecord) -> bool:
    return text not in record.getMessage()
