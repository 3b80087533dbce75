"""The sampler's settings, which fix every shape but the number of rows in a step."""

from dataclasses import dataclass
from typing import Literal, get_args

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

MAX_LOGPROB_TOKEN_IDS = 128  # This is vLLM's limit too.
_MAX_TOP_LOGPROBS = 128


@dataclass(frozen=True)
class SamplerConfig:
    vocab_size: int
    max_requests: int  # the rows of the token table
    seed: int = 0  # for requests without their own; the same on every rank
    logprobs_mode: LogprobsMode = "raw_logprobs"
    max_logprobs: int = 20  # -1 for the whole vocabulary
    max_bad_word_tokens: int = 8192  # per request; words of one token do not count

    def __post_init__(self) -> None:
        if self.logprobs_mode not in get_args(LogprobsMode):
            raise InputError(
                f"logprobs_mode={self.logprobs_mode!r} is not understood. "
                f"Use one of {', '.join(get_args(LogprobsMode))}."
            )

    @property
    def bitmask_words(self) -> int:
        """The number of int32 words that hold one bit for each token."""
        return ceil_div(self.vocab_size, 32)

    @property
    def top_logprobs(self) -> int:
        """How many of the likeliest tokens the device finds. The host sorts for any more."""
        return min(self.logprobs_count(self.max_logprobs), _MAX_TOP_LOGPROBS)

    def logprobs_count(self, requested: int) -> int:
        """The number of tokens that a request for so many logprobs stands for."""
        return self.vocab_size if requested == -1 else min(requested, self.vocab_size)

    def needs_all_logprobs(self, requested: int | None) -> bool:
        """Whether so many logprobs need the whole vocabulary's values on the host."""
        return requested is not None and self.logprobs_count(requested) > self.top_logprobs
