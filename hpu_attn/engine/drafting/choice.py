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
# What was seen fades by this factor in each step, so drafts that did not pay are tried again.
_FADING = 0.998

_STEPS_BETWEEN_PRICES = 7  # Pricing plans a step several times over.
_WEIGHT_OF_A_PRICE = 0.1
_CHANGE_OF_LOAD = 1.25  # When the decodes grow or shrink by this factor, old prices are dropped.
_FADING_OF_TRAFFIC = 0.99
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
        factor = min(_FADING, _REMEMBERED_TRIALS / max(self._trials, 1))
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
class _Traffic:
    """Sums over recent steps with decodes, in which each step fades."""

    steps: float = 0
    mixed_steps: float = 0
    speed: float = 0  # of each step's tokens for one decode
    prompt_tokens: float = 0
    output_tokens: float = 0
    finished: float = 0
    # Some of the prompts' tokens, and what the drafter takes for them.
    priced_tokens: float = 0
    priced_seconds: float = 0

    def fade(self) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value * _FADING_OF_TRAFFIC)


class DraftChoice:
    """`note_step` follows a step's launch, and `choose` its output, perhaps in another thread."""

    def __init__(self, prices: DraftPrices, most_drafts: int) -> None:
        self._prices = prices
        self._acceptance = Acceptance()
        self._count = most_drafts
        self._plain = _Price()
        self._mixed = _Price()
        self._traffic = _Traffic()

    def note_step(self, scheduled: ScheduledStep, batch_of: Callable[[], Batch]) -> None:
        step = scheduled.step
        is_decode = scheduled.is_decode
        decodes = int(np.count_nonzero(is_decode))
        is_mixed = decodes < len(is_decode)
        traffic = self._traffic
        traffic.finished += len(step.finished)
        prompt_tokens = int(step.num_scheduled_tokens[~is_decode].sum())
        traffic.prompt_tokens += prompt_tokens
        if decodes == 0:
            return
        traffic.fade()
        traffic.steps += 1
        traffic.mixed_steps += is_mixed
        drafts = round(scheduled.num_drafts.sum() / decodes)
        traffic.speed += self._acceptance.tokens_by_count(drafts)[-1]
        if self._plain.is_due(decodes):
            batch = batch_of().select(is_decode)
            self._plain.add(self._prices.by_count(batch, is_decode[is_decode]) / decodes)
        if is_mixed and self._mixed.is_due(decodes):
            batch = batch_of()
            self._mixed.add(self._prices.by_count(batch, is_decode) / decodes)
            traffic.priced_tokens += prompt_tokens
            traffic.priced_seconds += self._prices.of_prompts(batch, is_decode)

    def choose(self, drafted: Ints, accepted: Ints) -> int:
        """Take the drafts of each request that has sampled, and give the count from now on."""
        self._acceptance.note(drafted, accepted)
        self._traffic.output_tokens += int((accepted + 1).sum())
        plain = self._plain.seconds
        if plain is None:
            return self._count
        seconds = self._seconds_per_token(plain)
        seconds[1:] *= 1 + _MARGIN
        best = int(seconds.argmin())
        if seconds[best] < (1 - _LEAST_GAIN) * seconds[self._count]:
            self._count = best
        return self._count

    def _seconds_per_token(self, plain: np.ndarray) -> np.ndarray:
        traffic = self._traffic
        tokens = self._acceptance.tokens_by_count(len(plain) - 1)
        step_seconds = plain
        if (mixed := self._mixed.seconds) is not None:
            # The sooner requests end, the more steps have the prompts of those that follow.
            speed_up = tokens * traffic.steps / traffic.speed
            plain_share = max(0, 1 - traffic.mixed_steps / traffic.steps) ** speed_up
            plain_share = plain_share.clip(_TINY, 1 - _TINY)  # 0 times forever would be NaN.
            step_seconds = plain_share * plain + (1 - plain_share) * mixed
        output_tokens = max(traffic.output_tokens, 1)
        # A request's last step has drafts beyond its end, and as a rule one more is under way.
        wasted_steps = _WASTED_STEPS * (1 - 1 / tokens) * traffic.finished / output_tokens
        seconds = step_seconds * (1 / tokens + wasted_steps)
        of_prompt_token = traffic.priced_seconds / max(traffic.priced_tokens, _TINY)
        seconds[1:] += traffic.prompt_tokens / output_tokens * of_prompt_token
        return seconds
