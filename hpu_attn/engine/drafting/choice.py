"""Chooses how many drafts the coming steps get: as many as give a token in the least time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Ints
from hpu_attn.engine.drafting.prices import DraftPrices
from hpu_attn.engine.requests import ScheduledStep

# Before any draft is seen, it is as if so many had been tried, and this share accepted.
_ASSUMED_TRIALS = 8
_ASSUMED_RATE = 0.7
_REMEMBERED_TRIALS = 512
# What was seen fades by one of these in each step. So drafts that did not pay are tried again.
_SLOW_FADING = 0.998
_QUICK_FADING = 0.99

_STEPS_BETWEEN_PRICES = 7  # Pricing plans a step several times over.
_WEIGHT_OF_A_PRICE = 0.1
_CHANGE_OF_LOAD = 1.25  # When the decodes grow or shrink by this factor, old prices are dropped.
_USUAL_OUTPUT = 256
_WASTED_STEPS = 1.5  # at the end of a request, if each of its steps gives many tokens
_MARGIN = 0.03  # by which drafts must seem to pay, since the prices are estimates
_LEAST_GAIN = 0.02  # for which the count changes
_TINY = 1e-9


class Acceptance:
    """The chance that a draft is accepted, if those before it were."""

    def __init__(self) -> None:
        self._trials = 0.0
        self._successes = 0.0

    def note(self, drafted: Ints, accepted: Ints) -> None:
        """Call it for each step. The drafts after a rejected one have had no trial."""
        self._successes += int(accepted.sum())
        self._trials += int(np.minimum(accepted + 1, drafted).sum())
        factor = min(_SLOW_FADING, _REMEMBERED_TRIALS / max(self._trials, 1))
        self._successes *= factor
        self._trials *= factor

    def tokens_by_count(self, most_drafts: int) -> np.ndarray:
        """Give the mean number of tokens from a decode with 0 drafts, with 1, and so on."""
        successes = self._successes + _ASSUMED_TRIALS * _ASSUMED_RATE
        rate = successes / (self._trials + _ASSUMED_TRIALS)
        return (rate ** np.arange(1 + most_drafts)).cumsum()


class _Price:
    """For each number of drafts, the time for one decode in recent steps of one kind."""

    def __init__(self) -> None:
        self.seconds: np.ndarray | None = None
        self._samples = 0
        self._load = 0
        self._steps_since = 0

    def is_due(self, decodes: int) -> bool:
        """Call it once for each step of this kind."""
        self._steps_since += 1
        if not self._load / _CHANGE_OF_LOAD <= decodes <= self._load * _CHANGE_OF_LOAD:
            self._load = decodes
            self._samples = 0
        return self._samples == 0 or self._steps_since >= _STEPS_BETWEEN_PRICES

    def add(self, seconds: np.ndarray) -> None:
        self._steps_since = 0
        self._samples += 1
        if self._samples > 1 and self.seconds is not None:
            weight = max(_WEIGHT_OF_A_PRICE, 1 / self._samples)
            mean = (1 - weight) * self.seconds + weight * seconds
            seconds = np.where(np.isinf(self.seconds), seconds, mean)
        self.seconds = seconds


@dataclass
class _Sums:
    def fade(self, factor: float) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value * factor)


@dataclass
class _Steps(_Sums):
    """Those with decodes. They change with the load, so they fade soon."""

    count: float = 0
    mixed: float = 0
    speed: float = 0  # the sum of each step's tokens for one decode


@dataclass
class _Requests(_Sums):
    """A lone user's prompts are rare, so these fade slowly."""

    finished: float = 0
    output_tokens: float = 0
    prompt_tokens: float = 0
    # Some of the prompts' tokens, and what the drafter takes for them.
    priced_tokens: float = 0
    priced_seconds: float = 0


