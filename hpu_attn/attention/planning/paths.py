"""Chooses how a step's decodes read the cache.

There are three choices: the gather or the contiguous path, how many of a sequence's queries lie in
one row, and which blocks are shared. Each way is right for every input, so the cheapest is taken.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpu_attn.attention.planning.batch import Batch, Chunks
from hpu_attn.attention.planning.decode import CONTIGUOUS, GATHER, DecodePlan, DecodeShape
from hpu_attn.attention.planning.decode_costs import DecodeCosts
from hpu_attn.attention.planning.decode_shapes import DecodeBuckets, DecodePass, exact_passes
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.narrowing import NarrowerGroups, by_group
from hpu_attn.attention.planning.step_time import KEY, WEIGHTS
from hpu_attn.config.profiles import Profile

# One way to run all of a step's decodes. It is a single pass, unless no bucket is large enough.
_Passes = list[DecodePass]


class _Priced(NamedTuple):
    passes: _Passes
    cost: float


class PathChooser:
    """Plans the decodes of a step. Its only memory is the last path, which it prefers.

    Args:
        contiguous: forces the contiguous or the gather path, unless it is None.
        buckets: the shapes to pad to, with the cheapest first. Without any, shapes are exact.
    """

    def __init__(
        self,
        profile: Profile,
        contiguous: bool | None,
        costs: DecodeCosts,
        buckets: Sequence[DecodeShape],
        narrower_groups: NarrowerGroups,
    ) -> None:
        self._profile = profile
        self._forced = contiguous
        self._costs = costs
        self._buckets = DecodeBuckets(buckets) if buckets else None
        self._narrower_groups = narrower_groups
        self._last_path: str | None = None
        if contiguous is None:
            self._paths = [GATHER, CONTIGUOUS]
        else:
            self._paths = [CONTIGUOUS if contiguous else GATHER]

    @property
    def max_queries(self) -> int:
        """The most queries that a row of any bucket holds."""
        assert self._buckets is not None
        return self._buckets.query_widths[-1]

    def single_pass_cost(self, batch: Batch, chunks: Chunks) -> float:
        """Return the least cost of a bucket with a row for each chunk, or infinity if none fits."""
        entries = Entries(batch, chunks, self.max_queries)
        least = math.inf
        for path in self._paths:
            for single in self._single_passes(entries, path):
                least = min(least, self._costs.cost(single.shape))
        return least

    def plan(self, batch: Batch, chunks: Chunks, in_model: bool) -> tuple[list[DecodePlan], str]:
        """Return the passes that decode `chunks`, and a sentence that says what decided.

        `in_model` says that each pass runs a whole model, which pays for padded tokens too.
        """
        candidates = self._candidates(batch, chunks)
        cheapest = self._cheapest_by_path(candidates, batch.block_size, in_model)
        path, reason = self._choose_path(cheapest)
        plans = [chosen.entries.plan(chosen.shape) for chosen in cheapest[path].passes]
        num_shared = sum(plan.blocks_shared for plan in plans)
        if num_shared:
            reason += f"; {num_shared} shared blocks are read once for all their readers"
        return plans, reason + "."

    def _candidates(self, batch: Batch, chunks: Chunks) -> dict[str, list[_Passes]]:
        """List the ways to run the step, for each path that has any."""
        longest = int(chunks.lengths.max())
        widths = self._buckets.query_widths if self._buckets else sorted({1, longest})
        if longest == 1:
            widths = widths[:1]
        entries_by_width = [Entries(batch, chunks.cut(width), width) for width in widths]

        candidates: dict[str, list[_Passes]] = {}
        for path in self._paths:
            for entries in entries_by_width:
                for single in self._single_passes(entries, path):
                    candidates.setdefault(path, []).append([single])

        if self._buckets and not candidates:  # The step is too large for one pass.
            widest = entries_by_width[-1]
            for path in self._paths:
                if self._buckets.serves(path, widest.queries):
                    candidates[path] = [self._buckets.split(widest, path)]
        return candidates

    def _single_passes(self, entries: Entries, path: str) -> Iterator[DecodePass]:
        if self._buckets:
            return self._buckets.single_passes(entries, path)
        return exact_passes(entries, path, self._costs)

    def _cheapest_by_path(
        self, candidates: dict[str, list[_Passes]], block_size: int, in_model: bool
    ) -> dict[str, _Priced]:
        # What one token costs outside attention, in the profile's unit.
        token_cost = self._profile.sliced_block_cost / (KEY * block_size)
        # With one way on each path, both pad the tokens alike, and only their blocks are compared.
        has_choice = any(len(ways) > 1 for ways in candidates.values())
        pads_tokens = in_model and self._buckets is not None and has_choice
        padded_token_cost = token_cost if pads_tokens else 0.0

        cheapest: dict[str, _Priced] = {}
        for path, ways in candidates.items():
            for passes in ways:
                cost = self._attention_cost(passes, block_size, padded_token_cost)
                cost += (len(passes) - 1) * WEIGHTS * token_cost  # Each pass reads the weights.
                if path not in cheapest or cost < cheapest[path].cost:
                    cheapest[path] = _Priced(passes, cost)
        return cheapest

    def _attention_cost(self, passes: _Passes, block_size: int, token_cost: float) -> float:
        """Average the cost of the passes over all layers, since each cache group has its shape."""
        total = 0.0
        for decode_pass in passes:
            for shape, share in by_group(decode_pass.shape, self._narrower_groups, block_size):
                assert isinstance(shape, DecodeShape)
                total += share * (self._costs.cost(shape) + token_cost * shape.tokens)
        return total

    def _choose_path(self, cheapest: dict[str, _Priced]) -> tuple[str, str]:
        """Return the path and the reason for it."""
        path = min(cheapest, key=lambda path: cheapest[path].cost)
        profile = self._profile
        if self._forced is not None:
            return path, f"VLLM_CONTIGUOUS_PA={str(self._forced).lower()} forces the {path} path"
        if self._buckets and not self._buckets.any_slices:
            reason = f"The {profile.name} profile never finds a slice cheaper, so gather is chosen"
            return path, reason
        if len(cheapest) == 1:
            self._last_path = path
            return path, f"Only a bucket of one path holds this step, so {path} is chosen"

        verdict = f"{path} is chosen"
        last_path = self._last_path
        tolerated_cost = cheapest[path].cost * (1 + profile.hysteresis)
        if last_path and last_path != path and cheapest[last_path].cost <= tolerated_cost:
            path = last_path
            verdict = f"the last step's {last_path} is kept, being within {profile.hysteresis:.0%}"
        if path == GATHER and self._buckets and self._slice_wins_unpadded(cheapest[CONTIGUOUS]):
            path = CONTIGUOUS
            verdict = "only padding favours gather, and contiguous is chosen"
        self._last_path = path
        return path, (
            f"The {profile.name} profile puts the cost of gather at {cheapest[GATHER].cost:.1f} "
            f"and of contiguous at {cheapest[CONTIGUOUS].cost:.1f}, so {verdict}"
        )

    def _slice_wins_unpadded(self, contiguous: _Priced) -> bool:
        """Whether this is one pass that reads no block twice, and clearly wins in exact shapes."""
        entries = contiguous.passes[0].entries
        if len(contiguous.passes) > 1 or entries.num_shared or entries.repeats_a_block:
            return False
        slice_cost = self._costs.cost(entries.exact_shape(contiguous=True))
        gather_cost = self._costs.cost(entries.exact_shape(contiguous=False))
        return slice_cost * (1 + self._profile.hysteresis) < gather_cost
