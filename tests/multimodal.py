"""Tiny multimodal checkpoints, with their vision towers, as transformers saves them."""

import json
import re
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.families import FAMILIES
from tests.models import TINY, VOCABULARY, reference_model

_TEXT = TINY["llama"] | {"vocab_size": VOCABULARY, "initializer_range": 0.25, "head_dim": 16}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 16, "intermediate_size": 16}
_TOWER = _SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGES = _TOWER | {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = _SIZES | {"depth": 1, "num_heads": 2, "embed_dim": 16, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}
_INTERLEAVED = _MROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
# With an original length of 32, the prompts reach the positions whose queries are scaled.
MINISTRAL_ROPE = _YARN | {"rope_theta": 1000.0, "llama_4_scaling_beta": 0.1}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA3 = FAMILIES["Gemma 3"][1] | {"rope_parameters": _GEMMA3_ROPE}

# transformers' model type, what differs in the text model, the tower, and whether the head is tied.
CHECKPOINTS = {
    "Gemma 3": (
        "gemma3",
        _GEMMA3,
        _IMAGES,
        True,
    ),
    "Gemma 4": ("gemma4", FAMILIES["Gemma 4"][1], _TOWER | {"position_embedding_size": 4}, True),
    "Llama 4": (
        "llama4",
        {"num_local_experts": 4, "intermediate_size_mlp": 96, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 16, "floor_scale": 8},
        _IMAGES | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        False,
    ),
    "Mistral 3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, _IMAGES, False),
    "Ministral 3": (
        "mistral3",
        {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE},
        _IMAGES,
        True,
    ),
    "Qwen2-VL": ("qwen2_vl", {"rope_parameters": _MROPE | _YARN}, _QWEN_TOWER, True),
    "Qwen2.5-VL": ("qwen2_5_vl", {"rope_parameters": _MROPE}, _QWEN_TOWER, False),
    "Qwen3-VL": ("qwen3_vl", {"rope_parameters": _INTERLEAVED}, _QWEN3_TOWER, True),
    "Qwen3-VL-MoE": (
        "qwen3_vl_moe",
        {"rope_parameters": _INTERLEAVED, "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 48, "norm_topk_prob": True},
        _QWEN3_TOWER,
        False,
    ),
}


def save_multimodal_model(folder, family, **saving):
    """Its norms and biases are random too, so that one that is left out shows."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind, text, tower, tied = deepcopy(CHECKPOINTS[family])
    parts = {"text_config": _TEXT | text, "vision_config": tower, "initializer_range": 0.25}
    config = AutoConfig.for_model(kind, tie_word_embeddings=tied, **parts)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += torch.randn_like(weight) / 4
    model.save_pretrained(folder, **saving)
    return str(folder)


def rewrite_config(model, change):
    path = Path(model, "config.json")
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


_MISTRAL_NAMES = {
    r"^model\.language_model\.|^model\.(?=layers|norm|embed_tokens)": "",
    r"^model\.vision_tower": "vision_encoder",
    r"^model\.multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"^model\.multi_modal_projector\.patch_merger": "patch_merger",
    r"^model\.multi_modal_projector": "vision_language_adapter",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
}


def add_mistrals_format(model):
    """Mistral publishes both formats in one folder, and vLLM then reads this one."""
    reference = reference_model(model)
    in_mistrals_format(model, reference.state_dict(), reference.config.text_config)


def in_mistrals_format(model, tensors, text, **more_params):
    """Writes transformers' tensors and text configuration into the folder `model`."""
    weights = {}
    for name, weight in tensors.items():
        for pattern, replacement in _MISTRAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if re.match(r"layers.*\.w[qk]\.weight", name):  # This format rotates neighbouring channels.
            weight = weight.unflatten(0, (-1, 2, text.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weights[name] = weight.contiguous()
    save_file(weights, Path(model, "consolidated.safetensors"))
    params = {
        "dim": text.hidden_size,
        "hidden_dim": text.intermediate_size,
        "n_layers": text.num_hidden_layers,
        "n_heads": text.num_attention_heads,
        "n_kv_heads": text.num_key_value_heads,
        "head_dim": text.head_dim,
        "norm_eps": text.rms_norm_eps,
        "rope_theta": text.rope_parameters["rope_theta"],
        "vocab_size": text.vocab_size,
        "max_position_embeddings": text.max_position_embeddings,
        "vision_encoder": _IMAGES,
    }
    Path(model, "params.json").write_text(json.dumps(params | more_params))
