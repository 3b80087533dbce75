"""The CPU's cache write, which checks and copies each token in one compiled loop."""

from torch import Tensor

from hpu_attn import native


def store_tokens(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Do `KVCache.store` for contiguous caches that have the tokens' dtype."""
    cache_slots, heads, size = key_cache.shape
    shape = (slots.numel(), heads, size)
    if key.shape != shape or value.shape != shape or value.dtype != key.dtype:
        raise ValueError(f"K {key.shape} and V {value.shape} must be {shape}, and of one dtype.")
    key = _with_whole_tokens(key)
    value = _with_whole_tokens(value)
    slots = slots.long().contiguous()
    tokens = (key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0))
    targets = (key_cache.data_ptr(), value_cache.data_ptr(), slots.data_ptr())
    sizes = (shape[0], cache_slots, heads, size, native.DTYPE_CODES[key.dtype])
    if not native.call("store_tokens", *tokens, *targets, *sizes):
        wrong = slots[(slots < 0) | (slots >= cache_slots)]
        raise IndexError(f"Slot {wrong[0]} is outside the cache's {cache_slots}.")


def _with_whole_tokens(tokens: Tensor) -> Tensor:
    """The tokens may lie apart, as within a joined projection, but each must be in one piece."""
    return tokens if tokens.stride()[1:] == (tokens.shape[2], 1) else tokens.contiguous()
