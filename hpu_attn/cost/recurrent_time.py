"""The time of a model's recurrent layers, by the model of a card's time. It is in seconds.

The counts of bytes and multiplications are the cost meter's, which the tests hold them against.
"""

from dataclasses import dataclass

import numpy as np

from hpu_attn.cost.card_time import CardTime, Numbers
from hpu_attn.cost.model_size import RecurrentSize

# How often a part passes over each sequence's state. It reads and writes the cache once, and the
# other passes are over its copy.
_DECODE_PASSES = 11.4
_RUN_PASSES = 8
_DRAFTS_PASSES = 12.9  # for trying drafts, and then for taking the accepted ones
_PASSES_FOR_EACH_QUERY = 0.7
# How often a scan passes over a float32 key and value for each head and token.
_PASSES_WITH_DELTA_RULE = 74
_PASSES_WITHOUT = 30
_PRODUCTS_OF_THE_INVERSE = 10  # each of two square matrices of a chunk's size


@dataclass(frozen=True)
class RecurrentTime:
    card: CardTime
    size: RecurrentSize

    def decode(self, rows: Numbers) -> Numbers:
        """One token in each row. A row of padding costs as much as any other."""
        return self.size.layers * self.card.moving(rows * _DECODE_PASSES * self.size.state_bytes)

    def drafts(self, rows: Numbers, queries: Numbers) -> Numbers:
        """A token and its drafts in each row."""
        passes = _DRAFTS_PASSES + _PASSES_FOR_EACH_QUERY * queries
        return self.size.layers * self.card.moving(rows * passes * self.size.state_bytes)

    def scan(self, tokens: Numbers, runs: Numbers) -> Numbers:
        """A scan with room for so many tokens of so many prompts, each of which begins a chunk."""
        size = self.size
        runs = np.minimum(runs, tokens)
        padded_tokens = (runs + (tokens - runs) // size.chunk_size) * size.chunk_size
        passes = _PASSES_WITH_DELTA_RULE if size.has_delta_rule else _PASSES_WITHOUT
        token_bytes = 4.0 * passes * size.heads * (size.key_size + size.value_size)
        moving = self.card.moving(
            padded_tokens * token_bytes + runs * float(_RUN_PASSES * size.state_bytes)
        )
        multiplying = self.card.multiplying(padded_tokens * self._token_multiplications)
        return size.layers * np.maximum(moving, multiplying)

    @property
    def _token_multiplications(self) -> float:
        size = self.size
        with_state = size.key_size * size.value_size
        with_keys = size.chunk_size * size.key_size
        with_values = size.chunk_size * size.value_size
        of_key_head = with_keys
        of_head: float = 2 * with_state + with_values
        if size.has_delta_rule:
            of_key_head += with_keys
            of_head += 2 * with_keys + with_values
            of_head += size.key_size**2 * (1 + size.value_size / size.chunk_size)  # transitions
            of_head += _PRODUCTS_OF_THE_INVERSE * size.chunk_size**2
        return float(size.key_heads * of_key_head + size.heads * of_head)
