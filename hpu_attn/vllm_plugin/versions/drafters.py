"""Has vLLM configure a drafter, and derives the VllmConfig under which it is built."""

from collections.abc import Callable
from copy import copy, deepcopy
from importlib.metadata import version
from typing import Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.families import TEXT_ARCHITECTURES
from hpu_attn.vllm_plugin.translation.speculation import (
    MTP_ARCHITECTURES,
    check_drafter,
    check_method,
)
from hpu_attn.vllm_plugin.translation.support import check_model
from hpu_attn.vllm_plugin.versions.models import ClassError
from hpu_attn.vllm_plugin.versions.restating import restate_config, withhold_unused_window

_QWEN_HEAD = "hpu_attn.vllm_plugin.layers.qwen_head:QwenHead"


def create_checked_config(
    create: Callable[..., Any], arguments: Any, target_model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Create the SpeculativeConfig, and correct and check its drafter as any model is."""
    method = (arguments.speculative_config or {}).get("method")
    check_method(method, target_model_config)
    try:
        asked = create(arguments, target_model_config, *args, **kwargs)
    except ClassError as error:
        raise InputError(str(error)) from error
    except NotImplementedError as error:  # as 0.26 does for a Qwen3.5 that was saved as text alone
        raise InputError(
            f"vLLM {version('vllm')} cannot speculate by {method} with {target_model_config.model}."
        ) from error
    if asked is None:
        return None
    drafter = asked.draft_model_config
    if method == "draft_model" and (asked.method != method or "MTP" in drafter.architectures[0]):
        raise InputError(f"{asked.model} cannot be a draft model, since vLLM takes it for a head.")
    if asked.method == "draft_model":
        drafter.runner_type = "generate"
        restate_config(drafter)
        check_model(drafter)
    check_drafter(asked, target_model_config)
    return asked


def register_qwen_heads(registry: Any) -> None:
    for architecture in MTP_ARCHITECTURES.values():
        if architecture.startswith("Qwen"):
            registry.register_model(architecture, _QWEN_HEAD)


def keeps_whole_hits(asked: Any) -> bool:
    """Stands in for `use_eagle`, by which vLLM would compute the last block of each hit again.

    A head's last K and V in a hit have seen another request's next token. That can only cost a
    draft, whereas a block may have 896 tokens.
    """
    return False


def allow_every_parameter(params: Any, speculative_config: Any) -> None:
    """Our sampler treats the position after a draft as any other."""


def config_of_drafter(config: Any) -> Any:
    """Give a VllmConfig whose model is the drafter. Its layers are registered apart."""
    result = copy(config)
    result.speculative_config = asked = copy(config.speculative_config)
    result.lora_config = None
    result.compilation_config = copy(config.compilation_config)
    result.compilation_config.static_forward_context = {}
    if asked.method == "mtp":
        result.model_config = asked.draft_model_config = _mtp_config(config.model_config)
        return result
    result.model_config = drafter = asked.draft_model_config
    result.additional_config = {}  # What is noted there is about the model's files.
    result.quant_config = config.get_quantization_config(drafter, config.load_config)
    result.cache_config = copy(config.cache_config)
    result.cache_config.sliding_window = drafter.get_sliding_window()
    withhold_unused_window(result)
    if asked.method == "draft_model":
        result.speculative_config = None
        result.kv_transfer_config = None
    else:  # Heads are published with the length that they were trained on.
        head = drafter.hf_config
        length = config.model_config.max_model_len
        head.max_position_embeddings = max(head.max_position_embeddings, length)
    return result


def feature_layers(config: Any, num_layers: int) -> tuple[int, ...]:
    """Give the layers of the model whose inputs an EAGLE-3 head reads. Other drafters read none."""
    asked = config.speculative_config
    if not asked or asked.method != "eagle3":
        return ()
    head = asked.draft_model_config.hf_config
    fields = getattr(head, "eagle_config", None) or {}
    if not fields.get("use_aux_hidden_state", True):
        return ()
    name = "eagle_aux_hidden_state_layer_ids"
    layers = getattr(head, name, None) or fields.get(name) or (2, num_layers // 2, num_layers - 3)
    if len(set(layers)) < len(layers) or not all(0 <= layer <= num_layers for layer in layers):
        raise InputError(
            f"Its EAGLE-3 head reads the layers {list(layers)}, but it has {num_layers}. Correct "
            f"{name} in the head's config.json."
        )
    return tuple(layers)


def _mtp_config(model: Any) -> Any:
    """The head is one more layer of the text model, so it takes that model's corrected fields."""
    name = model.architectures[0]
    text = deepcopy(model.hf_text_config)
    text.architectures = [MTP_ARCHITECTURES[TEXT_ARCHITECTURES.get(name, name)]]
    text.update({"tie_word_embeddings": False, "num_nextn_predict_layers": 1})
    # It sees an image's tokens only through the model's hidden states, and takes them as text.
    (getattr(text, "rope_parameters", None) or {}).pop("mrope_section", None)
    head = copy(model)
    head.hf_config = head.hf_text_config = text
    return head
