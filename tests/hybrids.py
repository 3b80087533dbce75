"""Tiny hybrid models whose logprobs depend on what their recurrent layers remember."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.models import save_tiny_model

_TWICE = ["linear_attention", "full_attention"] * 2  # So each of two stages has both kinds.
_GATED_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": _TWICE,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_MAMBA = {
    "num_hidden_layers": 4,
    "layer_types": _TWICE,
    "mamba_n_heads": 8,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 32,
    "attention_multiplier": 0.2,
}
HYBRIDS = {
    "Qwen3.5": ("qwen3_5_text", _GATED_DELTA),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", _GATED_DELTA | _EXPERTS),
    "Qwen3-Next": ("qwen3_next", _GATED_DELTA | _EXPERTS),
    "Granite 4.0-H": ("granitemoehybrid", _MAMBA),
}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": _TWICE[:2]}


def save_hybrid(folder, family="Qwen3.5", **changes):
    """transformers starts with states that fade within a token, where a lost one would not show."""
    kind, settings = HYBRIDS[family]
    save_tiny_model(folder, kind, uneven=True, **{"initializer_range": 0.2} | settings | changes)
    file = Path(folder, "model.safetensors")
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if name.endswith(".A_log"):
            tensor.uniform_(-6, -4)
    save_file(tensors, file, {"format": "pt"})
    return str(folder)
