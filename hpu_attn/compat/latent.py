"""`flat_pa_mla`: `flat_pa` over a latent cache, whose values are the start of its keys."""

from typing import Any

import torch
from torch import Tensor

from hpu_attn.compat import arguments
from hpu_attn.compat.kernel import flat_pa
from hpu_attn.config.errors import InputError


def flat_pa_mla(
    *,
    key_cache: Tensor,
    value_cache: Tensor | None,
    block_list: Tensor,
    block_size: int,
    keys_fetch_func: arguments.Fetch,
    values_fetch_func: arguments.Fetch | None,
    kv_lora_rank: int | None,
    **others: Any,
) -> Tensor:
    """Returns [batch, heads, kv_lora_rank]. The other arguments are those of `flat_pa`.

    A `value_cache`, if there is one, holds the latents, and `key_cache` then only the rest.
    """
    by_block = arguments.in_blocks("key_cache", key_cache, block_size)
    keys = arguments.fetch(keys_fetch_func, by_block, block_list, None)
    if value_cache is not None and values_fetch_func is not None:
        by_block = arguments.in_blocks("value_cache", value_cache, block_size)
        values = arguments.fetch(values_fetch_func, by_block, block_list, None)
        keys = torch.cat([values, keys], -1)
        values = values.nan_to_num(0, 0, 0)  # The keys keep the NaN, for the queries that see it.
    elif value_cache is None and kv_lora_rank and 0 < kv_lora_rank <= keys.shape[-1]:
        values = keys[..., :kv_lora_rank]
    else:
        raise InputError(
            f"kv_lora_rank={kv_lora_rank} must be from 1 to {keys.shape[-1]}, or else value_cache "
            "and values_fetch_func must be given."
        )
    fetched: dict[str, Any] = {"keys_fetch_func": _as_it_is, "values_fetch_func": _as_it_is}
    return flat_pa(key_cache=keys, value_cache=values, block_list=block_list, **fetched, **others)


def _as_it_is(blocks: Tensor, block_list: Tensor) -> Tensor:
    return blocks
