"""How each kind of layer makes the terms of its recurrence from a token.

Both kinds keep a matrix S for each head, and do this for each token:

    S = exp(log_decay) * S
    S = S + outer(key, update)
    result = query @ S

In Mamba-2 the update is `strength * value`. In Gated DeltaNet it is `strength * (value - key @ S)`,
which is called the delta rule.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hpu_attn.ops.recurrent.states import StateSize

_NORM_EPSILON = 1e-6


class Terms(NamedTuple):
    """All are float32."""

    query: Tensor  # [tokens, key_heads, key_size]
    key: Tensor  # likewise
    value: Tensor  # [tokens, heads, value_size]
    log_decay: Tensor  # [tokens, heads], at most 0
    strength: Tensor  # [tokens, heads]


class Rule(ABC):
    """One layer's parameters. Make it once the weights are loaded, since it copies them.

    Args:
        conv_weight: [channels, conv_width], or with a 1 between those as in torch's Conv1d.
        decay_rate: [heads], the papers' A. It is -exp(A_log).
        dt_bias: [heads].
    """

    has_delta_rule: ClassVar[bool]

    def __init__(
        self,
        size: StateSize,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        decay_rate: Tensor,
        dt_bias: Tensor,
    ) -> None:
        self.size = size
        by_tap = conv_weight.detach().reshape(size.channels, size.conv_width).t()
        self.conv_weight = by_tap.float().contiguous()
        self.conv_bias = None if conv_bias is None else conv_bias.detach().float()
        self.decay_rate = decay_rate.detach().float()
        self.dt_bias = dt_bias.detach().float()

    def convolve(self, taps: Sequence[Tensor]) -> Tensor:
        """Apply the causal convolution and its SiLU. Each tap is [..., channels] in float32.

        The last tap has the tokens themselves, and each other the tokens before those of the next.
        """
        weights = self.conv_weight.unbind()
        total = taps[0] * weights[0]
        for tap, weight in zip(taps[1:], weights[1:], strict=True):
            total += tap * weight
        return self.activate(total)

    def activate(self, total: Tensor) -> Tensor:
        """Add the bias to the sum of the convolution's taps, and apply SiLU, both in place."""
        if self.conv_bias is not None:
            total += self.conv_bias
        return functional.silu(total, inplace=True)

    @abstractmethod
    def terms(self, convolved: Tensor, gates: Tensor) -> Terms:
        """`convolved` is [tokens, channels], and `gates` is [tokens, gates]. Both are float32."""

    def finish(self, result: Tensor, terms: Terms) -> Tensor:
        """Add what bypasses the state to a result of [tokens, heads, value_size]."""
        return result


class GatedDeltaNet(Rule):
    """Its channels are the queries, the keys and the values. Its gates are all b, then all a."""

    has_delta_rule = True

    def terms(self, convolved: Tensor, gates: Tensor) -> Terms:
        size = self.size
        key_channels = size.key_heads * size.key_size
        query_and_key = convolved[:, : 2 * key_channels].unflatten(1, (2, size.key_heads, -1))
        value = convolved[:, 2 * key_channels :].unflatten(1, (size.heads, -1))
        squares = (query_and_key * query_and_key).sum(-1, keepdim=True)
        query_scale, key_scale = torch.rsqrt(squares + _NORM_EPSILON).unbind(1)
        query, key = query_and_key.unbind(1)
        strength, time_step = gates.split(size.heads, 1)
        return Terms(
            query=query * (query_scale * size.key_size**-0.5),
            key=key * key_scale,
            value=value,
            log_decay=self.decay_rate * functional.softplus(time_step + self.dt_bias),
            strength=strength.sigmoid(),
        )


class Mamba2(Rule):
    """Its channels are x, B and C, and its gates are dt. `skip` is D, and is [heads]."""

    has_delta_rule = False

    def __init__(
        self,
        size: StateSize,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        decay_rate: Tensor,
        dt_bias: Tensor,
        skip: Tensor,
    ) -> None:
        super().__init__(size, conv_weight, conv_bias, decay_rate, dt_bias)
        self.skip = skip.detach().float()

    def terms(self, convolved: Tensor, gates: Tensor) -> Terms:
        size = self.size
        value_channels = size.heads * size.value_size
        key, query = convolved[:, value_channels:].unflatten(1, (2, size.key_heads, -1)).unbind(1)
        time_step = functional.softplus(gates + self.dt_bias)
        return Terms(
            query=query,
            key=key,
            value=convolved[:, :value_channels].unflatten(1, (size.heads, -1)),
            log_decay=self.decay_rate * time_step,
            strength=time_step,
        )

    def finish(self, result: Tensor, terms: Terms) -> Tensor:
        return result + terms.value * self.skip[:, None]
