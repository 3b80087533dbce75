"""What goes into a step of the engine, and what comes out. Requests are known by their ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.engine.sampling import SamplingParams

_Ids = Mapping[str, Sequence[int]]
Blocks = (
    Sequence[Sequence[int]] | Sequence[int]
)  # equally many for each block table, or for the one


class NewRequest(NamedTuple):
    params: SamplingParams
    prompt_len: int
    adapter: str | None = None  # the digest of its LoRA adapter


@dataclass
class Step:
    """A scheduler's decision. Blocks have the scheduler's ids, which the engine may remap."""

    ids: list[str]  # the requests that compute tokens, in order
    starts: Ints  # the position of each one's first token
    counts: Ints  # how many tokens, drafts included
    new: Mapping[str, NewRequest] = field(default_factory=dict)
    finished: Collection[str] = ()
    preempted: Collection[str] = ()
    # All the blocks and all the tokens of each request that starts or resumes.
    block_tables: Mapping[str, Blocks] = field(default_factory=dict)
    histories: _Ids = field(default_factory=dict)
    added_blocks: Mapping[str, Blocks] = field(default_factory=dict)  # of running requests
    # Which the KV pool starts to fill in this step; -1 where a table's window has passed.
    loaded_blocks: Mapping[str, Blocks] = field(default_factory=dict)
    # Tokens from a request's start on, for the pipeline stages that did not sample them.
    relayed_tokens: _Ids = field(default_factory=dict)
    drafts: _Ids = field(default_factory=dict)  # the last of a request's tokens
    drafts_wanted: int = 0  # for the next step


class Grammar(NamedTuple):
    """Each constrained request has one row of bits for each of its drafts, and one more."""

    ids: Sequence[str]
    bitmask: NDArray[np.int32]
    stride: int | None = None  # If set, each one's rows are padded to so many.


class TokenLogprobs(NamedTuple):
    """For one position or, with one more axis, for a whole prompt."""

    token_ids: np.ndarray  # the position's own token, and then those that were asked for
    values: np.ndarray
    rank: np.ndarray  # of its own token


@dataclass
class StepOutput:
    ids: list[str]
    tokens: list[list[int]]  # for each request; none while its prompt is unfinished
    logprobs: dict[str, list[TokenLogprobs]] = field(default_factory=dict)  # one for each token
    prompt_logprobs: dict[str, TokenLogprobs] = field(default_factory=dict)
    # The requests that have no next token, and why. The scheduler has to end them.
    failures: dict[str, str] = field(default_factory=dict)
