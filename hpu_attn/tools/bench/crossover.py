"""Where the two paths cost the same."""

from collections.abc import Sequence

import numpy as np

from hpu_attn.tools.bench.results import Row


def span_line(rows: list[Row]) -> list[Row]:
    """Of one model's sweep, the rows that differ from the first in their span alone."""
    centre = rows[0].case
    keys = ("batch", "context", "shared")
    line = [row for row in rows if all(row.case[key] == centre[key] for key in keys)]
    return sorted(line, key=lambda row: row.case["fragmentation"])


def crossover(
    fragmentations: Sequence[float], gather: Sequence[float], contiguous: Sequence[float]
) -> float:
    """The fragmentation at which a line through the contiguous times meets the median gather time.

    Below 1, gather wins even on a compact cache. NaN: the times do not rise, so they say nothing.
    """
    if len(set(fragmentations)) < 2:
        return np.nan
    # Noise grows with the time, and the short spans matter most.
    slope, intercept = np.polyfit(
        fragmentations, contiguous, 1, w=np.reciprocal(contiguous, dtype=float)
    )
    return float((np.median(gather) - intercept) / slope) if slope > 0 else np.nan
