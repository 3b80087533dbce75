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
    """Causal attention of one sequence's last queries, on the host.

    `query` is [queries, heads, size]; `key` and `value` are [length, kv_heads, size].
    """
    (queries, heads, size), length = query.shape, len(key)
    query = query.cpu().double()
    key, value = (x.cpu().double().repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    logits = torch.einsum("qhd,khd->hqk", query, key) * (size**-0.5 if scale is None else scale)
    if logit_softcap is not None:
        logits = logit_softcap * torch.tanh(logits / logit_softcap)
    distance = torch.arange(length - queries, length)[:, None] - torch.arange(length)
    if alibi_slopes is not None:
        logits = logits - alibi_slopes.cpu().double()[:, None, None] * distance
    logits = logits.masked_fill(
        (distance < 0) | (distance >= (sliding_window or length)), -math.inf
    )
    if chunk_size is not None:
        chunks = torch.arange(length) // chunk_size
        logits = logits.masked_fill(chunks[length - queries :, None] != chunks, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.cpu().double()[:, None, None].expand(-1, queries, 1)], -1)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., :length], value)
