"""Has vLLM build our classes for a multimodal checkpoint: with its images, or its text alone."""

import logging
from importlib.util import find_spec
from typing import Any, NoReturn

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.families import HYBRIDS, TEXT_ARCHITECTURES
from hpu_attn.vllm_plugin.translation.image_families import IMAGE_FAMILIES
from hpu_attn.vllm_plugin.translation.image_requests import with_default_count
from hpu_attn.vllm_plugin.translation.validation import RequestError
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.wrapping import edited, replace

_TEXT_MODELS = "hpu_attn.vllm_plugin.layers.text_model"
_IMAGE_MODELS = "hpu_attn.vllm_plugin.layers.image_model"


def choose_classes(arguments: Any) -> None:
    """Register our classes for these EngineArgs, before vLLM knows the architecture."""
    from vllm import ModelRegistry
    from vllm.config import model as model_config
    from vllm.model_executor.model_loader import utils

    for architecture in TEXT_ARCHITECTURES:
        ModelRegistry.register_model(architecture, _class_for(architecture, arguments))
    # An earlier engine of this process may have served the same checkpoint in the other way.
    edited(model_config, "_REGISTERED_MODEL_CLASS_OVERRIDES").clear()
    edited(utils, "_MODEL_ARCH_BY_HASH").clear()
    limits = with_default_count(arguments.limit_mm_per_prompt) | {"video": 0, "audio": 0}
    if _wants_images(arguments):  # vLLM then builds no tower and reserves no room for the others.
        replace(arguments, "limit_mm_per_prompt", limits)


def keep_chosen_class(model: Any, arguments: Any) -> None:
    """If the ModelConfig is multimodal, have every process build the same class, or refuse it."""
    name = model.architectures[0]
    if name not in TEXT_ARCHITECTURES:
        return
    if TEXT_ARCHITECTURES[name] == "MistralForCausalLM" and (model.is_moe or model.is_deepseek_mla):
        raise InputError(
            f"hpu_attn does not support a {name} whose text model has experts or MLA, such as "
            "Mistral Large 3. See docs/models.md for what is served."
        )
    if _wants_images(arguments) and name not in IMAGE_FAMILIES:
        raise InputError(
            f"hpu_attn does not support the images of {name}. Serve it with --language-model-only, "
            "which loads its text model alone."
        )
    if _wants_images(arguments) and TEXT_ARCHITECTURES[name] in HYBRIDS:
        _check_hybrid_takes_images(arguments)
    model.model_class_overrides = {name: _class_for(name, arguments)} | model.model_class_overrides


def _check_hybrid_takes_images(arguments: Any) -> None:
    """Before 0.30, a chunk that stops before an image is moved back to the end of a block.

    The image before it then never leaves the encoder cache, and the request waits for ever.
    """
    if not since("0.30") and arguments.enable_prefix_caching is not False:
        raise InputError(
            "Before vLLM 0.30, a hybrid model with prefix caching can hang on a prompt with two "
            "images. Use vLLM 0.30, or add --no-enable-prefix-caching or --language-model-only."
        )


def _class_for(architecture: str, arguments: Any) -> str:
    if _wants_images(arguments) and architecture in IMAGE_FAMILIES:
        return f"{_IMAGE_MODELS}:{architecture}"
    is_hybrid = TEXT_ARCHITECTURES[architecture] in HYBRIDS
    return f"{_TEXT_MODELS}:HybridTextModel" if is_hybrid else f"{_TEXT_MODELS}:TextModel"


def _wants_images(arguments: Any) -> bool:
    limit = arguments.limit_mm_per_prompt.get("image")
    count = limit.get("count") if isinstance(limit, dict) else limit
    return not arguments.language_model_only and count != 0


def is_our_image_class(registered: Any) -> bool:
    """`registered` is an entry of vLLM's registry of models."""
    return getattr(registered, "module_name", None) == _IMAGE_MODELS


def missing_extra(architecture: str) -> str | None:
    """Say what has to be installed for this architecture's images, if anything."""
    missing = [name for name in IMAGE_FAMILIES[architecture].packages if not find_spec(name)]
    if not missing:
        return None
    return (
        f"{architecture} needs {' and '.join(missing)} for its images. Install hpu-attn[images], "
        "or serve its text alone with --language-model-only."
    )


def encoder_cache_tokens(config: Any) -> int:
    """Give the number of tokens whose embeddings the scheduler lets the workers keep."""
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget

    return MultiModalBudget(config, MULTIMODAL_REGISTRY).encoder_cache_size


def keep_all_pixels(mm_features: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
    return mm_features


def mistrals_token_grid(self: Any, *, image_width: int, image_height: int) -> tuple[int, int]:
    """Give the columns and rows as vLLM's base class does, which agrees with the processor."""
    base: Any = super(type(self), self)
    return base.get_patch_grid_size(image_width=image_width, image_height=image_height)


def why_refused(architecture: str) -> str:
    """`architecture` names one of vLLM's multimodal classes."""
    if architecture.startswith("Transformers"):
        return (
            "hpu_attn does not support multimodal models by transformers' code. Use --model-impl "
            "vllm, with a checkpoint that docs/models.md lists."
        )
    return (
        f"hpu_attn does not support the multimodal model {architecture}. docs/models.md lists "
        "those that are served."
    )


def refuse_media() -> NoReturn:
    raise RequestError("hpu_attn serves text only. Leave out the request's image, video or audio.")


def hide_missing_decoder(record: logging.LogRecord) -> bool:
    return "torchcodec" not in record.getMessage()


def hide_replaced_class(record: logging.LogRecord) -> bool:
    return not any(ours in record.getMessage() for ours in (_TEXT_MODELS, _IMAGE_MODELS))
