"""Patches of how vLLM reads a model's configuration and finds its code."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.families import VERIFIED
from hpu_attn.vllm_plugin.versions import multimodal, since
from hpu_attn.vllm_plugin.versions.fp8_descriptions import accept_fp8_descriptions
from hpu_attn.vllm_plugin.versions.mends import note_mends
from hpu_attn.vllm_plugin.versions.restating import restate_config
from hpu_attn.vllm_plugin.versions.wrapping import replace, require, wrap

_LLAMAS = ("LlamaForCausalLM", "Phi3ForCausalLM", "Qwen2ForCausalLM")


@cache
def check_each_model(check: Callable[[Any], None]) -> None:
    """Make vLLM call `check` with each ModelConfig, before it derives anything from it.

    The platform's own hook comes after vLLM has set up the model's quantization and kernels, which
    can fail first and name another cause.
    """
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    def checked(create: Callable[[Any], Any], arguments: Any) -> Any:
        try:
            model = create(arguments)
        except _ClassError as error:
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
        multimodal.choose_text_model(model, arguments)
        restate_config(model)
        note_mends(model)
        check(model)
        return model

    wrap(EngineArgs, "create_model_config", checked)
    _inspect_models_in_this_process()
    multimodal.register_text_models()
    accept_fp8_descriptions()
    adapt_choice_of_classes()
    # All that these entries do is to force one of the GPU's attention backends.
    for architecture in ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"):
        require(architecture in MODELS_CONFIG_MAP, f"MODELS_CONFIG_MAP lacks {architecture}")
        del MODELS_CONFIG_MAP[architecture]


def adapt_choice_of_classes() -> None:
    """Call it in every process. A class that another plugin has registered stays."""
    if not since("0.35"):
        return
    from vllm import ModelRegistry
    from vllm.config import model

    # To learn whether a model transcribes speech, vLLM would import its image processor.
    replace(model, "processor_has_attr", lambda *args, **kwargs: False)
    for name in _LLAMAS:
        if getattr(ModelRegistry.models[name], "class_name", "") == "TransformersForCausalLM":
            ModelRegistry.register_model(name, f"{__package__}.llamas:{name}")


def convert_to_fp8_by(kind: Any) -> None:
    """For an unquantized checkpoint, vLLM from 0.30 passes over the class registered for "fp8"."""
    if not since("0.30"):
        return
    from vllm.model_executor.model_loader import weight_utils

    def read_or_convert(read: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
        if model_config.quantization != "fp8" or model_config.model_arch_config.quantization_config:
            return read(model_config, load_config)
        config = kind()
        replace(config, "is_checkpoint_fp8_serialized", False)
        return config

    wrap(weight_utils, "get_quant_config", read_or_convert)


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
    """vLLM shares them between the models of a process, though some, like ERNIE, change theirs."""
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    _ROPE_DICT.clear()


def leave_transformers_classes_alone() -> None:
    """vLLM would change them for its own compiler, which we do not use.

    transformers could then no longer run a model of that class in this process.
    """
    from vllm.model_executor.models.transformers.base import Base

    replace(Base, "_decorate_for_torch_compile", lambda self, **arguments: None)


class _ClassError(Exception):
    """It is no ValueError, which pydantic would bury in a report on all of the arguments."""


def _inspect_models_in_this_process() -> None:
    """vLLM imports a model's class in a new process, to keep CUDA out of this one.

    That costs a second import of vLLM, and the cause of a failure reaches only the log.
    """
    from vllm.model_executor.models import registry

    @cache
    def inspect(model_arch: str, model: Any) -> Any:
        try:
            found = model.inspect_model_cls()
        except ImportError as error:
            raise _ClassError(_why_not_imported(model_arch, error)) from error
        if found.supports_multimodal:  # vLLM would go on to load its image processor.
            raise _ClassError(multimodal.why_refused(model_arch))
        return found

    replace(registry, "_run_in_subprocess", lambda fn: fn())
    replace(registry, "_try_inspect_model_cls", inspect)


def _why_not_imported(architecture: str, error: ImportError) -> str:
    from vllm.model_executor.models.registry import _MULTIMODAL_MODELS, _VLLM_MODELS

    if architecture in _MULTIMODAL_MODELS:
        return multimodal.why_refused(architecture)
    if architecture in _VLLM_MODELS and architecture not in VERIFIED:
        # Installing what it imports would only lead to the next refusal.
        return f"hpu_attn does not support {architecture}. See docs/models.md for what is served."
    cause = " ".join(str(error).split()).rstrip(".")
    return (
        f"{architecture} cannot be served, since vLLM cannot import its code: {cause}. "
        "Install what is missing."
    )
