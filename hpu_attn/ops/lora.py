"""LoRA for a batch in which each token has its own adapter, or none.

Habana's runtime has no operator for it, so every device runs this one program.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LowRank(NamedTuple):
    """The adapters of one linear layer, one in each slot. A lower rank is padded with zeros.

    A fused layer's output has several parts, such as Q, K and V. Each has its own A and B.
    """

    a: Tensor  # [slots, parts, rank, inputs]
    b: tuple[Tensor, ...]  # [slots, rank, outputs] for each part: scaled, and always finite

    @classmethod
    def zeros(
        cls,
        slots: int,
        rank: int,
        inputs: int,
        outputs: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> "LowRank":
        a = torch.zeros(slots, len(outputs), rank, inputs, dtype=dtype, device=device)
        return cls(a, tuple(a.new_zeros(slots, rank, size) for size in outputs))

    def update(self, x: Tensor, mask: Tensor) -> Tensor:
        """What the adapters add to the layer's output for `x`, which is [tokens, inputs].

        `mask` is [tokens, slots], and true at the slot of each token's adapter.
        """
        hidden = (x @ self.a.flatten(0, 2).t()).view(len(x), *self.a.shape[:3])
        # Select, not multiply: another adapter may overflow on this token, and 0 * Inf is NaN.
        hidden = torch.where(mask[:, :, None, None], hidden, 0)
        parts = [hidden[:, :, i].flatten(1) @ b.flatten(0, 1) for i, b in enumerate(self.b)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def onto_inputs(self, by_head: Tensor, mask: Tensor, rows: slice) -> Tensor:
        """Multiply [heads, tokens, rows] by each head's `rows` of BA, into [heads, tokens, inputs].

        This and `onto_outputs` serve a layer of one part that latent attention has absorbed.
        """
        b = self._b_by_head(len(by_head), rows)
        return _masked(torch.bmm(by_head, b.mT), mask) @ self.a.flatten(0, 2)

    def onto_outputs(self, by_head: Tensor, mask: Tensor, rows: slice) -> Tensor:
        """Do as `update` for [heads, tokens, inputs], but give each head only its `rows`."""
        hidden = _masked(by_head @ self.a.flatten(0, 2).t(), mask)
        return torch.bmm(hidden, self._b_by_head(len(by_head), rows))

    def write(self, slot: Tensor, adapter: "LowRank") -> None:
        """Copy an `adapter` of one slot in. The slot is a tensor, so one graph serves them all."""
        for stored, new in zip((self.a, *self.b), (adapter.a, *adapter.b), strict=True):
            stored.index_copy_(0, slot, new.to(stored.device))

    def _b_by_head(self, heads: int, rows: slice) -> Tensor:
        """Give [heads, slots * rank, rows]."""
        [b] = self.b
        return b.flatten(0, 1).unflatten(1, (heads, -1))[..., rows].transpose(0, 1)


def _masked(hidden: Tensor, mask: Tensor) -> Tensor:
    """Keep, in [heads, tokens, slots * rank], only what each token's adapter gave."""
    by_slot = hidden.unflatten(2, (mask.shape[1], -1))
    return torch.where(mask[:, :, None], by_slot, 0).flatten(2)
