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


def _count(logits: Tensor, tokens: Tensor, counted: Tensor) -> Tensor:
    """Count each row's tokens by id, in float32, since a Gaudi scatters no integers."""
    return torch.zeros_like(logits).scatter_add(1, tokens, counted.float())
