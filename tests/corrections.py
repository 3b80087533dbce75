"""Where transformers 5.14 departs from a model's publisher, and from its own later releases."""

import math

from torch.nn import functional


def corrected(model):
    if model.config.model_type == "deepseek_v2":
        _scale_by_yarn(model)
    if model.config.model_type == "granitemoehybrid" and model.config.mamba_n_groups > 1:
        _normalise_by_group(model)
    return model


def _scale_by_yarn(model):
    """It leaves YaRN out of DeepSeek V2's softmax."""
    rope = model.config.rope_parameters
    if rope.get("mscale_all_dim"):
        scale = 1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
        for layer in model.model.layers:
            layer.self_attn.scaling = layer.self_attn.qk_head_dim**-0.5 * scale**2


def _normalise_by_group(model):
    """It takes one norm over all of Mamba-2's groups."""
    groups = model.config.mamba_n_groups

    def by_group(norm, arguments, output):
        mixed, gate = arguments
        gated = (mixed.float() * functional.silu(gate.float())).unflatten(-1, (groups, -1))
        normed = functional.rms_norm(gated, gated.shape[-1:], eps=norm.variance_epsilon)
        return norm.weight * normed.flatten(-2).to(mixed.dtype)

    for name, module in model.named_modules():
        if name.endswith("mamba.norm") and not hasattr(module, "group_size"):
            module.register_forward_hook(by_group)
