"""Finds the threshold below which a row's logits have a given weight, without sorting them.

It searches the floating-point numbers themselves, two bits in each pass over the logits. So it is
exact for any logits, in 16 passes, or in 8 for logits that came from bfloat16.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hpu_attn.device.hpu_layers import has_fused_layers
from hpu_attn.engine.sampling.params import FLOAT32_MAX

# There are fewer bfloat16 numbers than this, and so many float32 numbers from one to the next.
_POSITIONS = 2**16
_TRIED_AT_ONCE = 3  # They cut what is left into quarters.
_STRIDES = [4**power for power in reversed(range(8))]
_LOGITS_PER_THREAD = 2**18  # that a CPU searches at once, so that they stay in its cache

# For each of thresholds [rows, 3], whether the logits below it weigh at most their row's limit.
_LimitTest = Callable[[Tensor], Tensor]


class ThresholdSearch:
    """It holds the thresholds to try on the device."""

    def __init__(self, device: torch.device | str) -> None:
        numbers = _bfloat16_numbers()
        self._bfloat16_numbers = numbers.to(device)
        # These lie between the numbers, so no rounding in a division puts a logit across one.
        self._just_below = (numbers - numbers.abs() * 2**-10).to(device)

    def highest(
        self, logits: Tensor, weights: Tensor, limit: Tensor, bfloat16_divisor: Tensor | None
    ) -> Tensor:
        """Give each row a threshold that has as many logits below it as weigh at most `limit`.

        Args:
            logits: float32 [rows, vocabulary].
            weights: of the same shape, or [rows, 1].
            limit: [rows, 1]. If it is negative, no finite logit is below the threshold.
            bfloat16_divisor: [rows, 1], if the logits are bfloat16 numbers divided by it.
        """
        tile_rows = _rows_at_once(logits.device, *logits.shape)
        found = []
        for start in range(0, len(logits), tile_rows):
            tile = slice(start, start + tile_rows)
            is_within = _limit_test(logits[tile], weights[tile], limit[tile])
            zeros = torch.zeros_like(limit[tile])
            if bfloat16_divisor is None:
                found.append(self._among_float32(is_within, zeros))
            else:
                found.append(self._among_bfloat16(is_within, zeros, bfloat16_divisor[tile]))
        return torch.cat(found) if len(found) > 1 else found[0]

    def _among_bfloat16(self, is_within: _LimitTest, zeros: Tensor, divisor: Tensor) -> Tensor:
        def threshold_at(positions: Tensor) -> Tensor:
            return _look_up(self._just_below, positions) / divisor

        return threshold_at(_last_position(is_within, threshold_at, zeros))

    def _among_float32(self, is_within: _LimitTest, zeros: Tensor) -> Tensor:
        """Find the two bfloat16 numbers around the threshold, and then search between those."""
        number_at = partial(_look_up, self._bfloat16_numbers)
        position = _last_position(is_within, number_at, zeros)
        lower = number_at(position)
        spacing = (number_at(position + 1) - lower) / _POSITIONS

        def threshold_at(positions: Tensor) -> Tensor:
            return lower + spacing * positions

        return threshold_at(_last_position(is_within, threshold_at, zeros))


def _last_position(
    is_within: _LimitTest, threshold_at: Callable[[Tensor], Tensor], zeros: Tensor
) -> Tensor:
    """Of `_POSITIONS` rising thresholds, find each row's last that is within its limit, or 0."""
    quarters = torch.arange(1, 1 + _TRIED_AT_ONCE, dtype=torch.float32, device=zeros.device)
    position = zeros  # It is a float, since a card compiles `where` wrongly for integers.
    for stride in _STRIDES:
        tried = position.add(quarters, alpha=stride)
        position = torch.where(is_within(threshold_at(tried)), tried, position).amax(1, True)
    return position


def _limit_test(logits: Tensor, weights: Tensor, limit: Tensor) -> _LimitTest:
    rows, vocab_size = logits.shape
    logits = logits[:, None]
    weights = weights[:, None]

    def on_card(thresholds: Tensor) -> Tensor:
        return torch.where(logits < thresholds[:, :, None], weights, 0.0).sum(2) <= limit

    if has_fused_layers(logits.device):
        return on_card
    # A CPU is several times as fast without booleans, and with one buffer for all the passes.
    is_below = logits.new_empty((rows, _TRIED_AT_ONCE, vocab_size))

    def on_cpu(thresholds: Tensor) -> Tensor:
        torch.lt(logits, thresholds[:, :, None], out=is_below)
        return is_below.mul_(weights).sum(2) <= limit

    return on_cpu


def _look_up(table: Tensor, positions: Tensor) -> Tensor:
    return table.index_select(0, positions.int().flatten()).view(positions.shape)


@torch.compiler.assume_constant_result
def _rows_at_once(device: torch.device, rows: int, vocab_size: int) -> int:
    if has_fused_layers(device):
        return rows
    return max(1, torch.get_num_threads() * _LOGITS_PER_THREAD // vocab_size)


def _bfloat16_numbers() -> Tensor:
    """Give all finite ones in order, between float32's limits. The upper limit fills the table."""
    every_number = (np.arange(_POSITIONS, dtype=np.uint32) << 16).view(np.float32)
    finite = np.unique(every_number[np.isfinite(every_number)])
    table = np.full(_POSITIONS + 1, FLOAT32_MAX, np.float32)
    table[0] = -FLOAT32_MAX
    table[1 : 1 + len(finite)] = finite
    return torch.from_numpy(table)
