"""Sampling parameters for the faulty model, at and beyond their limits.

Each of FIELDS draws its value from a `random.Random`.
"""

import math

from tests.faulty_model import EOS, POISON
from tests.models import VOCABULARY

A, B, C = 64, 65, 66  # the tokens of "a", "b" and "c"
NUMBERS = [0, 1, -1, 2, 0.5, 1e-4, 1e-30, 1e-300, 3e38, 1e300, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 2, 5, 20, 127, VOCABULARY, 2**31, 2**63, 2**70, -(2**70)]
IDS = [0, A, B, C, POISON, EOS] * 3 + [-1, VOCABULARY, 2**31, 2**70]
REALS = "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty"
FIELDS = {
    **dict.fromkeys(REALS.split(), lambda x: x.choice(NUMBERS)),
    **dict.fromkeys(
        ["top_k", "seed", "min_tokens", "max_tokens", "logprobs", "prompt_logprobs"],
        lambda x: x.choice(INTEGERS),
    ),
    **dict.fromkeys(
        ["allowed_token_ids", "stop_token_ids", "logprob_token_ids"],
        lambda x: x.choices(IDS, k=x.randrange(3)),
    ),
    "logit_bias": lambda x: {id: x.choice(NUMBERS) for id in x.choices(IDS, k=2)},
    "bad_words": lambda x: x.choices(["a", "ab", "bc", "!", " "], k=2),
    "regex": lambda x: x.choice(["abc", "[ab]+c", "!a?", "(a"]),
    "n": lambda x: 2,
    "ignore_eos": lambda x: True,
}
