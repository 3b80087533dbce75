"""The CPU's fused kernel (csrc/), as a torch operator so that graphs can hold it."""

import torch
from torch import Tensor

from hpu_attn.cache.storage import KVCache
from hpu_attn.device import native
from hpu_attn.kernels.scoring import Scoring
from hpu_attn.planning.shapes import Shape


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    prompt: bool,
    blocks: int,
    block_size: int,
    window: int,
    scale: float,
    softcap: float,
    value_scale: float,
) -> Tensor:
    query = query.contiguous()
    out = torch.empty_like(query)
    tensors = (out, query, key, value, index.contiguous(), slopes, sinks)
    sizes = (*query.shape, key.shape[1], blocks, block_size, window)
    dtype = native.DTYPE_CODES[key.dtype]
    rest = (scale, softcap, value_scale, torch.get_num_threads(), query.dtype == torch.bfloat16)
    if not native.call("attend", *tensors, prompt, dtype, *sizes, *rest):
        raise MemoryError("The fused kernel could not allocate its workspace.")
    return out


_OPERATOR = native.define_operator(
    "attend", _attend, fake=lambda query, *_: query.new_empty(query.shape)
)


def fused(query: Tensor, cache: KVCache, shape: Shape, index: Tensor, scoring: Scoring) -> Tensor:
    """Decode or prefill. It reads each block where it lies, and skips all that is masked."""
    widened = query.dtype == torch.float16  # The C++ takes float32 and bfloat16 queries.
    out = _OPERATOR(
        query.float() if widened else query,
        cache.key,
        cache.value,
        index,
        scoring.slopes,
        scoring.sinks,
        shape.prompt,
        shape.blocks,
        cache.layout.block_size,
        scoring.window or 0,
        scoring.scale * cache.key_scale,
        scoring.softcap or 0.0,
        cache.value_scale,
    )
    return out.half() if widened else out
