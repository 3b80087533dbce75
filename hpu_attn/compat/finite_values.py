"""Keeps the V in a host's cache finite, as our own cache does.

A hidden slot has weight 0, and 0 * NaN is NaN. Cleaning each token once, as it is written, spares
every decode a copy of V. The NaN moves into the token's key, so its own request still gets it.
"""

import inspect
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from hpu_attn.attention.cache.storage import with_finite_values


def clean_values(attention: Any) -> bool:
    """Wrap the host's attention class, since no later call has both K and V.

    Says whether its `forward` is one that we know.
    """
    attend = attention.forward
    names = [*inspect.signature(attend).parameters][1:]
    if not {"key", "value"} <= set(names):
        return False

    @wraps(attend)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        key = given["key"]
        value = given["value"]
        if key is not None and value is not None:  # A decode of cross-attention has neither.
            by_head = (-1, self.head_size)
            keys, values = with_finite_values(key.reshape(by_head), value.reshape(by_head))
            given["key"] = keys.view(key.shape)
            given["value"] = values.view(value.shape)
        return attend(self, **given)

    attention.forward = forward
    return True


def clean_latents(cache: Any) -> None:
    """Wrap the host's cache module. A latent is K and V in one, and has no dimension for heads."""
    write = cache.forward

    @wraps(write)
    def forward(self: Any, input: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if input is not None and input.dim() == 2:
            input = _finite_but_for_the_end(input)
        return write(self, input, *args, **kwargs)

    cache.forward = forward


def _finite_but_for_the_end(latents: Tensor) -> Tensor:
    """A latent's last number is in its rotary part, which is never read as a value."""
    wide = latents.bfloat16() if latents.itemsize == 1 else latents  # FP8 has no arithmetic.
    last, others = with_finite_values(wide[:, -1:], wide[:, :-1])
    return torch.cat([others, last], -1).to(latents.dtype)
