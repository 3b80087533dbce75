"""The host's side of sampling: each request's numbers, and the inputs of a step."""

import math
from functools import cache
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array
from hpu_attn.engine.sampling import rng
from hpu_attn.engine.sampling.config import SamplerConfig
from hpu_attn.engine.sampling.params import SamplingParams
from hpu_attn.engine.sampling.variants import Variant

# The columns of `SamplingInputs.ints` and `.floats`. Packed, they take two copies to the device.
TABLE_ROW, CONSTRAINT_ROW, PROMPT_LEN, MIN_TOKENS, NARROW_TOP_K, HAS_GRAMMAR, FIRST_KEY = range(7)
TEMPERATURE, WIDE_TOP_K_DROPS, TOP_P_DROPS, LOG_MIN_P, REPETITION, FREQUENCY, PRESENCE = range(7)

_variant_of = cache(Variant.from_bits)
_GRAMMAR = Variant(grammar=True).to_bits()

Indices = NDArray[np.integer[Any]]


class GrammarRows(NamedTuple):
    """The rows of a step's logits that have a grammar, and a row of vLLM's bitmask for each."""

    rows: Indices
    bitmask: NDArray[np.int32]


class SamplingInputs(NamedTuple, Generic[Array]):
    """These are NumPy arrays on the host, and tensors of the same shapes on the device."""

    lengths: Array  # int32 [rows]: the tokens before the one to be sampled, prompt and drafts too
    ints: Array  # int32 [rows, 16]
    floats: Array  # float32 [rows, 7]
    grammar_bitmask: Array | None  # int32 [rows, bitmask words]; read only if `variant.grammar`


def without_lags(inputs: SamplingInputs[Tensor], by_row: Tensor) -> SamplingInputs[Tensor]:
    """Take off each length the number that its row of the token table has in `by_row`."""
    lags = by_row.index_select(0, inputs.ints[:, TABLE_ROW]).int()
    return inputs._replace(lengths=(inputs.lengths - lags).clamp(min=0))  # Padding has length 0.


class RequestArrays:
    """Each request's numbers, indexed by its row in the token table. The last row is padding."""

    def __init__(self, config: SamplerConfig) -> None:
        self._config = config
        rows = config.max_requests + 1
        self._ints = np.zeros((rows, FIRST_KEY + rng.ROUNDS), np.int32)
        self._floats = np.zeros((rows, PRESENCE + 1), np.float32)
        self._stages = np.zeros(rows, np.int32)
        self._blank_bitmask = np.zeros((0, config.bitmask_words), np.int32)
        self.write(0, SamplingParams(temperature=0, seed=0), 0, config.max_requests)
        self._ints[1:] = self._ints[0]
        self._floats[1:] = self._floats[0]

    def write(self, row: int, params: SamplingParams, prompt_len: int, constraint_row: int) -> None:
        assert params.seed is not None
        variant = Variant.of_request(params, self._config)
        vocab_size = self._config.vocab_size
        ints = self._ints[row]
        ints[TABLE_ROW] = row
        ints[CONSTRAINT_ROW] = constraint_row
        ints[PROMPT_LEN] = prompt_len
        ints[MIN_TOKENS] = params.min_tokens
        ints[NARROW_TOP_K] = params.top_k if variant.narrow_top_k else 0
        ints[FIRST_KEY:] = rng.round_keys(int(params.seed))
        floats = self._floats[row]
        floats[TEMPERATURE] = params.temperature if variant.random else 0
        floats[WIDE_TOP_K_DROPS] = vocab_size - params.top_k if variant.wide_top_k else -1
        # With a top_p of 1 nothing goes, not even a token whose probability rounds to 0.
        floats[TOP_P_DROPS] = 1 - params.top_p if variant.random and params.top_p < 1 else -1
        floats[LOG_MIN_P] = math.log(params.min_p) if variant.min_p else -math.inf
        floats[REPETITION] = params.repetition_penalty
        floats[FREQUENCY] = params.frequency_penalty
        floats[PRESENCE] = params.presence_penalty
        self._stages[row] = variant.to_bits()

    def gather(
        self, rows: Indices, lengths: Indices, size: int, grammar: GrammarRows | None
    ) -> tuple[SamplingInputs[np.ndarray], Variant]:
        """See `Sampler.prepare`. No later call changes the arrays, so a copy may be in flight."""
        padded_rows = np.full(size, self._config.max_requests)
        padded_rows[: len(rows)] = rows
        padded_lengths = np.zeros(size, np.int32)
        padded_lengths[: len(rows)] = lengths
        ints = self._ints.take(padded_rows, 0)
        floats = self._floats.take(padded_rows, 0)
        stages = int(np.bitwise_or.reduce(self._stages.take(padded_rows)))
        if grammar is not None and len(grammar.rows):
            bitmask = np.zeros((size, self._config.bitmask_words), np.int32)
            bitmask[grammar.rows] = grammar.bitmask
            ints[grammar.rows, HAS_GRAMMAR] = 1
            stages |= _GRAMMAR
        else:
            if len(self._blank_bitmask) < size:
                self._blank_bitmask = np.zeros((size, self._config.bitmask_words), np.int32)
            bitmask = self._blank_bitmask[:size]
        return SamplingInputs(padded_lengths, ints, floats, bitmask), _variant_of(stages)
