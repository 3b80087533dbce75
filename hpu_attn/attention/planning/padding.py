"""How far a pass may be padded, whatever the model of time says that it costs.

The planner keeps these rules, and the fit of buckets counts on them.
"""

import numpy as np

from hpu_attn.cost.card_time import Numbers

# A step of so many tokens or more is padded by at most this share.
BOUNDED_FROM = 256
MOST_PADDING = 0.35
# A whole graph may be larger than the next cut pass, but by less, so that the mean stays low.
_MOST_PADDING_BEYOND_CUT = 0.3
# A decode whose rows are padded further than `most_rows` is taken to cost this share more.
PRICE_OF_EMPTY_ROWS = 0.3
_MOST_ROWS_FOR_EACH = 4


def most_tokens(tokens: Numbers, cut_size: Numbers) -> Numbers:
    """The largest whole graph for a step, which a pass of `cut_size` could take instead."""
    bound = np.maximum(tokens * (1 + _MOST_PADDING_BEYOND_CUT), cut_size)
    return np.where(tokens >= BOUNDED_FROM, bound, np.inf)


def most_rows(rows: Numbers) -> Numbers:
    return _MOST_ROWS_FOR_EACH * rows
