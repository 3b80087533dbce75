"""How a query and a key become a logit."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpu_attn.attention.cache.layout import as_number
from hpu_attn.config.errors import InputError, finite_float, positive_float, positive_int
from hpu_attn.device.graph_backend import readable_on_host

_LONGEST_WINDOW = 2**31 - 1  # Gaudi compares integers in 32 bits.


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None
    slopes: Tensor | None = None  # [heads], float32
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], float32
    # A query sees only its own chunk, of `window` positions. It is planned as a sliding window.
    chunked: bool = False

    @classmethod
    def checked(
        cls,
        heads: int,
        device: torch.device,
        *,
        scale: Any,
        sliding_window: Any = None,
        alibi_slopes: Any = None,
        logit_softcap: Any = None,
        sinks: Any = None,
        chunked: bool = False,
    ) -> "Scoring":
        if sliding_window is not None:
            sliding_window = min(positive_int("sliding_window", sliding_window), _LONGEST_WINDOW)
        cap = as_number(logit_softcap)
        return cls(
            finite_float("scale", as_number(scale)),
            sliding_window,
            _per_head("alibi_slopes", alibi_slopes, heads, device),
            None if logit_softcap is None else positive_float("logit_softcap", cap),
            _per_head("sinks", sinks, heads, device, also=-math.inf),
            chunked,
        )

    def windows(self, positions: Tensor | None) -> Tensor | None:
        """Under chunks, the window of the query at each of `positions`."""
        if not (self.chunked and self.window):
            return None
        assert positions is not None
        return positions.remainder(self.window) + 1

    def hidden(self, distances: Tensor, windows: Tensor | None) -> Tensor:
        """Which keys do not count, by the query's position less the key's."""
        if self.window is None:
            return distances < 0
        return (distances < 0) | (distances >= (self.window if windows is None else windows))

    def logits(self, products: Tensor, scale: float, distances: Tensor | None) -> Tensor:
        """From q.k of shape [n, kv_heads, queries, group, keys], which it may overwrite.

        Only ALiBi needs `distances`, which are float32 and broadcast to that shape.
        """
        if self.softcap is not None:  # In bfloat16 each of these steps would round the logits.
            products = products.float().mul_(scale / self.softcap).tanh_().mul_(self.softcap)
        elif scale != 1:
            products = products.mul_(scale)
        if self.slopes is None or distances is None:
            return products
        return products - self.slopes.view(products.shape[1], 1, -1, 1) * distances

    def sink_weights(self, row_max: Tensor) -> Tensor:
        """What the sinks add to the sums. `row_max` is [n, kv_heads, queries, group, 1]."""
        assert self.sinks is not None
        return (self.sinks.view(row_max.shape[1], 1, -1, 1) - row_max).exp()

    def log_sum_exp(self, row_max: Tensor, row_sum: Tensor) -> Tensor:
        """From [n, kv_heads, queries, group, 1] to [n x queries, heads], with the sinks."""
        lse = (row_max.float() + row_sum.log()).transpose(1, 2).flatten(2).flatten(0, 1)
        if self.sinks is None:
            return lse
        larger = torch.maximum(lse, self.sinks)
        return larger + ((lse - larger).exp() + (self.sinks - larger).exp()).log()


def _per_head(
    name: str, values: Any, heads: int, device: torch.device, also: float | None = None
) -> Tensor | None:
    """One finite number per head (or `also`), as a private float32 copy on the device."""
    if values is None:
        return None
    try:
        tensor = torch.as_tensor(values, dtype=torch.float32).detach()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name}={values!r:.60} must be one number per head.") from None
    if tensor.shape != (heads,):
        raise InputError(f"{name} has shape {list(tensor.shape)} but there are {heads} heads.")
    if readable_on_host(tensor):
        for head, number in enumerate(tensor.tolist()):
            if number != also:
                finite_float(f"{name}[{head}]", number)
    return tensor.to(device, copy=True).contiguous()
