"""Chooses each token's experts and their weights, with static shapes on every device."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Routing:
    """How the router's logits become a choice of experts."""

    top_k: int
    sigmoid: bool = False  # whether the scores are each logit's sigmoid, and not their softmax
    renormalize: bool = True  # whether a token's weights are made to add up to one
    scale: float = 1.0
    groups: int = 1  # The experts form equal groups, and a token chooses within its best ones.
    kept_groups: int = 1
    correction: Tensor | None = None  # [experts]. It shifts the choice, but not the weights.
    expert_scales: Tensor | None = None  # [experts]. Each multiplies its expert's final weight.

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From [tokens, experts], the int64 ids and the float32 weights, both [tokens, top_k]."""
        logits = logits.float()
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        # The logits have the order of the scores, and do not tie where those round to 0 or 1.
        merits = logits if self.correction is None else scores + self.correction.float()
        # A card's topk is not known to give valid indices for a row with NaN.
        merits = merits.masked_fill(merits != merits, 0)
        if self.kept_groups < self.groups:
            merits = self._within_best_groups(merits)
        ids = merits.topk(self.top_k).indices
        weights = scores.gather(1, ids)
        if self.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # Sigmoids can all be 0.
        if self.expert_scales is not None:
            scales = self.expert_scales.float().index_select(0, ids.flatten())
            weights = weights * scales.view(ids.shape)
        return ids, weights * self.scale

    def _within_best_groups(self, merits: Tensor) -> Tensor:
        """A group counts as its best expert, or with a correction as the sum of its best two."""
        grouped = merits.view(len(merits), self.groups, -1)
        of_groups = grouped.topk(1 if self.correction is None else 2).values.sum(-1)
        best = of_groups.topk(self.kept_groups).indices
        numbers = torch.arange(self.groups, device=merits.device)
        kept = (best[:, None] == numbers[:, None]).any(-1, keepdim=True)
        return grouped.masked_fill(~kept, -torch.inf).flatten(1)
