"""What goes into a step of the engine, and what comes out. Requests are known by their ids."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hpu_attn.attention.planning.batch import Ints
from hpu_attn.engine.pooler import PoolingParams
from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.towers.tower import ImageFields

# A list of block ids for each of a request's block tables. The lists are equally long.
BlockIds = Sequence[Sequence[int]]
TokenIds = Sequence[int]


class Image(NamedTuple):
    """One image of a prompt."""

    key: str  # Images with the same one have the same embeddings.
    positions: Ints  # of the tokens that take its embeddings, in order
    fields: ImageFields  # what the processor has made of it, on the host
    columns: int = 0  # With M-RoPE its tokens are a grid, row by row, with so many in each.

    def tokens_within(self, start: int, stop: int) -> slice:
        """Which of its tokens lie from position `start` up to `stop`."""
        first, end = self.positions.searchsorted([start, stop]).tolist()
        return slice(first, end)


class NewRequest(NamedTuple):
    params: SamplingParams
    prompt_len: int
    adapter: str | None = None  # the digest of its LoRA adapter
    pooling: PoolingParams = PoolingParams()  # A pooling model reads these in place of `params`.


@dataclass
class Step:
    """A scheduler's decision. Blocks have the scheduler's ids, which the engine may remap."""

    request_ids: list[str]  # those that compute tokens, in order
    num_computed_tokens: Ints  # before this step, and so the position of each one's first token
    num_scheduled_tokens: Ints  # drafts included
    new: Mapping[str, NewRequest] = field(default_factory=dict)
    finished: Collection[str] = ()
    preempted: Collection[str] = ()
    # A request that starts or resumes brings all its blocks and all its tokens.
    block_tables: Mapping[str, BlockIds] = field(default_factory=dict)
    histories: Mapping[str, TokenIds] = field(default_factory=dict)
    images: Mapping[str, Sequence[Image]] = field(default_factory=dict)  # in the prompt's order
    freed_images: Collection[str] = ()  # the keys of those whose embeddings may go
    # A running request brings the blocks that it has gained.
    added_blocks: Mapping[str, BlockIds] = field(default_factory=dict)
    # The KV pool starts to fill these in this step. One that a table's window has passed is -1.
    loaded_blocks: Mapping[str, BlockIds] = field(default_factory=dict)
    # A pipeline stage that does not sample is told the tokens from `num_computed_tokens` on.
    relayed_tokens: Mapping[str, TokenIds] = field(default_factory=dict)
    # These are the last of a request's scheduled tokens. If they are -1, the token table has them.
    drafts: Mapping[str, TokenIds] = field(default_factory=dict)
    # Those of the step before, if its output has not reached the scheduler. `num_computed_tokens`
    # counts them all as accepted.
    unsettled_drafts: Mapping[str, int] = field(default_factory=dict)
    drafts_wanted: int = 0  # for the next step

    @property
    def seq_lens(self) -> Ints:
        """Each request's length once this step has run."""
        return self.num_computed_tokens + self.num_scheduled_tokens


class Grammar(NamedTuple):
    """Each constrained request has one row of bits for each of its drafts, and one more."""

    request_ids: Sequence[str]
    bitmask: NDArray[np.int32]
    stride: int | None = None  # If set, each request's rows are padded to so many.


class TokenLogprobs(NamedTuple):
    """The logprobs at one position or, with one more axis, at all positions of a prompt."""

    token_ids: np.ndarray  # the token that stands there, and then those that were asked for
    values: np.ndarray
    rank: np.ndarray  # of the token that stands there


@dataclass
class StepOutput:
    request_ids: list[str]
    tokens: list[list[int]]  # for each request; none while its prompt is unfinished
    logprobs: dict[str, list[TokenLogprobs]] = field(default_factory=dict)  # one for each token
    prompt_logprobs: dict[str, TokenLogprobs] = field(default_factory=dict)
    # From a pooling model, the result of each request whose input has ended.
    pooled: dict[str, Tensor] = field(default_factory=dict)
    # The requests that have no next token, and why. The scheduler has to end them.
    failures: dict[str, str] = field(default_factory=dict)
    drafts_wanted: int | None = None  # With a drafter, how many drafts would pay from now on.


# It waits for the device. It may be called from another thread, and after the next step has begun.
WaitForOutput = Callable[[], StepOutput]
