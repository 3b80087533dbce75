"""Tiny models with the structure of each published Gemma 4."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.models import VOCABULARY, save_tiny_model

_PAIR = ["sliding_attention", "full_attention"]
_COMMON = {"sliding_window": 11, "head_dim": 16, "global_head_dim": 32}
_COMMON |= {"num_hidden_layers": 4, "layer_types": _PAIR * 2, "final_logit_softcapping": 30.0}
# Its scores are not scaled down, and would amplify the rounding of larger weights.
_COMMON |= {"initializer_range": 0.1, "tie_word_embeddings": False}

GEMMA_4 = {
    # A windowed layer has half the keys of a full one. The last two read the caches of the first.
    "E2B": _COMMON
    | {"num_key_value_heads": 1, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
    # A windowed layer has twice the keys of a full one, as in 31B.
    "26B-A4B": _COMMON
    | {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
    | {"hidden_size_per_layer_input": 0},
}


def save_gemma_4(folder, size, **changes):
    """The factor of each layer's output is random too, and not one."""
    model = save_tiny_model(folder, "gemma4_text", uneven=True, **GEMMA_4[size] | changes)
    file = Path(model, "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for name, weight in weights.items():
        if name.endswith("layer_scalar"):
            weight -= torch.rand_like(weight) / 2
    save_file(weights, file, {"format": "pt"})
    return model
