"""Keeps a model's sines and cosines off the card, which gets them wrong at long contexts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.rotary_embedding.llama4_vision_rope import (
    Llama4VisionRotaryEmbedding,
)
from vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope import (
    Phi3LongRoPEScaledRotaryEmbedding,
)

from hpu_attn.config.errors import InputError
from hpu_attn.device.host import built_on_host
from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.vllm_plugin.layers.transformers_code import fix_rope
from hpu_attn.vllm_plugin.versions.wrapping import replaced

# Each kind of rotary embedding in vLLM computes its table within one of these constructors.
_TABLE_BUILDERS = (RotaryEmbeddingBase, Phi3LongRoPEScaledRotaryEmbedding)


@contextmanager
def building_tables_on_host(device: torch.device) -> Iterator[None]:
    """Within it vLLM's rotary embeddings are built on the host, and then moved to `device`."""
    with ExitStack() as patches:
        if device.type != "meta":  # There a table costs nothing, and on the host up to gigabytes.
            for kind in _TABLE_BUILDERS:
                constructor = _on_host(kind.__init__, device)
                patches.enter_context(replaced(kind, "__init__", constructor))
        yield


def _on_host(constructor: Callable[..., None], device: torch.device) -> Callable[..., None]:
    @wraps(constructor)
    def construct(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        def build() -> nn.Module:
            constructor(module, *args, **kwargs)
            return module

        # A card has no complex numbers. That table is not read, since our tower has its own.
        is_complex = isinstance(module, Llama4VisionRotaryEmbedding)
        built_on_host(build, torch.device("cpu") if is_complex else device)

    return construct


def tabulate_rotations(model: nn.Module, model_config: Any, device: torch.device) -> None:
    """On a card, give tables to transformers' rotary modules, which compute angles in each pass."""
    if not (model_config.using_transformers_backend() and has_fused_layers(device)):
        return
    tables: dict[tuple[type, int], nn.Module] = {}  # Some models have such a module in each layer.
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if not (hasattr(module, "rope_type") and list(module.buffers(recurse=False))):
            continue
        _check_form(name, module)
        key = type(module), id(module.config)
        if key not in tables:
            build = partial(RotaryTables, module, model_config.max_model_len, model_config.dtype)
            tables[key] = built_on_host(build, device)
        model.set_submodule(name, tables[key])


def _check_form(name: str, module: Any) -> None:
    """A table can stand only for a module that depends on its configuration and the position."""
    arguments = {*signature(type(module)).parameters, *signature(module.forward).parameters}
    if unknown := arguments - {"config", "device", "x", "position_ids", "layer_type"}:
        raise InputError(
            f"Its {name} takes {', '.join(sorted(unknown))}, so its sines and cosines cannot be "
            "computed on the host, and a Gaudi gets them wrong at long contexts."
        )


class RotaryTables(nn.Module):
    """Gives what one of transformers' rotary modules gives, for positions below `length`."""

    def __init__(self, original: Any, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        module = type(original)(original.config)  # The original's frequencies are the card's.
        fix_rope(module)
        hidden_states = torch.empty(0, dtype=dtype)  # It takes only the dtype and device of these.
        positions = torch.arange(length)[None]
        layer_types = list(module.rope_type) if isinstance(module.rope_type, dict) else [None]
        for layer_type in layer_types:
            options = {} if layer_type is None else {"layer_type": layer_type}
            cos, sin = module(hidden_states, positions, **options)
            self.register_buffer(f"cos_{layer_type}", cos[0].contiguous(), persistent=False)
            self.register_buffer(f"sin_{layer_type}", sin[0].contiguous(), persistent=False)

    def forward(
        self, x: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """From positions [batch, tokens] to cosines and sines [batch, tokens, rotary_dim]."""
        rows = position_ids.flatten()
        cos = getattr(self, f"cos_{layer_type}").index_select(0, rows)
        sin = getattr(self, f"sin_{layer_type}").index_select(0, rows)
        return cos.view(*position_ids.shape, -1), sin.view(*position_ids.shape, -1)
