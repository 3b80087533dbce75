"""What vLLM's code for Gemma 4 needs beyond that for other families."""

import inspect
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from hpu_attn.device.integers import select
from hpu_attn.vllm_plugin.versions.wrapping import replace

logger = logging.getLogger(__name__)
_Weights = Iterable[tuple[str, Tensor]]

# The function that routes its tokens, in later releases of vLLM and in earlier ones.
ROUTING_FUNCTIONS = (
    "Gemma4Router.routing_function",
    "Gemma4MoE.__init__.<locals>.routing_function",
)


def expert_scales_of(routing_function: Any) -> Tensor:
    """Give the learned factor of each expert, which lies in the module that made the function."""
    if inspect.ismethod(routing_function):
        module: Any = routing_function.__self__
    else:
        module = inspect.getclosurevars(routing_function).nonlocals["self"]
    return module.per_expert_scale


def withhold_fast_prefill(config: Any) -> None:
    """With that flag vLLM's code takes a way that only its own runner can steer."""
    is_gemma_4 = config.model_config.hf_text_config.model_type == "gemma4_text"
    if is_gemma_4 and config.cache_config.kv_sharing_fast_prefill:
        logger.warning(
            "--kv-sharing-fast-prefill has no effect: every token of a prompt runs through all "
            "layers. The results are the same."
        )
        replace(config.cache_config, "kv_sharing_fast_prefill", False)


def mend_per_layer_inputs(model: nn.Module) -> None:
    """E2B and E4B embed a token for each layer. vLLM picks its id by `torch.where` on integers."""
    for module in model.modules():
        if type(module).__name__ == "Gemma4SelfDecoderLayers":
            replace(module, "get_per_layer_inputs", partial(_per_layer_inputs, module))


def _per_layer_inputs(decoder: Any, input_ids: Tensor) -> Tensor | None:
    if decoder.embed_tokens_per_layer is None:
        return None
    ids = select(input_ids < decoder.vocab_size_per_layer_input, input_ids, 0)
    embeddings = decoder.embed_tokens_per_layer(ids) * decoder.embed_scale_per_layer
    return embeddings.reshape(len(ids), -1, decoder.hidden_size_per_layer_input)


def allow_missing_shared_weights(model: nn.Module) -> None:
    """Let a checkpoint lack the K and V weights of the layers that read another's cache.

    transformers saves none. Before 0.30 vLLM has room for them, and drops what they compute.
    """
    sharing: list[Any] = [
        module for module in model.modules() if getattr(module, "is_kv_shared_layer", False)
    ]
    load_weights: Callable[[_Weights], Any] = model.load_weights  # type: ignore[assignment]

    def zero_and_load(weights: _Weights) -> Any:
        for attention in sharing:
            attention.k_norm.weight.data.zero_()
            for name, parameter in attention.qkv_proj.named_parameters():
                if name in ("weight", "bias"):
                    parameter.data[attention.q_size :].zero_()
        return load_weights(weights)

    if sharing:
        replace(model, "load_weights", zero_and_load)
