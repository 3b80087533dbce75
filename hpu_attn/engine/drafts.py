"""Draft tokens by prompt lookup: what followed the last time that a request's ending was seen."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hpu_attn.engine.token_table import Run


class NgramConfig(NamedTuple):
    shortest: int  # of the ending that must match
    longest: int


class NgramDrafts:
    """It keeps a copy of the token table on the host, so it has to see each step's tokens."""

    def __init__(self, config: NgramConfig, rows: int, width: int, max_model_len: int) -> None:
        self._config, self._max_model_len = config, max_model_len
        self._tokens = np.zeros((rows, width), np.int32)

    def write(self, runs: Iterable[Run]) -> None:
        for row, position, tokens in runs:
            self._tokens[row, position : position + len(tokens)] = tokens

    def propose(self, row: int, length: int, count: int) -> list[int]:
        """What follows the earliest of the longest matches."""
        tokens = self._tokens[row, :length]
        ends, matched = (tokens[:-1] == tokens[-1]).nonzero()[0], 1
        while matched < self._config.longest:
            longer = ends[ends >= matched]
            longer = longer[tokens[longer - matched] == tokens[max(length - 1 - matched, 0)]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if not len(ends) or matched < self._config.shortest:
            return []
        count = max(0, min(count, self._max_model_len - length))
        return tokens[ends[0] + 1 : ends[0] + 1 + count].tolist()
