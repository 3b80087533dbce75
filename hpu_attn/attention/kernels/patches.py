"""Attention among the patches of an image, in memory that grows only with their number.

Queries, keys, values and results are [rows, patches, heads, head_size]. A row is an image or a
tile. The masks are additive, and are [rows, 1, queries or 1, 1, keys].
"""

import torch
from torch import Tensor
from torch.nn import functional

from hpu_attn.attention.kernels import fused_sdpa
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.softmax import additive_mask, joined, sdpa_dtype

# Of a query and a key, in one call of FusedSDPA. Cards have failed beyond 2**28.
_MOST_PAIRS = 2**26


def padding_mask(is_padding: Tensor, dtype: torch.dtype) -> Tensor:
    """Hide the padding of one row from all its queries."""
    return additive_mask(is_padding, dtype).view(1, 1, 1, 1, -1)


def window_mask(windows: Tensor, window_size: int, dtype: torch.dtype) -> Tensor:
    """Give the mask for `attend_in_windows`, from the number of each patch's window.

    The numbers start at 1, and padding has 0. So padding sees itself, and stays finite.
    """
    blocks = _in_blocks(windows, window_size)
    is_hidden = blocks[:, :, None] != _with_neighbours(blocks)[:, None, :]
    return additive_mask(is_hidden, dtype)[:, None, :, None, :]


def attend_in_windows(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, arithmetic: Arithmetic
) -> Tensor:
    """Attend within the windows of one row, each of whose patches lie together.

    Windows at an image's edge are smaller, so the others may start anywhere. But a window that
    touches a block of a full window's size lies within that block and its two neighbours.
    """
    num_patches = query.shape[1]
    window_size = mask.shape[2]
    query = _in_blocks(query[0], window_size)
    keys = _with_neighbours(_in_blocks(keys[0], window_size))
    values = _with_neighbours(_in_blocks(values[0], window_size))
    output = attend(query, keys, values, mask, scale, arithmetic)
    return output.flatten(0, 1)[None, :num_patches]


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    arithmetic: Arithmetic,
) -> Tensor:
    """Let each patch see all the patches of its row that the mask does not hide."""
    if arithmetic.hpu_ops is None:
        return _by_flash(query, keys, values, mask, scale)
    dtype = sdpa_dtype(query.dtype)
    keys = keys.transpose(1, 2).to(dtype).contiguous()
    values = values.transpose(1, 2).to(dtype).contiguous()
    grouped = query.unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
    outputs = []
    for piece in grouped.split(_MOST_PAIRS // keys.shape[2], dim=2):
        outputs.append(fused_sdpa.masked(piece, keys, values, mask, scale, arithmetic).output)
    return joined(outputs, 2).transpose(1, 2).flatten(2, 3).to(query.dtype)


def _by_flash(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Torch's kernel for the CPU works in tiles, and does not expand the mask."""
    output = functional.scaled_dot_product_attention(
        query.transpose(1, 2).float(),
        keys.transpose(1, 2).float(),
        values.transpose(1, 2).float(),
        None if mask is None else mask.squeeze(3).float(),
        scale=scale,
        enable_gqa=query.shape[2] != keys.shape[2],
    )
    return output.transpose(1, 2).to(query.dtype)


def _in_blocks(by_patch: Tensor, size: int) -> Tensor:
    """From [patches, ...] to [blocks, size, ...], with zeros at the end."""
    if missing := -len(by_patch) % size:
        by_patch = torch.cat((by_patch, by_patch.new_zeros(missing, *by_patch.shape[1:])))
    return by_patch.unflatten(0, (-1, size))


def _with_neighbours(blocks: Tensor) -> Tensor:
    """From [blocks, size, ...] to [blocks, 3 * size, ...], with zeros beyond both ends."""
    edge = torch.zeros_like(blocks[:1])
    padded = torch.cat((edge, blocks, edge))
    return torch.cat((padded[:-2], blocks, padded[2:]), 1)
