"""Patches of how vLLM reads a model's configuration and finds its code."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.families import VERIFIED
from hpu_attn.vllm_plugin.translation.pooling import is_pooling
from hpu_attn.vllm_plugin.translation.support import check_model, check_window
from hpu_attn.vllm_plugin.versions import four_bit, hybrids, multimodal, since
from hpu_attn.vllm_plugin.versions.mends import note_mends
from hpu_attn.vllm_plugin.versions.restating import restate_config
from hpu_attn.vllm_plugin.versions.target_checks import require
from hpu_attn.vllm_plugin.versions.wrapping import edited

# Architectures, and the classes of `llamas.py` that serve them.
_LLAMAS = {
    "LlamaForCausalLM": "LlamaForCausalLM",
    "LlamaModel": "LlamaForCausalLM",
    "MistralModel": "LlamaForCausalLM",
    "Phi3ForCausalLM": "Phi3ForCausalLM",
    "Qwen2ForCausalLM": "Qwen2ForCausalLM",
    "Qwen2Model": "Qwen2ForCausalLM",
}


def create_checked_config(create: Callable[[Any], Any], arguments: Any) -> Any:
    """Create the ModelConfig, and correct and check it before vLLM derives anything from it."""
    multimodal.choose_classes(arguments)
    try:
        model = create(arguments)
    except ClassError as error:
        raise InputError(str(error)) from error
    except RuntimeError as error:
        # By its name, since older releases of transformers lack the class.
        if type(error).__name__ != "AmbiguousGlobalPerLayerAttributeError":
            raise
        raise InputError(
            f"{arguments.model} cannot be served: transformers {version('transformers')} gives "
            f"its sizes layer by layer, which vLLM {version('vllm')} cannot read. Install "
            "'transformers<5.15', and use a config.json without per_layer_config."
        ) from error
    multimodal.keep_chosen_class(model, arguments)
    restate_config(model)
    note_mends(model)
    four_bit.choose_dtype(model, arguments.dtype)
    check_window(model, arguments.disable_sliding_window)
    check_model(model)
    if is_pooling(model) and arguments.dtype == "auto" and model.dtype == torch.float16:
        model.dtype = torch.float32  # vLLM's choice is for GPUs. Most CPUs only emulate it.
    if model.is_hybrid:
        hybrids.settle_arguments(arguments)
    return model


def set_default_limits(
    set_defaults: Callable[..., None],
    arguments: Any,
    usage_context: Any,
    model_config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """On the CPU, give `vllm.LLM` the server's smaller steps for a pooling model."""
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    if is_pooling(model_config) and current_platform.device_type == "cpu":
        usage_context = UsageContext.OPENAI_API_SERVER
    set_defaults(arguments, usage_context, model_config, *args, **kwargs)


def drop_forced_backends(configs_by_architecture: dict[str, type]) -> None:
    for architecture in ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"):
        require(architecture in configs_by_architecture, f"MODELS_CONFIG_MAP lacks {architecture}")
        del configs_by_architecture[architecture]


def drop_jina_rotary(configs_by_architecture: dict[str, type]) -> None:
    require("XLMRobertaModel" in configs_by_architecture, "MODELS_CONFIG_MAP lacks XLMRobertaModel")
    del configs_by_architecture["XLMRobertaModel"]


def has_no_processor(*args: Any, **kwargs: Any) -> bool:
    return False


def register_llamas(registry: Any) -> None:
    """A class that another plugin has registered stays."""
    for name, ours in _LLAMAS.items():
        if getattr(registry.models[name], "class_name", "").startswith("Transformers"):
            registry.register_model(name, f"{__package__}.llamas:{ours}")


def names_in(model: Any) -> Callable[[list[str]], list[str]]:
    """Turns a checkpoint's names of weights into the model's, but joins no projections."""
    if not (mapper := getattr(model, "hf_to_vllm_mapper", None)):
        return list
    return (mapper.get_rename_mapper if since("0.30") else mapper.get_unstacked_mapper)().apply_list


def pre_norm_stacks() -> dict[type, type]:
    """The bodies, with their layers, that pass each projection straight to the next norm."""
    from vllm.model_executor.models import llama, mistral, qwen3

    stacks = {
        llama.LlamaModel: llama.LlamaDecoderLayer,
        mistral.MistralModel: mistral.MistralDecoderLayer,
        qwen3.Qwen3Model: qwen3.Qwen3DecoderLayer,
    }
    if not since("0.35"):
        from vllm.model_executor.models import qwen2

        stacks[qwen2.Qwen2Model] = qwen2.Qwen2DecoderLayer
    return stacks


def forget_rotary_embeddings() -> None:
    """Have the next model build its own, and not share those of an earlier one."""
    from vllm.model_executor.layers import rotary_embedding

    edited(rotary_embedding, "_ROPE_DICT").clear()


def leave_class_alone(model: Any, **arguments: Any) -> None:
    """We do not use vLLM's compiler, so transformers' class needs no change."""


class ClassError(Exception):
    """It is no ValueError, which pydantic would bury in a report on all of the arguments."""


def run_in_this_process(fn: Callable[[], object]) -> object:
    return fn()


@cache
def inspect_class(model_arch: str, model: Any) -> Any:
    is_ours = multimodal.is_our_image_class(model)
    if is_ours and (reason := multimodal.missing_extra(model_arch)):
        raise ClassError(reason)
    try:
        found = model.inspect_model_cls()
    except (ImportError, NotImplementedError) as error:  # Some modules import only on a GPU.
        raise ClassError(_why_not_imported(model_arch, error)) from error
    if found.supports_multimodal and not is_ours:
        raise ClassError(multimodal.why_refused(model_arch))
    return found


def _why_not_imported(architecture: str, error: Exception) -> str:
    from vllm.model_executor.models.registry import _MULTIMODAL_MODELS, _VLLM_MODELS

    if architecture in _MULTIMODAL_MODELS and architecture not in VERIFIED:
        return multimodal.why_refused(architecture)
    if architecture in _VLLM_MODELS and architecture not in VERIFIED:
        # Installing what it imports would only lead to the next refusal.
        return f"hpu_attn does not support {architecture}. See docs/models.md for what is served."
    cause = " ".join(str(error).split()).rstrip(".")
    return (
        f"{architecture} cannot be served, since vLLM cannot import its code: {cause}. "
        "Install what is missing."
    )
