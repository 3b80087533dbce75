"""The logits processors. Each takes float32 logits [rows, vocabulary] and returns new ones.

A number that a row has one of comes as [rows, 1]. A row with neutral values keeps its logits
exactly, so that its token does not depend on what the other rows asked for.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class History(NamedTuple):
    """Each row's prompt and output so far."""

    tokens: Tensor  # Past its length, a row may hold anything.
    prompt_lens: Tensor
    lengths: Tensor


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> Tensor:
    """Ban token `32 * i + j` unless bit `j` of the row's word `i` is set."""
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = torch.bitwise_right_shift(bitmask.unsqueeze(2), shifts) & 1
    return torch.where(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf, logits)


def apply_bad_words(logits: Tensor, history: History, tokens: Tensor, offsets: Tensor) -> Tensor:
    """Ban the last token of each word whose other tokens end the output; see `Constraints`."""
    positions = history.lengths + offsets
    width = history.tokens.shape[1]
    found = history.tokens.gather(1, positions.clamp(0, width - 1).long())
    mismatches = ((offsets < 0) & ((found != tokens) | (positions < history.prompt_lens))).float()
    # A word matches if the count of mismatches does not grow between its first token and its last.
    before = mismatches.cumsum(1) - mismatches
    columns = torch.arange(tokens.shape[1], dtype=torch.int32, device=logits.device)
    word_starts = columns - offsets.clamp(min=0)
    completes = (offsets > 0) & (before == before.gather(1, word_starts.long()))
    return torch.where(_count(logits, tokens.long(), completes) > 0, -torch.inf, logits)


def apply_penalties(
    logits: Tensor, history: History, repetition: Tensor, frequency: Tensor, presence: Tensor
) -> Tensor:
    """The repetition penalty counts the prompt and the output, and the others only the output."""
    positions = torch.arange(history.tokens.shape[1], dtype=torch.int32, device=logits.device)
    tokens = history.tokens.clamp(0, logits.shape[1] - 1).long()
    known = positions < history.lengths
    seen = _count(logits, tokens, known) > 0
    counts = _count(logits, tokens, known & (positions >= history.prompt_lens))
    factors = torch.where(seen, repetition, 1.0)
    logits = torch.where(seen & (logits > 0), logits / factors, logits * factors)
    return logits - frequency * counts - presence * counts.clamp(max=1)


def apply_min_p(logits: Tensor, log_min_p: Tensor) -> Tensor:
    return _ban_below(logits, logits.amax(1, keepdim=True) + log_min_p)


def apply_top_k_top_p(logits: Tensor, count: Tensor, mass: Tensor) -> Tensor:
    """Ban the `count` least likely tokens, then the least likely up to `mass` of what is left.

    A token that ties with the last one kept is kept too, so the sort need not be stable.
    """
    vocab_size = logits.shape[1]
    ascending = logits.sort(1).values
    kth_largest = ascending.gather(1, count.long())
    # Summing from the smallest keeps the tail's mass accurate.
    tail_mass = _ban_below(ascending, kth_largest).softmax(1).cumsum(1)
    dropped = (mass >= tail_mass).int().sum(1, keepdim=True, dtype=torch.int32)
    least_kept = ascending.gather(1, dropped.clamp(max=vocab_size - 1).long())
    return _ban_below(logits, torch.maximum(kth_largest, least_kept))


def _ban_below(logits: Tensor, cutoff: Tensor) -> Tensor:
    return torch.where(logits < cutoff, -torch.inf, logits)


def _count(logits: Tensor, tokens: Tensor, counted: Tensor) -> Tensor:
    """Count each row's tokens by id, in float32, since a Gaudi scatters no integers."""
    return torch.zeros_like(logits).scatter_add(1, tokens, counted.float())
