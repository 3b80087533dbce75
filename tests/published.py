"""Tiny checkpoints in the form in which three families are published.

The publishers' files have other fields than transformers saves, and tensors that it leaves out.
`device` tells an FP8 `Checkpoint` how the weights will be rounded.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from scripts.sweep.tiny import Family
from tests.fp8_oracle import CT, Checkpoint, Format
from tests.models import save_tiny_model
from tests.multimodal import rewrite_config

_LAYERS = 2
_MINIMAX = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
_MINIMAX |= {"rope_theta": 5e3, "partial_rotary_factor": 0.5}
_GLM = {"head_dim": 16, "attention_bias": True, "partial_rotary_factor": 0.5, "rope_theta": 1e3}
_GLM |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GLM |= {"use_qk_norm": True, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_YARN |= {"rope_theta": 5e3, "beta_fast": 4.0, "beta_slow": 1.0, "attention_factor": 1.0}
_LAGUNA = {
    "max_position_embeddings": 128,
    "head_dim": 16,
    "layer_types": ["full_attention", "sliding_attention"],
    "sliding_window": 11,
    "num_attention_heads_per_layer": [4, 6],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {
        "full_attention": _YARN | {"partial_rotary_factor": 0.5},
        "sliding_attention": {
            "rope_type": "default",
            "rope_theta": 1e2,
            "partial_rotary_factor": 1.0,
        },
    },
}


def save_minimax(folder):
    """As transformers saves it."""
    return _with_router_biases(save_tiny_model(folder, "minimax_m2", uneven=True, **_MINIMAX))


def published_minimax(home, **device):
    """As MiniMax-M2.7: FP8 by block, `rotary_dim`, and fields for draft heads that it lacks."""
    plain = save_minimax(home / "plain")
    form = Format("fp8", "block", block=(16, 16))
    checkpoint = Checkpoint(home, form, plain=plain, **device)
    fields = {
        "attn_type_list": [1] * _LAYERS,
        "mtp_transformer_layers": 1,
        "num_mtp_modules": 3,
        "qk_norm_type": "per_layer",
        "rope_theta": _MINIMAX["rope_theta"],
        "rotary_dim": 8,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "use_mtp": True,
        "use_qk_norm": True,
        "use_routing_bias": True,
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "float8_e4m3fn",
            "quant_method": "fp8",
            "weight_block_size": form.block,
            "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
        },
    }
    _change_config(checkpoint.folder, fields, ["rope_parameters", "partial_rotary_factor"])
    return checkpoint


def published_glm(home, **device):
    """As GLM-4.5-FP8: a draft layer follows the last, and the list of exceptions names biases."""
    plain = _with_router_biases(save_tiny_model(home / "plain", "glm4_moe", uneven=True, **_GLM))
    form = Format(CT, "channel")
    checkpoint = Checkpoint(home, form, plain=plain, **device)
    file = Path(checkpoint.folder, "model.safetensors")
    tensors = load_file(file)
    last = f"model.layers.{_LAYERS - 1}."
    draft = {name.removeprefix(last): x for name, x in tensors.items() if name.startswith(last)}
    draft["embed_tokens.weight"] = draft["shared_head.head.weight"] = tensors["lm_head.weight"]
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        draft[f"{norm}.weight"] = tensors["model.norm.weight"]
    draft["eh_proj.weight"] = torch.ones(64, 128)
    tensors |= {f"model.layers.{_LAYERS}.{name}": tensor for name, tensor in draft.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})

    unquantized = [name for name, tensor in tensors.items() if tensor.element_size() > 1]
    ignore = [name.removesuffix(".weight") for name in unquantized if "_scale" not in name]
    fields = {"rope_theta": _GLM["rope_theta"], "rope_scaling": None, "num_nextn_predict_layers": 1}
    fields["quantization_config"] = form.described() | {"ignore": ignore}
    _change_config(checkpoint.folder, fields, ["rope_parameters"])
    return checkpoint


def save_laguna(folder):
    """As transformers saves it."""
    family = Family("laguna")  # Once vLLM has read one, AutoConfig gives vLLM's class.
    return family.save(folder, family.settings() | _LAGUNA)


def laguna_fields(release):
    """What the publisher's configuration has beyond transformers'."""
    if release == "S-2.1":
        fields = {"gating": "per-head", "gating_types": ["per_head"] * _LAYERS}
        return fields | {"mlp_only_layers": [0], "decoder_sparse_step": 1, "norm_topk_prob": True}
    ropes = _LAGUNA["rope_parameters"] | {"original_max_position_embeddings": 32}
    return {"gating": True, "partial_rotary_factor": 0.5, "rope_parameters": ropes}


def _change_config(folder, fields, absent):
    def change(config):
        return {name: value for name, value in config.items() if name not in absent} | fields

    rewrite_config(folder, change)


def _with_router_biases(folder):
    file = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.25)
    save_file(tensors, file, {"format": "pt"})
    return folder
