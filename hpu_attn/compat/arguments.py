"""Brings the three generations of `flat_pa`'s arguments to one form. Reads shapes, never values."""

from collections.abc import Callable, Mapping

from torch import Tensor

from hpu_attn.config.errors import InputError

# Takes a cache [blocks, block_size, kv_heads, size] and the block list; with scales, those too.
Fetch = Callable[..., Tensor]
# K's are by slot. V's are a pair: by slot, and by block.
Scales = Tensor | tuple[Tensor, Tensor]


def refuse_unknown(keywords: Mapping[str, object]) -> None:
    """Hosts pass their prompt kernels along, such as `fsdpa_op`. Any other value may matter."""
    for name, value in keywords.items():
        if value is not None and not name.endswith("_op"):
            raise InputError(
                f"flat_pa does not know the argument {name!r}, which could change the result. "
                "Leave it out, or unset HPU_ATTN_DROP_IN to use the host's own kernel."
            )


def check_shape(name: str, tensor: object, **sizes: int) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name}={tensor!r:.60} must be a tensor of [{', '.join(sizes)}].")
    if tensor.shape != tuple(sizes.values()):
        raise InputError(
            f"{name} has shape {list(tensor.shape)}, "
            f"but must be [{', '.join(sizes)}], here {list(sizes.values())}."
        )


def in_blocks(name: str, cache: Tensor, block_size: int | None) -> Tensor:
    """A view of the cache as [blocks, block_size, kv_heads, size]."""
    if cache.dim() == 4 and (block_size is None or block_size == cache.shape[1]):
        return cache
    if cache.dim() == 3 and block_size and block_size > 0 and cache.shape[0] % block_size == 0:
        return cache.unflatten(0, (-1, block_size))
    raise InputError(
        f"{name} has shape {list(cache.shape)}, which does not fit block_size={block_size}. Pass "
        "[blocks, block_size, kv_heads, size], or [slots, kv_heads, size] with its block_size."
    )


def grouped_query(query: Tensor, kv_heads: int, head_size: int) -> Tensor:
    """The query as [batch, kv_heads, group, head_size]."""
    if query.dim() == 3 and (query.shape[1] == 1 or query.shape[2] == head_size):
        width = query.shape[1] * query.shape[2]
        kv_width = kv_heads * head_size
        if width % kv_width == 0:  # Not divmod, which torch.compile refuses on dynamic shapes.
            return query.reshape(query.shape[0], kv_heads, width // kv_width, head_size)
    raise InputError(
        f"query has shape {list(query.shape)}, but must be [batch, heads, {head_size}] or "
        f"[batch, 1, heads * {head_size}], with heads a multiple of the cache's {kv_heads}."
    )


def fetch(function: Fetch, cache: Tensor, block_list: Tensor, scales: Scales | None) -> Tensor:
    """[entries, block_size, kv_heads, size]. The host's function gathers or slices, and scales.

    Call it once for the whole list: on the contiguous path it reads only the list's length.
    """
    if scales is None:  # Older functions take no scales at all.
        blocks = function(cache, block_list)
    else:
        blocks = _fetch_scaled(function, cache, block_list, scales)
    if blocks.shape[0] != block_list.shape[0]:
        raise InputError(
            f"block_list has {block_list.shape[0]} entries, but the fetch returned "
            f"{blocks.shape[0]} from a cache of {cache.shape[0]} blocks. Use a smaller bucket."
        )
    return blocks


def _fetch_scaled(function: Fetch, cache: Tensor, block_list: Tensor, scales: Scales) -> Tensor:
    by_block = (-1, cache.shape[1])
    if isinstance(scales, Tensor):
        scales = scales.unflatten(0, by_block)
    else:
        scales = (scales[0].unflatten(0, by_block), scales[1])
    try:
        return function(cache, block_list, scales=scales)
    except TypeError as error:
        if "keyword argument 'scales'" not in str(error):
            raise
        raise InputError(
            "k_scales or v_scales were given, but the fetch function takes no `scales`. "
            "Upgrade Intel Neural Compressor, or unset VLLM_DYNAMIC_KV_QUANT."
        ) from error
