"""How one request wants its tokens to be sampled."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Integral

import numpy as np

from hpu_attn.config.errors import InputError
from hpu_attn.engine.sampling.config import MAX_LOGPROB_TOKEN_IDS, SamplerConfig

FLOAT32_MAX = float(np.finfo(np.float32).max)
_GREEDY_BELOW = 1e-5

# Each test is written so that NaN fails it.
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: 0 <= value <= FLOAT32_MAX, "finite and at least 0"),
    "top_k": (
        lambda value: isinstance(value, Integral) and value >= -1,
        "a whole number of at least -1",
    ),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "min_p": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "presence_penalty": (lambda value: -2 <= value <= 2, "between -2 and 2"),
    "frequency_penalty": (lambda value: -2 <= value <= 2, "between -2 and 2"),
    # Logits are divided by it, and have to stay finite.
    "repetition_penalty": (
        lambda value: 1e-30 <= value <= FLOAT32_MAX,
        "finite and at least 1e-30",
    ),
    "min_tokens": (lambda value: 0 <= value < 2**30, "at least 0 and below 2**30"),
}


@dataclass(frozen=True)
class SamplingParams:
    """The fields mean what vLLM's fields of the same names do, but bad words are token ids."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # With none, every token is allowed.
    bad_words: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()  # all that `min_tokens` holds back, end of sequence too
    seed: int | None = None
    logprobs: int | None = None
    logprob_token_ids: Sequence[int] = ()  # These are reported in place of the likeliest tokens.
    prompt_logprobs: int | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or bool(self.logprob_token_ids)

    @property
    def banned_token_ids(self) -> list[int]:
        """The bad words of one token, which are banned whatever comes before them."""
        return [word[0] for word in self.bad_words if len(word) == 1]

    @property
    def long_bad_words(self) -> list[Sequence[int]]:
        """The bad words of several tokens, whose last token is banned after the others."""
        return [word for word in self.bad_words if len(word) > 1]

    @property
    def held_back_token_ids(self) -> Sequence[int]:
        """The tokens that are banned until the output has `min_tokens` tokens."""
        return self.stop_token_ids if self.min_tokens else ()

    def check(self, config: SamplerConfig) -> None:
        """Raise `InputError` unless a sampler with these settings can serve the request."""
        for name, (holds, expected) in _RANGES.items():
            if not holds(getattr(self, name)):
                raise InputError(f"{name}={getattr(self, name)!r} must be {expected}.")
        self._check_constraints(config)
        self._check_logprobs(config)

    def _check_constraints(self, config: SamplerConfig) -> None:
        _check_token_ids("logit_bias", self.logit_bias, config)
        _check_token_ids("allowed_token_ids", self.allowed_token_ids, config)
        _check_token_ids("bad_words", chain.from_iterable(self.bad_words), config)
        _check_token_ids("stop_token_ids", self.held_back_token_ids, config)
        for token, bias in self.logit_bias.items():
            if not bias <= FLOAT32_MAX:
                raise InputError(f"logit_bias[{token}]={bias!r} must be finite, or -inf.")
        if (total := sum(map(len, self.long_bad_words))) > config.max_bad_word_tokens:
            raise InputError(
                f"bad_words has {total} tokens in words of several tokens, but the limit is "
                f"{config.max_bad_word_tokens}. Use fewer words."
            )
        banned = {*self.banned_token_ids, *self.held_back_token_ids}
        if self.allowed_token_ids and banned.issuperset(self.allowed_token_ids):
            raise InputError(
                "No token is left: each of allowed_token_ids is a bad word, or a stop token that "
                "min_tokens holds back. Allow another token."
            )

    def _check_logprobs(self, config: SamplerConfig) -> None:
        _check_token_ids("logprob_token_ids", self.logprob_token_ids, config)
        if len(self.logprob_token_ids) > MAX_LOGPROB_TOKEN_IDS:
            raise InputError(
                f"logprob_token_ids has {len(self.logprob_token_ids)} tokens, but the limit is "
                f"{MAX_LOGPROB_TOKEN_IDS}."
            )
        limit = config.logprobs_count(config.max_logprobs)
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(self, name)
            if count is not None and not 0 <= config.logprobs_count(count) <= limit:
                raise InputError(
                    f"{name}={count} must ask for 0 to {limit} tokens. For more, raise "
                    "--max-logprobs."
                )


def _check_token_ids(name: str, token_ids: Iterable[int], config: SamplerConfig) -> None:
    for token in token_ids:
        if not isinstance(token, Integral) or not 0 <= token < config.vocab_size:
            raise InputError(
                f"{name} has the token id {token!r}, but the model's ids run from 0 to "
                f"{config.vocab_size - 1}."
            )
