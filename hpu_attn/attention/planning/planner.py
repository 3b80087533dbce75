"""Turns a batch into the plans of a step: first its decodes, and then its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Chunks, Mask
from hpu_attn.attention.planning.decode import CONTIGUOUS, GATHER, DecodePlan, DecodeShape
from hpu_attn.attention.planning.decode_costs import DecodeCosts
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.narrowing import NarrowerGroups
from hpu_attn.attention.planning.packing import PromptBuckets
from hpu_attn.attention.planning.paths import PathChooser
from hpu_attn.attention.planning.prefill import PrefillPlan, unpadded_plans
from hpu_attn.attention.planning.step_time import FUSED_SDPA, KernelCosts, Shape
from hpu_attn.config.profiles import Profile

PartPlan = DecodePlan | PrefillPlan

# Up to so many queries, reading blocks in place moves fewer bytes than a prefill's gather does.
_MAX_DECODE_QUERIES = 8
# Longer chunks are bound by arithmetic, and gain little from shared blocks.
_MAX_SHARING_QUERIES = 64
# Short chunks run as a decode if sharing leaves them no more than one read in so many.
_MIN_SHARING_GAIN = 4
# Short chunks take a decode bucket that costs at most so many times a gather of their blocks and
# of a few spare ones.
_MAX_PADDING = 1.5
_SPARE_BLOCKS = 32


class Buckets(NamedTuple):
    """The shapes that steps are padded to. Each list begins with its cheapest."""

    decode: Sequence[DecodeShape]
    prompt: Sequence[Shape]
    block_size: int
    narrower_groups: NarrowerGroups = ()


@dataclass(frozen=True)
class StepPlan:
    decode: Sequence[DecodePlan]
    prompt: Sequence[PartPlan]  # Some chunks of prompts run best in the form of a decode.
    path: str  # "gather" or "contiguous"
    reason: str  # one sentence that says what decided the path

    @property
    def parts(self) -> list[PartPlan]:
        """Each is one kernel call. In this order, none reads KV that a later one computes."""
        return [*self.decode, *self.prompt]


class Planner:
    """With `buckets`, every part is padded to one of them. Without, it has its exact shape.

    `contiguous` forces the contiguous or the gather path, unless it is None.
    """

    def __init__(
        self,
        profile: Profile,
        contiguous: bool | None,
        buckets: Buckets | None = None,
        costs: KernelCosts = FUSED_SDPA,
    ) -> None:
        self._path_without_decodes = CONTIGUOUS if contiguous else GATHER
        self._costs = DecodeCosts(profile, costs)
        self._prompt_buckets: PromptBuckets | None = None
        if buckets is None:
            self._paths = PathChooser(profile, contiguous, self._costs, (), ())
        else:
            self._paths = PathChooser(
                profile, contiguous, self._costs, buckets.decode, buckets.narrower_groups
            )
            self._prompt_buckets = PromptBuckets(buckets.prompt, buckets.block_size)

    def cost(self, shape: DecodeShape) -> float:
        """Return the profile's price for the blocks of this shape."""
        return self._costs.cost(shape)

    def plan(
        self, batch: Batch, decoding: Mask | None = None, others: Sequence[Batch] = ()
    ) -> StepPlan:
        """Plan a step. `decoding` marks the sequences that decode: by default, the short chunks.

        Give it when each part is a forward pass, which writes the KV of only its tokens. A sequence
        that reads what a prompt of this step writes then runs after that prompt. `others` are the
        batches of the model's other cache groups, in which that can happen too.
        """
        in_model = decoding is not None
        waiting = np.zeros(len(batch.seq_lens), bool)
        if decoding is None:
            decoding = self._have_few_queries(batch)
        elif self._prompt_buckets and not decoding.all():
            batches = [batch, *others]
            # A decode that must wait joins the prompts, and others may then wait for it in turn.
            decoding = decoding & ~_wait_for(batches, writers=~decoding)
            waiting = _wait_for(batches, writers=~decoding)

        prompt: Sequence[PartPlan] = ()
        if not decoding.all():
            chunks = Chunks.of(batch, (~decoding).nonzero()[0])
            if self._prompt_buckets:
                prompt = self._prompt_buckets.plan(batch, chunks, waiting[~decoding])
            else:
                prompt = self._unpadded_prompts(batch, chunks)

        if decoding.any():
            chunks = Chunks.of(batch, decoding.nonzero()[0])
            decode, reason = self._paths.plan(batch, chunks, in_model)
            return StepPlan(decode, prompt, decode[0].shape.path, reason)
        reason = "No sequence decodes in this step, so neither decode path runs"
        if any(isinstance(part, DecodePlan) and part.blocks_shared for part in prompt):
            reason += "; the prompts' shared blocks are read once for all their readers"
        return StepPlan([], prompt, self._path_without_decodes, reason + ".")

    def _have_few_queries(self, batch: Batch) -> Mask:
        """Mark the sequences that are better run as a decode than as a prefill."""
        query_lens = batch.query_lens
        has_one = query_lens == 1
        if has_one.all():
            return has_one
        is_padded = self._prompt_buckets is not None
        max_queries = self._paths.max_queries if is_padded else _MAX_DECODE_QUERIES
        has_few = has_one | ((query_lens <= max_queries) & (query_lens <= batch.context_lens))
        if not is_padded or np.array_equal(has_few, has_one):
            return has_few

        chunks = Chunks.of(batch, has_few.nonzero()[0])
        num_blocks = int(chunks.block_counts(batch).sum()) + _SPARE_BLOCKS
        gather = DecodeShape(len(chunks.starts), sliced=0, gathered=num_blocks, queries=max_queries)
        if self._paths.single_pass_cost(batch, chunks) <= _MAX_PADDING * self.cost(gather):
            return has_few
        return has_one

    def _unpadded_prompts(self, batch: Batch, chunks: Chunks) -> Sequence[PartPlan]:
        """Plan prefills, but one decode for short chunks that mostly read shared blocks."""
        is_short = (chunks.lengths <= _MAX_SHARING_QUERIES) & (chunks.starts >= batch.block_size)
        if is_short.sum() > 1:
            rows = chunks.select(is_short)
            entries = Entries(batch, rows, queries=int(rows.lengths.max()))
            entries = self._costs.share_where_cheaper(entries)
            shape = entries.exact_shape(contiguous=False)
            if _MIN_SHARING_GAIN * shape.blocks <= len(entries.blocks):
                prefills = unpadded_plans(batch, chunks.select(~is_short))
                return [entries.plan(shape), *prefills]
        return unpadded_plans(batch, chunks)


def _wait_for(batches: Sequence[Batch], writers: Mask) -> Mask:
    """Mark the sequences that, in any cache group, read what another of `writers` writes."""
    return np.logical_or.reduce([batch.waits_for(writers) for batch in batches])
