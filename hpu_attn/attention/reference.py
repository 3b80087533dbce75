"""Dense attention in float64: the oracle for the self-check and the benchmarks.

It shares no code with the kernels, and knows nothing of blocks or plans.
"""

import math

import torch
from torch import Tensor


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    alibi_slopes: Tensor | None = None,
    logit_softcap: float | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """Compute the causal attention of one sequence's last queries, on the host.

    `query` is [queries, heads, size]; `key` and `value` are [length, kv_heads, size].
    """
    num_queries, num_heads, head_size = query.shape
    seq_len = len(key)
    query = query.cpu().double()
    key = key.cpu().double().repeat_interleave(num_heads // key.shape[1], dim=1)
    value = value.cpu().double().repeat_interleave(num_heads // value.shape[1], dim=1)
    key_positions = torch.arange(seq_len)
    query_positions = torch.arange(seq_len - num_queries, seq_len)[:, None]
    distances = query_positions - key_positions

    if scale is None:
        scale = head_size**-0.5
    logits = torch.einsum("qhd,khd->hqk", query, key) * scale
    if logit_softcap is not None:
        logits = logit_softcap * torch.tanh(logits / logit_softcap)
    if alibi_slopes is not None:
        logits = logits - alibi_slopes.cpu().double()[:, None, None] * distances

    hidden = distances < 0
    if sliding_window:
        hidden |= distances >= sliding_window
    if chunk_size is not None:
        hidden |= query_positions // chunk_size != key_positions // chunk_size
    logits = logits.masked_fill(hidden, -math.inf)

    if sinks is not None:  # Each is one more logit, whose weight is then dropped.
        sink_logits = sinks.cpu().double()[:, None, None].expand(-1, num_queries, 1)
        logits = torch.cat([logits, sink_logits], dim=-1)
    weights = logits.softmax(-1)[..., :seq_len]
    return torch.einsum("hqk,khd->qhd", weights, value)
