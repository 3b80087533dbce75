"""Measures the model that is served, for the model of a card's time."""

from collections.abc import Sequence
from dataclasses import replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.cost.model_size import LLAMA_3_8B, AttentionSize, ModelSize
from hpu_attn.engine.groups.base import GroupLayout
from hpu_attn.engine.groups.paged import attention_layers
from hpu_attn.engine.model import Model
from hpu_attn.engine.options import Options


def size_of(
    model: Model, layouts: Sequence[GroupLayout], options: Options, limits: Limits
) -> ModelSize:
    attentions = attention_layers(model.layers)
    sizes = []
    for layout in layouts:
        layer = attentions.get(layout.layers[0])
        if layer is None:
            continue
        value_size = layer.kv_lora_rank or layer.head_size
        token_elements = layer.num_kv_heads * (layer.head_size + value_size)
        sizes.append(
            AttentionSize(
                layers=len(layout.layers),
                heads=layer.num_heads,
                kv_heads=layer.num_kv_heads,
                head_size=layer.head_size,
                value_size=value_size,
                token_bytes=token_elements * options.cache_dtype.itemsize,
                window=layout.window,
                program="cpu" if options.kernel == "fused" else "fused_sdpa",
            )
        )
    attention = tuple(sizes) or LLAMA_3_8B.attention
    return replace(LLAMA_3_8B, attention=attention, layers=len(model.layers))
