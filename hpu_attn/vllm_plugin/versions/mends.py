"""Changes to vLLM's modules for a family, where no field of the configuration can mend them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from hpu_attn.vllm_plugin.versions import gemma4, since
from hpu_attn.vllm_plugin.versions.corrections import note_correction
from hpu_attn.vllm_plugin.versions.target_checks import require
from hpu_attn.vllm_plugin.versions.wrapping import replace

_Weights = Iterable[tuple[str, Tensor]]
_LATENT_NORMS = ("q_a_layernorm", "kv_a_layernorm")
_LATENT_EPSILON = 1e-6  # of those norms in the publishers' code, whatever `rms_norm_eps` says


def note_mends(model: Any) -> None:
    """Record in the ModelConfig each of the mends below that changes this model's numbers."""
    text = model.hf_text_config
    if text.model_type == "laguna":
        note_correction(model, "router bias")
    if _has_latents(text) and text.rms_norm_eps != _LATENT_EPSILON:
        note_correction(model, "epsilon of the latents")
    if _rotates_halves(text):
        note_correction(model, "rope_interleave")


def mend_modules(module: nn.Module, model: Any) -> None:
    """Call it between building the module and loading its weights. `model` is the ModelConfig."""
    text = model.hf_text_config
    if model.using_transformers_backend():
        return
    if text.model_type == "laguna":
        replace(module, "load_weights", _with_router_biases(module, module.load_weights))  # type: ignore
    if text.model_type == "gemma4_text":
        gemma4.mend_per_layer_inputs(module)
    if text.model_type == "gemma4_text" and not since("0.30"):
        gemma4.allow_missing_shared_weights(module)
    if text.model_type == "granitemoehybrid":
        from hpu_attn.vllm_plugin.versions.granite import mend_granite

        mend_granite(module)
    if text.model_type == "apertus" and text.hidden_act == "xielu":
        for activation in _modules_named(module, "act_fn"):  # vLLM keeps it in bfloat16.
            activation.to(model.dtype)
    if _has_latents(text) and text.qk_rope_head_dim:  # With 0, vLLM builds plain attention.
        for norm in _modules_named(module, *_LATENT_NORMS):
            replace(norm, "variance_epsilon", _LATENT_EPSILON)
    if _rotates_halves(text):
        for rotary in _modules_named(module, "rotary_emb"):
            replace(rotary, "is_neox_style", True)


def _modules_named(module: nn.Module, *names: str) -> list[nn.Module]:
    found = [inner for path, inner in module.named_modules() if path.endswith(names)]
    require(found, f"{type(module).__name__} has no module named {' or '.join(names)}")
    return found


def _has_latents(text: Any) -> bool:
    return text.model_type in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3")


def _rotates_halves(text: Any) -> bool:
    return text.model_type in ("deepseek_v3", "glm4_moe_lite") and not text.rope_interleave


def _with_router_biases(
    module: nn.Module, load_weights: Callable[[_Weights], Any]
) -> Callable[[_Weights], Any]:
    """Gives a loader that also loads Laguna's router biases."""
    biases = {
        name.partition(".mlp.")[0]: parameter
        for name, parameter in module.named_parameters()
        if name.endswith(".e_score_correction_bias")
    }

    def take_biases(weights: _Weights) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            layer = name.partition(".mlp.")[0]
            if name.endswith(".e_score_correction_bias") and layer in biases:
                biases[layer].data.copy_(weight)
            else:
                yield name, weight

    return lambda weights: load_weights(take_biases(weights))
