"""vLLM's chunked attention, which our backend serves as it is."""

from typing import Any

from vllm.model_executor.layers.attention import Attention, chunked_local_attention


def same_backend(underlying_attn_backend: type, attention_chunk_size: int) -> type:
    return underlying_attn_backend


def chunk_size_of(attention: Attention) -> int | None:
    kind: Any = chunked_local_attention.ChunkedLocalAttention
    return attention.attention_chunk_size if type(attention) is kind else None
