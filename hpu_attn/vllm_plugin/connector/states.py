"""Turns the engine's checkpoints of recurrent states into the pool's entries, and back.

In the cache a checkpoint is packed into a block of K and V, so it reaches the host as any block
does. An entry holds the states' own tensors, and so does not depend on that packing.
"""

import torch
from torch import Tensor

from hpu_attn.config.errors import InputError
from hpu_attn.engine import state_pages
from hpu_attn.engine.caches import Caches
from hpu_attn.engine.groups.base import Layers
from hpu_attn.engine.groups.recurrent import (
    RecurrentGroup,
    RecurrentLayer,
    StateSpec,
    recurrent_layers,
)
from hpu_attn.pool.entry import StateTensor, decode_states, encode_states
from hpu_attn.pool.staging import Staging
from hpu_attn.pool.store import Data
from hpu_attn.vllm_plugin.connector.messages import StageLayers


class StateStaging(Staging):
    """Moves the checkpoints of a rank's recurrent layers."""

    def __init__(self, caches: Caches) -> None:
        [group] = [group for group in caches.groups if isinstance(group, RecurrentGroup)]
        super().__init__([caches.by_layer[name] for name in group.layout.layers])
        layers = [layer for layer in group.cut_layers if isinstance(layer, RecurrentLayer)]
        specs = {layer.state_spec for layer in layers}
        if len(specs) > 1:
            raise InputError("The KV pool cannot hold layers whose states differ. Use no pool.")
        self._tensors = _tensors_of(specs.pop())
        self._state_bytes = sum(tensor.nbytes for tensor in self._tensors)

    def encode(self, key: str, layers: Tensor) -> bytearray:
        keys, values = _as_words(layers).unbind(1)
        states = state_pages.from_pages(keys, values).view(torch.uint8)
        return encode_states(key, states[:, : self._state_bytes].contiguous(), self._tensors)

    def decode(self, key: str, stored: Data, layers: Tensor) -> None:
        states = torch.empty((len(layers), self._state_bytes), dtype=torch.uint8, device="cpu")
        decode_states(key, stored, states, self._tensors)
        pages = _as_words(layers)
        page_words = pages.shape[2]
        words = state_pages.padded(states.view(torch.int32), state_pages.capacity(page_words))
        pages[:, 0], pages[:, 1] = state_pages.to_pages(words, page_words)


def stage_layers(layers: Layers) -> StageLayers:
    recurrent = list(recurrent_layers(layers).values())
    tensors = _tensors_of(recurrent[0].state_spec) if recurrent else []
    return StageLayers(
        with_kv=len(layers) - len(recurrent),
        with_states=len(recurrent),
        state_dtypes=tuple(str(tensor.dtype).removeprefix("torch.") for tensor in tensors),
    )


def _tensors_of(spec: StateSpec) -> list[StateTensor]:
    """They are in the order in which `engine/checkpoints.py` packs them."""
    return [
        StateTensor(spec.recurrent_dtype, spec.size.recurrent_shape),
        StateTensor(spec.conv_dtype, spec.size.conv_shape),
    ]


def _as_words(layers: Tensor) -> Tensor:
    """View the bits of some layers' blocks as int32 [layers, 2, words]."""
    return layers.flatten(2).view(torch.int32)
