"""How a query and a key become a logit."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpu_attn.device.graphs import readable_on_host
from hpu_attn.errors import InputError, finite_float, positive_float, positive_int

_LONGEST_WINDOW = 2**31 - 1  # Gaudi compares integers in 32 bits.


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int | None = None
    slopes: Tensor | None = None  # [heads], float32
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], float32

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
    ) -> "Scoring":
        if sliding_window is not None:
            sliding_window = min(positive_int("sliding_window", sliding_window), _LONGEST_WINDOW)
        return cls(
            finite_float("scale", scale),
            sliding_window,
            _per_head("alibi_slopes", alibi_slopes, heads, device),
            None if logit_softcap is None else positive_float("logit_softcap", logit_softcap),
            _per_head("sinks", sinks, heads, device, also=-math.inf),
        )

    @property
    def is_plain(self) -> bool:
        """Whether a scale and a mask say it all."""
        return self.slopes is None and self.softcap is None and self.sinks is None

    def visible(self, age: Tensor) -> Tensor:
        """Which keys count, by `age`: the query's position less the key's."""
        return age >= 0 if self.window is None else (age >= 0) & (age < self.window)

    def logits(self, products: Tensor, age: Tensor, key_scale: float) -> Tensor:
        """From float32 q.k of shape [n, kv_heads, group, keys], and `age` [n, 1, 1, keys]."""
        scale = self.scale * key_scale
        if self.softcap is None:
            logits = products * scale
        else:
            logits = torch.tanh(products * (scale / self.softcap)) * self.softcap
        if self.slopes is not None:
            logits = logits - self.slopes.view(*products.shape[1:3], 1) * age.float()
        return logits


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
