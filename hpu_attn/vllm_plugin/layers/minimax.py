"""MiniMax-M2's norm of the queries and keys, which runs over the heads of all tensor ranks."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce


def split_and_norm(
    q_norm: Any, k_norm: Any, qkv: Tensor, q_size: int, kv_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Give this rank's queries, keys and values. One all-reduce serves both norms."""
    query, key, value = qkv.split([q_size, kv_size, kv_size], -1)
    query = query.float()
    key = key.float()
    mean_squares = torch.cat([(part * part).mean(-1, keepdim=True) for part in (query, key)], -1)
    if q_norm.tp_world > 1:
        mean_squares = tensor_model_parallel_all_reduce(mean_squares) / q_norm.tp_world
    query_factor, key_factor = torch.rsqrt(mean_squares + q_norm.variance_epsilon).chunk(2, -1)
    query = query * query_factor * q_norm.weight
    key = key * key_factor * k_norm.weight
    return query.to(qkv.dtype), key.to(qkv.dtype), value
