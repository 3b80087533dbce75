"""The attention backend that vLLM's models call, once per layer."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from hpu_attn.config.errors import InputError
from hpu_attn.engine.groups.paged import AttentionLayer
from hpu_attn.vllm_plugin.versions.wrapping import overrides


@overrides(adds=["forward_unnamed"])
class LayerAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        kv_lora_rank: int | None = None,
        **others: Any,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            raise InputError(f"hpu_attn does not support {attn_type} attention.")
        if unknown := [name for name, value in others.items() if value is not None]:
            raise InputError(f"hpu_attn does not support attention with {', '.join(unknown)}.")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self.layer = AttentionLayer(
            num_heads,
            num_kv_heads,
            head_size,
            kv_lora_rank,
            scale=scale,
            sliding_window=sliding_window,
            alibi_slopes=alibi_slopes,
            logit_softcap=logits_soft_cap or None,
            sinks=sinks,
            source=kv_sharing_target_layer_name,
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        return output.copy_(self.layer.attend(query, key, value))

    def forward_unnamed(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        output_shape: Any = None,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Stands in for vLLM's Attention.forward, which finds its layer by name."""
        if output_shape is not None or output_dtype is not None:
            raise InputError("hpu_attn does not support attention with an output of another form.")
        query = query.reshape(len(query), -1, self.head_size)
        if key is not None and value is not None:
            key = key.reshape(len(key), -1, self.head_size)
            value = value.reshape(len(value), self.num_kv_heads, -1)
        return self.layer.attend(query, key, value).flatten(1)


@overrides()
class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend that is not its own

    @staticmethod
    def get_impl_cls() -> type[LayerAttention]:
        return LayerAttention

    @staticmethod
    def get_builder_cls() -> type:
        raise InputError(
            "hpu_attn does not support models that build their own attention metadata."
        )
