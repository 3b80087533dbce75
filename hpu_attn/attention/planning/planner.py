"""Turns a batch into the plan of a step: the parts of attention, and the pass that runs them.

A step is one forward pass, which writes the K and V of all its tokens before any part reads them.
So the parts may run in any order, even where one request reads what another writes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hpu_attn.attention.planning import padding
from hpu_attn.attention.planning.batch import Batch, Chunks, Mask
from hpu_attn.attention.planning.decode import CONTIGUOUS, GATHER, DecodePlan, DecodeShape
from hpu_attn.attention.planning.decode_shapes import in_bucket, shared_where_cheaper
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.packing import PromptBuckets, PromptChunks, PromptPart
from hpu_attn.attention.planning.paths import DecodeChoice, DecodeRows, PathChooser
from hpu_attn.attention.planning.prefill import PrefillPlan, unpadded_plans
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape
from hpu_attn.attention.planning.step_time import StepTime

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


@dataclass(frozen=True)
class StepPlan:
    decode: Sequence[DecodePlan]
    prompt: Sequence[PartPlan]  # Some chunks of prompts run best in the form of a decode.
    path: str  # "gather" or "contiguous"
    reason: str  # one sentence that says what decided the path
    # The bucket of the model's pass, if there is one. A whole graph may have a part that this step
    # leaves idle.
    bucket: PassShape | None = None

    @property
    def parts(self) -> list[PartPlan]:
        """Each is one kernel call."""
        return [*self.decode, *self.prompt]


@dataclass(frozen=True)
class _Choice:
    """The shapes of a step, before its indices are written."""

    decode: DecodeChoice | None
    prompt: Sequence[PromptPart]
    bucket: PassShape | None

    @property
    def shapes(self) -> list[Shape]:
        decode_parts = self.decode.parts if self.decode else []
        return [part.shape for part in decode_parts] + [part.shape for part in self.prompt]


class Planner:
    """With `buckets`, every part is padded to one of them. Without, it has its exact shape.

    `contiguous` forces the contiguous or the gather path, unless it is None.
    """

    def __init__(
        self, time: StepTime, contiguous: bool | None, buckets: Buckets | None = None
    ) -> None:
        buckets = buckets or Buckets()
        self._time = time
        self._buckets = buckets
        self._path_without_decodes = CONTIGUOUS if contiguous else GATHER
        self._whole_decodes = PathChooser(time, contiguous, buckets.decode)
        self._decode_parts = PathChooser(time, contiguous, buckets.decode_parts)
        self._prompt_parts = None
        if buckets.prompt_parts:
            self._prompt_parts = PromptBuckets(buckets.prompt_parts, time)

    def plan(
        self,
        batch: Batch,
        decoding: Mask | None = None,
        may_use: Callable[[PassShape], bool] = lambda bucket: True,
    ) -> StepPlan:
        """`decoding` marks the sequences that decode: by default, the short chunks.

        `may_use` says whether a whole graph holds the step in the model's other layers too.
        """
        if decoding is None:
            decoding = self._have_few_queries(batch)
        decodes = None
        if decoding.any():
            decodes = DecodeRows(batch, Chunks.of(batch, decoding.nonzero()[0]))
        prompts = None
        if not decoding.all():
            prompts = PromptChunks.in_order(batch, Chunks.of(batch, (~decoding).nonzero()[0]))

        if self._buckets.cut:
            choice = self._choose_pass(int(batch.query_lens.sum()), decodes, prompts, may_use)
        else:
            choice = self._choose_parts(decodes, prompts, bucket=None)
        prompt: Sequence[PartPlan] = [part.plan(batch) for part in choice.prompt]
        if prompts and not self._prompt_parts:
            prompt = self._unpadded_prompts(batch, Chunks.of(batch, (~decoding).nonzero()[0]))

        if choice.decode:
            decode = choice.decode.plans()
            path = decode[0].shape.path
            return StepPlan(decode, prompt, path, choice.decode.sentence(), choice.bucket)
        reason = "No sequence decodes in this step, so neither decode path runs"
        if any(isinstance(part, DecodePlan) and part.blocks_shared for part in prompt):
            reason += "; the prompts' shared blocks are read once for all their readers"
        return StepPlan([], prompt, self._path_without_decodes, reason + ".", choice.bucket)

    def _choose_pass(
        self,
        tokens: int,
        decodes: DecodeRows | None,
        prompts: PromptChunks | None,
        may_use: Callable[[PassShape], bool],
    ) -> _Choice:
        """A plain decode takes a whole graph. Any other step does if that is quicker than a cut."""
        cut_size = next(shape for shape in self._buckets.cut if shape.tokens >= tokens)
        most_tokens = float(padding.most_tokens(tokens, cut_size.tokens))
        if decodes and not prompts:
            whole = self._whole_decodes.choose_whole(decodes, most_tokens)
            if whole and may_use(PassShape.of(whole.parts[0].shape)):
                return _Choice(whole, (), PassShape.of(whole.parts[0].shape))

        cut = self._choose_parts(decodes, prompts, cut_size)
        cut_time = self._time.of_pass(cut_size, cut.shapes)
        for bucket in self._buckets.mixed:
            if self._time.of_bucket(bucket) >= cut_time:
                break
            if tokens <= bucket.tokens <= most_tokens:
                choice = _in_whole_graph(bucket, decodes, prompts)
                if choice and may_use(bucket):
                    return choice
        return cut

    def _choose_parts(
        self, decodes: DecodeRows | None, prompts: PromptChunks | None, bucket: PassShape | None
    ) -> _Choice:
        decode = self._decode_parts.choose_parts(decodes) if decodes else None
        if prompts and self._prompt_parts:
            return _Choice(decode, self._prompt_parts.pack(prompts), bucket)
        return _Choice(decode, (), bucket)

    def _have_few_queries(self, batch: Batch) -> Mask:
        """Mark the sequences that are better run as a decode than as a prefill."""
        query_lens = batch.query_lens
        has_one = query_lens == 1
        if has_one.all():
            return has_one
        is_padded = self._prompt_parts is not None
        max_queries = self._decode_parts.max_queries if is_padded else _MAX_DECODE_QUERIES
        has_few = has_one | ((query_lens <= max_queries) & (query_lens <= batch.context_lens))
        if not is_padded or np.array_equal(has_few, has_one):
            return has_few

        chunks = Chunks.of(batch, has_few.nonzero()[0])
        num_blocks = int(chunks.block_counts(batch).sum()) + _SPARE_BLOCKS
        gather = DecodeShape(len(chunks.starts), sliced=0, gathered=num_blocks, queries=max_queries)
        least_time = self._decode_parts.single_part_time(DecodeRows(batch, chunks))
        if least_time <= _MAX_PADDING * self._time.of_part(gather):
            return has_few
        return has_one

    def _unpadded_prompts(self, batch: Batch, chunks: Chunks) -> Sequence[PartPlan]:
        """Plan prefills, but one decode for short chunks that mostly read shared blocks."""
        is_short = (chunks.lengths <= _MAX_SHARING_QUERIES) & (chunks.starts >= batch.block_size)
        if is_short.sum() > 1:
            rows = chunks.select(is_short)
            entries = Entries(batch, rows, queries=int(rows.lengths.max()))
            entries = shared_where_cheaper(entries, self._time)
            shape = entries.exact_shape(contiguous=False)
            if _MIN_SHARING_GAIN * shape.blocks <= len(entries.blocks):
                prefills = unpadded_plans(batch, chunks.select(~is_short))
                return [entries.plan(shape), *prefills]
        return unpadded_plans(batch, chunks)


def _in_whole_graph(
    bucket: PassShape, decodes: DecodeRows | None, prompts: PromptChunks | None
) -> _Choice | None:
    """Lay the step out for the bucket's parts, if they hold it."""
    prompt_parts = []
    if prompts:
        if bucket.prompt is None or not prompts.fit_whole(bucket.prompt):
            return None
        prompt_parts.append(PromptPart(prompts.chunks, bucket.prompt))
    if decodes is None:
        return _Choice(None, prompt_parts, bucket)
    if bucket.decode is None:
        return None
    part = in_bucket(decodes.entries(bucket.decode.queries), bucket.decode)
    if part is None:
        return None
    reason = f"The quickest graph that holds all of this step takes the {part.shape.path} path"
    return _Choice(DecodeChoice([part], reason), prompt_parts, bucket)
