"""How a query and a key become a logit."""

import math
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hpu_attn.attention.cache.layout import as_number
from hpu_attn.config.errors import InputError, finite_float, positive_float, positive_int
from hpu_attn.device.graph_backend import readable_on_host

_LONGEST_WINDOW = 2**31 - 1  # Gaudi compares integers in 32 bits.


@dataclass(frozen=True)
class Scoring:
    """A layer's options of attention. `PagedAttention` says what each means."""

    scale: float
    window: int | None = None
    slopes: Tensor | None = None  # [heads], float32, for ALiBi
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], float32
    # A query sees only the chunk of `window` positions that it lies in. It is planned as a window.
    chunked: bool = False

    @classmethod
    def checked(
        cls,
        heads: int,
        device: torch.device,
        *,
        scale: float | Tensor,
        sliding_window: int | None = None,
        alibi_slopes: ArrayLike | None = None,
        logit_softcap: float | Tensor | None = None,
        sinks: ArrayLike | None = None,
        chunked: bool = False,
    ) -> "Scoring":
        """Check a caller's options, and copy those that are tensors to the device."""
        window = None
        if sliding_window is not None:
            window = min(positive_int("sliding_window", sliding_window), _LONGEST_WINDOW)
        softcap = None
        if logit_softcap is not None:
            softcap = positive_float("logit_softcap", as_number(logit_softcap))
        return cls(
            scale=finite_float("scale", as_number(scale)),
            window=window,
            slopes=_per_head("alibi_slopes", alibi_slopes, heads, device),
            softcap=softcap,
            sinks=_per_head("sinks", sinks, heads, device, also_allowed=-math.inf),
            chunked=chunked,
        )

    def query_windows(self, positions: Tensor | None, packed: Tensor | None) -> Tensor | None:
        """Return how many keys each query sees, unless that is the same for all.

        In a chunked layer it sees back to its chunk's start. `packed` are a prefill's own windows.
        """
        if not (self.chunked and self.window):
            return packed if packed is None or not self.window else packed.clamp(max=self.window)
        assert positions is not None
        in_chunk = positions.remainder(self.window) + 1
        return in_chunk if packed is None else torch.minimum(in_chunk, packed)

    def hidden(self, distances: Tensor, query_windows: Tensor | None) -> Tensor:
        """Mark the keys that a query does not see, given its position less each key's."""
        window = self.window if query_windows is None else query_windows
        if window is None:
            return distances < 0
        return (distances < 0) | (distances >= window)

    def alibi_distances(self, distances: Tensor) -> Tensor | None:
        """Return the distances in the form that `logits` takes, or None if it needs none."""
        return None if self.slopes is None else distances.float()

    def logits(self, products: Tensor, scale: float, distances: Tensor | None) -> Tensor:
        """Make logits of q.k, which is [n, kv_heads, queries, group, keys] and may be overwritten.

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
        """Return what the sinks add to the sums. `row_max` is [n, kv_heads, queries, group, 1]."""
        assert self.sinks is not None
        return (self.sinks.view(row_max.shape[1], 1, -1, 1) - row_max).exp()

    def log_sum_exp(self, row_max: Tensor, row_sum: Tensor) -> Tensor:
        """Return [n x queries, heads], sinks included, from [n, kv_heads, queries, group, 1]."""
        lse = (row_max.float() + row_sum.log()).transpose(1, 2).flatten(2).flatten(0, 1)
        if self.sinks is None:
            return lse
        larger = torch.maximum(lse, self.sinks)
        return larger + ((lse - larger).exp() + (self.sinks - larger).exp()).log()


def _per_head(
    name: str,
    values: ArrayLike | None,
    heads: int,
    device: torch.device,
    also_allowed: float | None = None,
) -> Tensor | None:
    """Check that each head has one finite number, and return a float32 copy on the device."""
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
            if number != also_allowed:
                finite_float(f"{name}[{head}]", number)
    return tensor.to(device, copy=True).contiguous()
