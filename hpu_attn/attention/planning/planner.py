"""Turns a batch into plans: its decodes, and then its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.planning.batch import Batch, Chunks
from hpu_attn.attention.planning.decode import DecodePlan, DecodeShape
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.narrowing import NarrowerGroups
from hpu_attn.attention.planning.packing import PromptBuckets
from hpu_attn.attention.planning.paths import Paths
from hpu_attn.attention.planning.prefill import PrefillPlan, unpadded_plans
from hpu_attn.attention.planning.step_time import FUSED_SDPA, KernelCosts, Shape
from hpu_attn.config.profiles import Profile

PartPlan = DecodePlan | PrefillPlan
# Up to so many queries, reading blocks in place moves fewer bytes than a prefill's gather does.
_MOST_DECODED = 8
_LONGEST_SHARING = 64  # Longer chunks are bound by arithmetic, and gain little from sharing.
# Short queries take a decode bucket that costs at most so many times their gather and a few blocks.
_MOST_PADDING, _FEW_BLOCKS = 1.5, 32


class Buckets(NamedTuple):
    """The shapes that steps are padded to. Each list begins with its cheapest."""

    decode: Sequence[DecodeShape]
    prompt: Sequence[Shape]
    block_size: int
    narrower_groups: NarrowerGroups = ()


@dataclass(frozen=True)
class StepPlan:
    decode: Sequence[DecodePlan]
    prompt: Sequence[PartPlan]
    path: str
    reason: str

    @property
    def parts(self) -> list[PartPlan]:
        """Each is one kernel call. In this order, none reads KV that a later one computes."""
        return [*self.decode, *self.prompt]


class Planner:
    """With `buckets`, every part is padded to one of them. Without, it has its exact shape."""

    def __init__(
        self,
        profile: Profile,
        contiguous: bool | None,
        buckets: Buckets | None = None,
        costs: KernelCosts = FUSED_SDPA,
    ) -> None:
        self._idle_path = "contiguous" if contiguous else "gather"
        decode, further = (buckets.decode, buckets.narrower_groups) if buckets else ((), ())
        self._paths = Paths(profile, contiguous, costs, decode, further)
        self._prompts = PromptBuckets(buckets.prompt, buckets.block_size) if buckets else None
        self.cost = self._paths.cost

    def plan(
        self, batch: Batch, decoding: np.ndarray | None = None, others: Sequence[Batch] = ()
    ) -> StepPlan:
        """`decoding` marks the sequences that decode; by default, those with few queries.

        Give it when each part is a forward pass of its own, which writes only its own tokens' KV.
        A sequence that reads what a prompt of this step writes, in `batch` or in the `others` of
        further cache groups, then runs after that prompt.
        """
        waiting, in_model = np.zeros(len(batch.seq_lens), bool), decoding is not None
        if decoding is None:
            decoding = self._have_few_queries(batch)
        elif self._prompts and not decoding.all():
            waiting = np.any([x.waits_for(~decoding) for x in (batch, *others)], 0)
            decoding = decoding & ~waiting
            waiting = np.any([x.waits_for(~decoding) for x in (batch, *others)], 0)
        decode: list[DecodePlan] = []
        prompt: Sequence[PartPlan] = ()
        if not decoding.all():
            chunks = Chunks.of(batch, (~decoding).nonzero()[0])
            if self._prompts:
                prompt = self._prompts.plan(batch, chunks, waiting[~decoding])
            else:
                prompt = self._unpadded(batch, chunks)
        if decoding.any():
            chunks = Chunks.of(batch, decoding.nonzero()[0])
            decode, reason = self._paths.choose(batch, chunks, in_model)
            return StepPlan(decode, prompt, decode[0].shape.path, reason)
        reason = "No sequence decodes in this step, so neither decode path runs"
        if any(isinstance(part, DecodePlan) and part.blocks_shared for part in prompt):
            reason += "; the prompts' shared blocks are read once for all their readers"
        return StepPlan(decode, prompt, self._idle_path, reason + ".")

    def _have_few_queries(self, batch: Batch) -> np.ndarray:
        single, queries = batch.query_lens == 1, batch.query_lens
        if single.all():
            return single
        most = self._paths.widths[-1] if self._prompts else _MOST_DECODED
        few = single | ((queries <= most) & (queries <= batch.context_lens))
        if not self._prompts or np.array_equal(few, single):
            return few
        chunks = Chunks.of(batch, few.nonzero()[0])
        blocks = int(chunks.block_counts(batch).sum()) + _FEW_BLOCKS
        gather = self.cost(DecodeShape(len(chunks.starts), 0, blocks, most))
        return few if self._paths.least_cost(batch, chunks) <= _MOST_PADDING * gather else single

    def _unpadded(self, batch: Batch, chunks: Chunks) -> list[PartPlan]:
        """Short chunks that mostly read shared blocks run as one decode, the rest as prefills."""
        short = (chunks.lengths <= _LONGEST_SHARING) & (chunks.starts >= batch.block_size)
        if short.sum() > 1:
            rows = chunks.select(short)
            sharing = self._paths.worth_sharing(Entries(batch, rows, int(rows.lengths.max())))
            shape = sharing.exact_shape(False)
            if 4 * shape.blocks <= len(sharing.blocks):
                return [sharing.plan(shape), *unpadded_plans(batch, chunks.select(~short))]
        return [*unpadded_plans(batch, chunks)]
