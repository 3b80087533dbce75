"""Turns a batch into parts, choosing the decode path by the profile's costs."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from hpu_attn.errors import InputError
from hpu_attn.planning.batch import Batch
from hpu_attn.planning.decode import Entries
from hpu_attn.planning.prompt import Prompts
from hpu_attn.planning.shapes import Part, Shape
from hpu_attn.profiles import Profile

_Queries = TypeVar("_Queries", Entries, Prompts)


@dataclass(frozen=True)
class Step:
    parts: tuple[Part, ...]  # decode first, then prompts in the batch's order
    path: str
    reason: str


class Planner:
    """Plans step after step. It remembers only its last path, so equal inputs give equal plans.

    With `buckets`, every part takes the first of them that holds it, or is split if none does.
    """

    def __init__(
        self,
        profile: Profile,
        contiguous: bool | None,
        window: int | None = None,
        buckets: Sequence[Shape] = (),
    ) -> None:
        self._profile, self._forced, self._window = profile, contiguous, window
        self._prompt_buckets = [shape for shape in buckets if shape.prompt]
        self._decode_buckets = {
            sliced: [shape for shape in buckets if not shape.prompt and bool(shape.span) == sliced]
            for sliced in (False, True)
        }
        self._bucketed = bool(buckets)
        self._last_path: str | None = None

    def plan(self, batch: Batch, decoding: np.ndarray | None = None) -> Step:
        """`decoding` marks the decode kernel's sequences; by default, those with one query."""
        if decoding is None:
            decoding = batch.query_lens == 1
        parts: list[Part] = []
        if decoding.any():
            entries = Entries.of(batch, decoding.nonzero()[0], self._window)
            pieces, reason = self._choose_path(entries)
            parts += [piece.lay_out(shape) for piece, shape in pieces]
            path = parts[0].shape.path
        else:
            path = "contiguous" if self._forced else "gather"
            reason = "No sequence decodes in this step, so neither decode path runs."
        if not decoding.all():
            prompts = Prompts.of(batch, (~decoding).nonzero()[0], self._window)
            parts += [piece.lay_out(shape) for piece, shape in _split(prompts, self._prompt_shape)]
        return Step(tuple(parts), path, reason)

    def cost(self, shape: Shape) -> float:
        sliced, gathered = self._profile.sliced_block_cost, self._profile.gathered_block_cost
        return shape.span * sliced + shape.gathered * gathered

    def _choose_path(self, entries: Entries) -> tuple[list[tuple[Entries, Shape]], str]:
        def pieces(contiguous: bool) -> list[tuple[Entries, Shape]]:
            return list(_split(entries, lambda piece: self._decode_shape(piece, contiguous)))

        if self._forced is not None:
            chosen = pieces(self._forced)
            flag = f"VLLM_CONTIGUOUS_PA={str(self._forced).lower()}"
            return chosen, f"{flag} forces the {chosen[0][1].path} path."
        options = {"gather": pieces(False), "contiguous": pieces(True)}
        costs = {path: sum(self.cost(shape) for _, shape in options[path]) for path in options}
        path = min(costs, key=costs.__getitem__)
        verdict = f"{path} is chosen"
        last, margin = self._last_path, self._profile.hysteresis
        if last not in (None, path) and costs[str(last)] <= costs[path] * (1 + margin):
            path = str(last)
            verdict = f"the last step's {path} is kept, being within {margin:.0%}"
        self._last_path = path
        return options[path], (
            f"The {self._profile.name} profile puts the cost of gather at {costs['gather']:.1f} "
            f"and of contiguous at {costs['contiguous']:.1f}, so {verdict}."
        )

    def _decode_shape(self, entries: Entries, contiguous: bool) -> Shape | None:
        if not self._bucketed:
            return entries.exact_shape(contiguous)
        tokens, count = len(entries.places), len(entries.block)
        for shape in self._decode_buckets[contiguous]:
            large_enough = shape.tokens >= tokens and shape.blocks >= count
            if large_enough and entries.beyond(shape.span) <= shape.gathered:
                return shape
        return None

    def _prompt_shape(self, prompts: Prompts) -> Shape | None:
        need = prompts.exact_shape()
        if not self._bucketed:
            return need
        for shape in self._prompt_buckets:
            if shape.tokens >= need.tokens and shape.gathered >= need.gathered:
                return shape
        return None


def _split(
    queries: _Queries, shape_for: Callable[[_Queries], Shape | None]
) -> Iterator[tuple[_Queries, Shape]]:
    """Cut off the longest run of queries that has a shape, until the rest has one."""
    while (shape := shape_for(queries)) is None:
        total = len(queries.places)
        take = queries.take
        count = bisect_left(range(1, total), True, key=lambda n: not shape_for(take(0, n)))
        if count == 0:
            raise InputError(
                f"The sequence of query {queries.places[0]} reads more blocks than any bucket "
                "holds. Warm up with a larger max_model_len."
            )
        yield from _split(take(0, count), shape_for)
        queries = take(count, total)
    yield queries, shape
