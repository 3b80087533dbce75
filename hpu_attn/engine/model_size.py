"""Describes the model that is served, for the model of a card's time."""

from collections.abc import Sequence
from dataclasses import replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.cost.model_size import AttentionSize, ModelSize, RecurrentSize
from hpu_attn.engine.groups.base import GroupLayout, Layers
from hpu_attn.engine.groups.encoder import encoder_layers
from hpu_attn.engine.groups.paged import attention_layers
from hpu_attn.engine.groups.recurrent import SCAN_RUNS, recurrent_layers
from hpu_attn.engine.options import Options
from hpu_attn.ops.recurrent.planning import CHUNK_SIZE

# The steps of a model without attention are planned too, for this one, which costs next to nothing.
_NO_ATTENTION = AttentionSize(
    layers=1, heads=1, kv_heads=1, head_size=1, value_size=1, token_bytes=1
)


def size_with_layers(
    weights: ModelSize,
    layers: Layers,
    layouts: Sequence[GroupLayout],
    options: Options,
    limits: Limits,
) -> ModelSize:
    """Add the layers of each cache group to what a model says of its weights."""
    attentions = attention_layers(layers)
    groups = []
    for layout in layouts:
        if encoder := encoder_layers(layers).get(layout.layers[0]):
            groups.append(encoder.size(len(layout.layers), options))
        layer = attentions.get(layout.layers[0])
        if layer is None:
            continue
        cache_layout = layer.spec(options, limits).layout(1, options.device.torch_device)
        size = layer.kernel_for(cache_layout, options).size
        groups.append(replace(size, layers=len(layout.layers), window=layout.window))
    attention = tuple(groups) or (_NO_ATTENTION,)
    return replace(weights, attention=attention, recurrent=_recurrent_size(layers, limits))


def _recurrent_size(all_layers: Layers, limits: Limits) -> RecurrentSize | None:
    """The first recurrent layer stands for all."""
    layers = list(recurrent_layers(all_layers).values())
    if not layers:
        return None
    spec = layers[0].state_spec
    return RecurrentSize(
        layers=len(layers),
        key_heads=spec.size.key_heads,
        heads=spec.size.heads,
        key_size=spec.size.key_size,
        value_size=spec.size.value_size,
        state_bytes=spec.state_bytes,
        has_delta_rule=layers[0].rule.has_delta_rule,
        chunk_size=CHUNK_SIZE,
        scan_runs=min(SCAN_RUNS, limits.max_num_seqs),
    )