class DraftChoice:
    """`note_step` follows a step's launch, and `choose` its output, perhaps in another thread."""

    def __init__(self, prices: DraftPrices, most_drafts: int) -> None:
        self._prices = prices
        self._acceptance = Acceptance()
        self._count = most_drafts
        self._plain = _Price()
        self._mixed = _Price()
        self._steps = _Steps()
        self._requests = _Requests()
        self._context = 0.0  # in tokens for each decode, with those that are shared counted once

    def note_step(self, scheduled: ScheduledStep, batch_of: Callable[[], Batch]) -> None:
        is_decode = scheduled.is_decode
        self._requests.finished += len(scheduled.step.finished)
        if not is_decode.all():
            self._note_prompts(scheduled, batch_of)
        if is_decode.any():
            self._note_decodes(scheduled, batch_of)

    def choose(self, drafted: Ints, accepted: Ints) -> int:
        """Take the drafts of each request that has sampled, and give the count from now on."""
        self._acceptance.note(drafted, accepted)
        self._requests.output_tokens += int((accepted + 1).sum())
        plain = self._plain.seconds
        if plain is None:
            return self._count
        seconds = self._seconds_per_token(plain)
        seconds[1:] *= 1 + _MARGIN
        best = int(seconds.argmin())
        if seconds[best] < (1 - _LEAST_GAIN) * seconds[self._count]:
            self._count = best
        return self._count

    def _note_prompts(self, scheduled: ScheduledStep, batch_of: Callable[[], Batch]) -> None:
        requests = self._requests
        is_decode = scheduled.is_decode
        tokens = int(scheduled.step.num_scheduled_tokens[~is_decode].sum())
        requests.prompt_tokens += tokens
        if requests.prompt_tokens >= _STEPS_BETWEEN_PRICES * requests.priced_tokens:
            requests.priced_tokens += tokens
            requests.priced_seconds += self._prices.of_prompts(batch_of(), is_decode)

    def _note_decodes(self, scheduled: ScheduledStep, batch_of: Callable[[], Batch]) -> None:
        is_decode = scheduled.is_decode
        decodes = int(np.count_nonzero(is_decode))
        is_mixed = decodes < len(is_decode)
        self._requests.fade(_SLOW_FADING)
        steps = self._steps
        steps.fade(_QUICK_FADING)
        steps.count += 1
        steps.mixed += is_mixed
        drafts = round(scheduled.num_drafts.sum() / decodes)
        steps.speed += self._acceptance.tokens_by_count(drafts)[-1]
        if self._plain.is_due(decodes):
            batch = batch_of().select(is_decode)
            self._context = len(np.unique(batch.blocks)) * batch.block_size / decodes
            self._plain.add(self._prices.by_count(batch, is_decode[is_decode]) / decodes)
        if is_mixed and self._mixed.is_due(decodes):
            self._mixed.add(self._prices.by_count(batch_of(), is_decode) / decodes)

    def _seconds_per_token(self, plain: np.ndarray) -> np.ndarray:
        requests = self._requests
        steps = self._steps
        tokens = self._acceptance.tokens_by_count(len(plain) - 1)
        step_seconds = plain
        if (mixed := self._mixed.seconds) is not None:
            # The sooner requests end, the more steps have the prompts of those that follow.
            speed_up = tokens * steps.count / steps.speed
            plain_share = max(0, 1 - steps.mixed / steps.count) ** speed_up
            plain_share = plain_share.clip(_TINY, 1 - _TINY)  # 0 times forever would be NaN.
            step_seconds = plain_share * plain + (1 - plain_share) * mixed

        # These go by one token of output. A first request is taken to be of a usual length.
        output_tokens = requests.output_tokens + _USUAL_OUTPUT
        ends = (requests.finished + 1) / output_tokens
        prompt_tokens = requests.prompt_tokens / output_tokens
        if self._count == 0:  # A draft model has to catch up with the running requests.
            prompt_tokens += self._context * ends
        # A request's last step has drafts beyond its end, and as a rule one more is under way.
        wasted_steps = _WASTED_STEPS * (1 - 1 / tokens) * ends
        seconds = step_seconds * (1 / tokens + wasted_steps)
        seconds[1:] += prompt_tokens * requests.priced_seconds / max(requests.priced_tokens, _TINY)
        return seconds
