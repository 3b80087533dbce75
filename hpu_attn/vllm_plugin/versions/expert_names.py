"""The names under which a model's loader takes the matrices of a single expert."""

from typing import Any

from hpu_attn.vllm_plugin.versions import since


def expert_names(layer: Any, model_type: str) -> tuple[str, str, str]:
    """Those of the gate, up and down projections. Granite MoE once had names of its own."""
    if model_type in ("granitemoe", "granitemoeshared") and not since("0.30"):
        return "w1", "w3", "w2"
    return layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
