"""Puts our forms of MLA and of chunked attention where vLLM's models look for theirs."""

from functools import cache
from typing import Any

from vllm.model_executor.layers import mla
from vllm.model_executor.layers.attention import Attention, chunked_local_attention

from hpu_attn.vllm_plugin.versions.wrapping import replace


@cache
def replace_attention_kinds(latent_attention: type) -> None:
    replace(mla, "MLAAttention", latent_attention)
    # It wraps the back end to rewrite each step's metadata, which our layers do not read.
    replace(chunked_local_attention, "create_chunked_local_attention_backend", _same_backend)


def _same_backend(underlying_attn_backend: type, attention_chunk_size: int) -> type:
    return underlying_attn_backend


def chunk_size_of(attention: Attention) -> int | None:
    kind: Any = chunked_local_attention.ChunkedLocalAttention
    return attention.attention_chunk_size if type(attention) is kind else None
