"""Describes the model that is served, for the model of a card's time."""

from collections.abc import Sequence
from dataclasses import replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.cost.model_size import AttentionSize, ModelSize
from hpu_attn.engine.groups.base import GroupLayout
from hpu_attn.engine.groups.paged import attention_layers
from hpu_attn.engine.model import Model
from hpu_attn.engine.options import Options

# The steps of a model without attention are planned too, for this one, which costs next to nothing.
_NO_ATTENTION = AttentionSize(
    layers=1, heads=1, kv_heads=1, head_size=1, value_size=1, token_bytes=1
)


def size_of(
    model: Model, layouts: Sequence[GroupLayout], options: Options, limits: Limits
) -> ModelSize:
    """Add the attention of each cache group to what the model says of its weights."""
    attentions = attention_layers(model.layers)
    groups = []
    for layout in layouts:
        layer = attentions.get(layout.layers[0])
        if layer is None:
            continue
        cache_layout = layer.spec(options, limits).layout(1, options.device.torch_device)
        size = layer.kernel_for(cache_layout, options).size
        groups.append(replace(size, layers=len(layout.layers), window=layout.window))
    return replace(model.size, attention=tuple(groups) or (_NO_ATTENTION,))
