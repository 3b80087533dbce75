"""Chooses how many drafts the coming steps get: as many as give a token in the least time."""

from collections.abc import Callable

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Ints, Mask
from hpu_attn.engine.drafting.prices import DraftPrices

# Before any draft is seen, it is as if so many had been tried, and this share accepted.
_ASSUMED_TRIALS = 8
_ASSUMED_RATE = 0.7
_REMEMBERED_TRIALS = 512
# What was seen fades by this factor in each step, so drafts that did not pay are tried again.
_FADING = 0.998

_STEPS_BETWEEN_PRICES = 7  # Pricing plans a step several times over.
_WEIGHT_OF_A_PRICE = 0.1
_CHANGE_OF_LOAD = 1.25  # When the decodes grow or shrink by this factor, old prices are dropped.
_LEAST_GAIN = 0.02  # for which the count changes


class Acceptance:
    """The chance that a draft is accepted, if those before it were."""

    def __init__(self) -> None:
        self._trials = 0.0
        self._successes = 0.0

    def note(self, drafted: Ints, accepted: Ints) -> None:
        """Call it for each step. The drafts after a rejected one have had no trial."""
        self._successes += int(accepted.sum())
        self._trials += int(np.minimum(accepted + 1, drafted).sum())
        factor = min(_FADING, _REMEMBERED_TRIALS / max(self._trials, 1))
        self._successes *= factor
        self._trials *= factor

    @property
    def rate(self) -> float:
        successes = self._successes + _ASSUMED_TRIALS * _ASSUMED_RATE
        return successes / (self._trials + _ASSUMED_TRIALS)


class DraftChoice:
    """`note_step` follows a step's launch, and `choose` its output, perhaps in another thread."""

    def __init__(self, prices: DraftPrices, most_drafts: int) -> None:
        self._prices = prices
        self._acceptance = Acceptance()
        self._count = most_drafts
        # For each number of drafts, the mean time of recent steps for each of their decodes.
        self._seconds: np.ndarray | None = None
        self._num_priced = 0
        self._load = 0
        self._steps_since_price = 0
        # The tokens of recent steps.
        self._prompt_tokens = 0.0
        self._sampled_tokens = 1.0

    def note_step(self, query_lens: Ints, is_decode: Mask, batch: Callable[[], Batch]) -> None:
        self._prompt_tokens = self._prompt_tokens * _FADING + int(query_lens[~is_decode].sum())
        decodes = int(np.count_nonzero(is_decode))
        if decodes == 0:
            return
        self._steps_since_price += 1
        if not self._load / _CHANGE_OF_LOAD <= decodes <= self._load * _CHANGE_OF_LOAD:
            self._load = decodes
            self._num_priced = 0
        elif self._steps_since_price < _STEPS_BETWEEN_PRICES:
            return
        self._steps_since_price = 0
        self._num_priced += 1
        seconds = self._prices.by_count(batch(), is_decode) / decodes
        if self._num_priced > 1 and self._seconds is not None:
            weight = max(_WEIGHT_OF_A_PRICE, 1 / self._num_priced)
            mean = (1 - weight) * self._seconds + weight * seconds
            seconds = np.where(np.isinf(self._seconds), seconds, mean)
        self._seconds = seconds

    def choose(self, drafted: Ints, accepted: Ints) -> int:
        """Take the drafts of each request that has sampled, and give the count from now on."""
        self._acceptance.note(drafted, accepted)
        self._sampled_tokens = self._sampled_tokens * _FADING + int((accepted + 1).sum())
        seconds = self._seconds
        if seconds is None:
            return self._count
        tokens = (self._acceptance.rate ** np.arange(len(seconds))).cumsum()
        by_count = seconds / tokens
        prompt_share = self._prompt_tokens / max(self._sampled_tokens, 1)
        by_count[1:] += prompt_share * self._prices.drafters_prompt_token
        best = int(by_count.argmin())
        if by_count[best] < (1 - _LEAST_GAIN) * by_count[self._count]:
            self._count = best
        return self._count
