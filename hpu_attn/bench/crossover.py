"""Where the two paths cost the same."""

from collections.abc import Sequence

import numpy as np


def crossover(
    fragmentations: Sequence[float], gather: Sequence[float], contiguous: Sequence[float]
) -> float:
    """The fragmentation at which a line through the contiguous times meets the mean gather time.

    Below 1, gather wins even on a compact cache. NaN: the times do not rise, so they say nothing.
    """
    slope, intercept = np.polyfit(fragmentations, contiguous, 1)
    return float((np.mean(gather) - intercept) / slope) if slope > 0 else np.nan
