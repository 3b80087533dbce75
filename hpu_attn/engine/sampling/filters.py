"""Applies min_p, then top_k, then top_p. Each raises a cutoff, below which a row's logits go.

So a token that ties with the last one kept is kept too. Nothing is sorted: a narrow top_k looks at
the largest logits alone, and for all else `ThresholdSearch` finds the cutoff.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn.engine.sampling.largest import largest
from hpu_attn.engine.sampling.thresholds import ThresholdSearch
from hpu_attn.engine.sampling.variants import NARROW_TOP_K, Variant


class Filters(NamedTuple):
    """Each is [rows, 1]. A row that asks for none of them keeps its logits exactly."""

    log_min_p: Tensor
    narrow_top_k: Tensor  # int32; 0 unless the row has a top_k of at most NARROW_TOP_K
    wide_top_k_drops: Tensor  # how many tokens a wider top_k drops, or -1
    top_p_drops: Tensor  # 1 - top_p, or -1. Adding up the tail keeps a small one accurate.


def apply_filters(
    logits: Tensor,
    filters: Filters,
    variant: Variant,
    search: ThresholdSearch,
    bfloat16_divisor: Tensor | None,
) -> Tensor:
    """The logits are float32 [rows, vocabulary]. `ThresholdSearch` explains the last argument."""
    peak = logits.amax(1, keepdim=True)
    cutoff = peak + filters.log_min_p
    has_narrow_top_k = filters.narrow_top_k > 0
    if variant.narrow_top_k:
        cutoff = torch.where(has_narrow_top_k, _narrow_cutoff(logits, filters, cutoff), cutoff)
    if variant.wide_top_k:
        ones = torch.ones_like(peak)
        found = search.highest(logits, ones, filters.wide_top_k_drops, bfloat16_divisor)
        cutoff = torch.maximum(cutoff, found)
    if variant.wide_top_p:
        probabilities = _ban_below(logits, cutoff).softmax(1)
        # Over a whole vocabulary, a softmax can miss a total of 1 by more than one token weighs.
        total = probabilities.sum(1, keepdim=True)
        drops = torch.where(has_narrow_top_k, -1.0, filters.top_p_drops * total)
        found = search.highest(logits, probabilities, drops, bfloat16_divisor)
        cutoff = torch.maximum(cutoff, torch.where(found > peak, peak, found))
    return _ban_below(logits, cutoff)


def _narrow_cutoff(logits: Tensor, filters: Filters, cutoff: Tensor) -> Tensor:
    """Raise the cutoff by a narrow top_k, and then by top_p."""
    count = min(NARROW_TOP_K, logits.shape[1])
    descending = largest(logits, count).values
    kth_largest = descending.gather(1, (filters.narrow_top_k - 1).clamp(min=0).long())
    cutoff = torch.maximum(cutoff, kth_largest)
    backwards = torch.arange(count - 1, -1, -1, dtype=torch.int32, device=logits.device)
    ascending = descending.index_select(1, backwards)
    probabilities = _ban_below(ascending, cutoff).softmax(1)

    # Any kept token that is not among these ties with the least of them, and is as likely.
    num_others = ((logits >= cutoff).float().sum(1, keepdim=True) - count).clamp(min=0)
    of_others = num_others * probabilities[:, :1]
    tail_mass = (of_others + probabilities.cumsum(1)) / (1 + of_others)
    dropped = (tail_mass <= filters.top_p_drops).int().sum(1, keepdim=True, dtype=torch.int32)
    least_kept = ascending.gather(1, dropped.clamp(max=count - 1).long())
    return torch.maximum(cutoff, least_kept)


def _ban_below(logits: Tensor, cutoff: Tensor) -> Tensor:
    return torch.where(logits < cutoff, -torch.inf, logits)
