"""A few layers like Llama's with random weights, which the engine runs without vLLM or a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from hpu_attn.cost.model_size import ModelSize, Weights
from hpu_attn.device.hpu_layers import has_fused_layers, rms_norm
from hpu_attn.engine.adapters import Adapters
from hpu_attn.engine.groups.paged import AttentionLayer
from hpu_attn.engine.images import Images
from hpu_attn.engine.model import Activations
from hpu_attn.engine.options import Options
from hpu_attn.engine.pooler import Pooler
from hpu_attn.tools.bench.cases import Model

VOCABULARY = 256
_EPSILON = 1e-5

# It takes the query, the key and the value of a pass's tokens, each as [tokens, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Architecture:
    attention: Model
    inner: int  # the width of the feed-forward network
    layers: int

    @property
    def hidden(self) -> int:
        return self.attention.heads * self.attention.head_size


class LayerWeights(NamedTuple):
    qkv: Tensor
    output: Tensor
    gate_up: Tensor
    down: Tensor
    norm: Tensor

    def to(self, where: torch.device | torch.dtype) -> "LayerWeights":
        return LayerWeights(*(weight.to(where, copy=True) for weight in self))


class HostWeights(NamedTuple):
    """All layers have the same numbers, though on the device each has its own copy."""

    embeddings: Tensor
    layer: LayerWeights

    @classmethod
    def random(cls, architecture: Architecture) -> "HostWeights":
        generator = torch.Generator().manual_seed(0)

        def matrix(rows: int, columns: int) -> Tensor:
            return (torch.randn(rows, columns, generator=generator) * columns**-0.5).bfloat16()

        hidden = architecture.hidden
        layer = LayerWeights(
            qkv=matrix(hidden + architecture.attention.numbers_per_token, hidden),
            output=matrix(hidden, hidden),
            gate_up=matrix(2 * architecture.inner, hidden),
            down=matrix(hidden, architecture.inner),
            norm=torch.ones(hidden, dtype=torch.bfloat16),
        )
        return cls(matrix(VOCABULARY, hidden) * hidden**0.5, layer)


def run_layer(
    hidden: Tensor, weights: LayerWeights, heads: Model, attend: Attend, has_fused_norm: bool
) -> Tensor:
    """Run one layer on [tokens, hidden], for the engine or for the reference on the host."""

    def normed(states: Tensor) -> Tensor:
        if has_fused_norm:
            return rms_norm(states, weights.norm, _EPSILON)
        return nn.functional.rms_norm(states, weights.norm.shape, weights.norm, _EPSILON)

    qkv = linear(normed(hidden), weights.qkv).unflatten(1, (-1, heads.head_size))
    query, key, value = qkv.split([heads.heads, heads.kv_heads, heads.kv_heads], 1)
    hidden = hidden + linear(attend(query, key, value).flatten(1), weights.output)
    gate, up = linear(normed(hidden), weights.gate_up).chunk(2, -1)
    return hidden + linear(silu(gate) * up, weights.down)


class _Layer(nn.Module):
    def __init__(self, weights: LayerWeights, heads: Model) -> None:
        super().__init__()
        self._weights = weights
        self._heads = heads
        self._has_fused_norm = has_fused_layers(weights.norm.device)
        self.attention = AttentionLayer(
            heads.heads, heads.kv_heads, heads.head_size, scale=heads.head_size**-0.5
        )

    def forward(self, hidden: Tensor) -> Tensor:
        attend = self.attention.attend
        return run_layer(hidden, self._weights, self._heads, attend, self._has_fused_norm)


class SyntheticModel:
    """It is divided into graphs as a served model is. It has no rotary embedding."""

    dtype = torch.bfloat16
    adapters: Adapters | None = None
    images: Images | None = None
    pooler: Pooler | None = None

    def __init__(self, architecture: Architecture, weights: HostWeights, options: Options) -> None:
        where = options.device.torch_device
        self._embeddings = weights.embeddings.to(where)
        self._modules = [
            _Layer(weights.layer.to(where), architecture.attention)
            for _ in range(architecture.layers)
        ]
        self.layers = {str(i): module.attention for i, module in enumerate(self._modules)}
        matrices = [weight for weight in weights.layer if weight.dim() == 2] * architecture.layers
        linears = Weights(
            parameters=sum(matrix.numel() for matrix in matrices),
            stored_bytes=sum(matrix.nbytes for matrix in matrices),
            activation_bytes=sum(sum(matrix.shape) * matrix.itemsize for matrix in matrices),
        )
        self.size = ModelSize(attention=(), layers=architecture.layers, linears=linears)

        graphs = options.device.graphs
        graphs.launch_after(self._modules)
        if options.graphs and graphs.compile_regions and options.settings.compile_by_layer:
            graphs.compile_regions(self._modules)

    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        hidden_states = self._embeddings.new_zeros(tokens, self._embeddings.shape[1])
        return {}, {"hidden_states": hidden_states}

    def forward(self, ids: Tensor, positions: Tensor, received: Activations) -> Activations:
        hidden = self._embeddings.index_select(0, ids)
        for module in self._modules:
            hidden = module(hidden)
        return {"hidden_states": hidden}

    def logits(self, hidden_states: Tensor) -> Tensor:
        return linear(hidden_states, self._embeddings)
