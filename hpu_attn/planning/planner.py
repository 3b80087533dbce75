"""Turns a batch into plans, choosing the decode path by the profile's costs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpu_attn.errors import InputError
from hpu_attn.planning.batch import Batch, Chunks
from hpu_attn.planning.decode import DecodePlan, DecodeShape, Entries
from hpu_attn.planning.packing import PromptBuckets
from hpu_attn.planning.prefill import PrefillPlan, unpadded_plans
from hpu_attn.planning.step_time import KEY, WEIGHTS, Shape
from hpu_attn.profiles import Profile

PartPlan = DecodePlan | PrefillPlan
_Passes = list[tuple[Entries, DecodeShape]]
_PATHS = ("gather", "contiguous")


class Buckets(NamedTuple):
    """The shapes that steps are padded to. Each list begins with its cheapest."""

    decode: Sequence[DecodeShape]
    prompt: Sequence[Shape]
    block_size: int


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
    """Plans step after step. It remembers only its last path, so equal inputs give equal plans.

    With `buckets`, every part is padded to one of them. Without, it has its exact shape.
    """

    def __init__(
        self,
        profile: Profile,
        contiguous: bool | None,
        window: int | None = None,
        buckets: Buckets | None = None,
    ) -> None:
        self._profile, self._forced, self._window = profile, contiguous, window
        self._buckets = buckets
        self._prompts = PromptBuckets(buckets.prompt, buckets.block_size) if buckets else None
        decode = buckets.decode if buckets else ()
        self._gathering = [shape for shape in decode if not shape.sliced]
        self._slicing = [shape for shape in decode if shape.sliced]
        self._only_slicing = [shape for shape in decode if not shape.gathered]
        self._last_path: str | None = None

    def plan(self, batch: Batch, decoding: np.ndarray | None = None) -> StepPlan:
        """`decoding` marks the sequences that decode; by default, those with one query.

        Give it when each part is a forward pass of its own, which writes only its own tokens' KV.
        A sequence that reads what a prompt of this step writes then runs after that prompt.
        """
        waiting = np.zeros(len(batch.seq_lens), bool)
        if decoding is None:
            decoding = batch.query_lens == 1
        elif self._buckets and not decoding.all():
            decoding = decoding & ~batch.waits_for(~decoding)
            waiting = batch.waits_for(~decoding)
        decode: list[DecodePlan] = []
        prompt: Sequence[PartPlan] = ()
        if decoding.any():
            rows = Chunks.of(batch, decoding.nonzero()[0]).cut(1)
            passes, reason = self._choose_path(Entries(batch, rows, self._window))
            decode = [entries.plan(shape) for entries, shape in passes]
            path = decode[0].shape.path
        else:
            path = "contiguous" if self._forced else "gather"
            reason = "No sequence decodes in this step, so neither decode path runs."
        if not decoding.all():
            chunks = Chunks.of(batch, (~decoding).nonzero()[0])
            if self._prompts:
                prompt = self._prompts.plan(batch, chunks, waiting[~decoding], self._window)
            else:
                prompt = unpadded_plans(batch, chunks, self._window)
        return StepPlan(decode, prompt, path, reason)

    def cost(self, shape: DecodeShape) -> float:
        """The profile's price for the blocks of this shape."""
        sliced, gathered = self._profile.sliced_block_cost, self._profile.gathered_block_cost
        return shape.sliced * sliced + shape.gathered * gathered

    def _choose_path(self, entries: Entries) -> tuple[_Passes, str]:
        name, margin = self._profile.name, self._profile.hysteresis
        if self._forced is not None:
            chosen = list(self._split(entries, self._forced))
            flag = f"VLLM_CONTIGUOUS_PA={str(self._forced).lower()}"
            return chosen, f"{flag} forces the {chosen[0][1].path} path."
        if self._buckets and not self._slicing:
            reason = f"The {name} profile never finds a slice cheaper, so gather is chosen."
            return list(self._split(entries, False)), reason
        options = {path: list(self._split(entries, path != "gather")) for path in _PATHS}
        costs = {path: self._cost_of(options[path]) for path in _PATHS}
        path = min(costs, key=costs.__getitem__)
        verdict, last = f"{path} is chosen", self._last_path
        if last and last != path and costs[last] <= costs[path] * (1 + margin):
            path, verdict = last, f"the last step's {last} is kept, being within {margin:.0%}"
        if path == "gather" and self._buckets and self._is_compact(entries):
            path, verdict = "contiguous", "only padding favours gather, and contiguous is chosen"
        self._last_path = path
        return options[path], (
            f"The {name} profile puts the cost of gather at {costs['gather']:.1f} "
            f"and of contiguous at {costs['contiguous']:.1f}, so {verdict}."
        )

    def _cost_of(self, passes: _Passes) -> float:
        """Each pass after the first reads the model's weights again."""
        blocks = sum(self.cost(shape) for _, shape in passes)
        if not self._buckets:
            return blocks
        weights = WEIGHTS / (KEY * self._buckets.block_size) * self._profile.sliced_block_cost
        return blocks + (len(passes) - 1) * weights

    def _is_compact(self, entries: Entries) -> bool:
        """Whether no block is shared, and the slice clearly wins before padding."""
        sliced, gathered = (self.cost(entries.exact_shape(x)) for x in (True, False))
        return not entries.is_shared and sliced * (1 + self._profile.hysteresis) < gathered

    def _shape_for(self, entries: Entries, contiguous: bool) -> DecodeShape | None:
        if not self._buckets:
            return entries.exact_shape(contiguous)
        shapes = self._gathering
        if contiguous:
            shapes = self._slicing if entries.is_shared else self._only_slicing
        return next(filter(entries.fits, shapes), None)

    def _split(self, entries: Entries, contiguous: bool) -> Iterator[tuple[Entries, DecodeShape]]:
        """Cut off the longest run of rows that has a bucket, until the rest has one."""
        while (shape := self._shape_for(entries, contiguous)) is None:
            take, total = entries.take, len(entries)
            count = bisect_left(
                range(1, total), True, key=lambda n: not self._shape_for(take(0, n), contiguous)
            )
            if count == 0:
                raise InputError(
                    f"Sequence {entries.rows.sequences[0]} reads more blocks than any bucket "
                    "holds. Warm up with a larger max_model_len."
                )
            yield from self._split(take(0, count), contiguous)
            entries = take(count, total)
        yield entries, shape
