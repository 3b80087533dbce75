"""Chooses how a step's decodes read the cache: the path, the rows, and which blocks are shared."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, cast

from hpu_attn.attention.planning.batch import Batch, Chunks
from hpu_attn.attention.planning.decode import DecodePlan, DecodeShape
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.narrowing import NarrowerGroups, by_group
from hpu_attn.attention.planning.step_time import (
    FUSED_SDPA,
    KEY,
    PLAIN_OPERATORS,
    WEIGHTS,
    KernelCosts,
)
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile

_Passes = list[tuple[Entries, DecodeShape]]
_PATHS = ("gather", "contiguous")
_MERGE = 4  # what the operators that merge the shared blocks' results cost, in blocks


class _Option(NamedTuple):
    cost: float
    passes: _Passes


def _shared_costs(profile: Profile, costs: KernelCosts) -> tuple[float, float]:
    """Of a shared block, and of each query that meets it: as calibrated, or else as counted."""
    block, query = {
        PLAIN_OPERATORS: (profile.shared_block_cost, profile.shared_query_cost),
        FUSED_SDPA: (profile.sdpa_shared_block_cost, profile.sdpa_shared_query_cost),
    }.get(costs, (None, None))
    return (
        costs.shared_block * profile.gathered_block_cost if block is None else block,
        costs.shared_query * profile.sliced_block_cost if query is None else query,
    )


class Paths:
    """It remembers only its last path, so equal inputs give equal plans.

    With `buckets`, which begin with the cheapest, every pass is padded to one of them.
    """

    def __init__(
        self,
        profile: Profile,
        contiguous: bool | None,
        costs: KernelCosts,
        buckets: Sequence[DecodeShape],
        narrower_groups: NarrowerGroups,
    ) -> None:
        self._profile, self._forced, self._costs = profile, contiguous, costs
        self._shared_block, self._shared_query = _shared_costs(profile, costs)
        self._buckets, self._narrower_groups = buckets, narrower_groups
        self._paths = _PATHS if contiguous is None else (_PATHS[contiguous],)
        self._never_slices = bool(buckets) and not any(shape.sliced for shape in buckets)
        self.widths = sorted({shape.queries for shape in buckets})

        def kind(shape: DecodeShape) -> tuple[str, int, int]:
            return shape.path, shape.queries, shape.shared

        self._by_kind = {key: [*x] for key, x in groupby(sorted(buckets, key=kind), kind)}
        self._last_path: str | None = None

    def cost(self, shape: DecodeShape) -> float:
        """The profile's price for the blocks of this shape."""
        sliced, gathered = self._profile.sliced_block_cost, self._profile.gathered_block_cost
        more = self._costs.query * shape.entries * (shape.queries - 1)
        more += self._costs.query * shape.tokens + _MERGE if shape.shared else 0
        shared = shape.shared * self._shared_block_cost(shape.tokens)
        return (shape.sliced + more) * sliced + shape.gathered * gathered + shared

    def worth_sharing(self, entries: Entries) -> Entries:
        """With every block shared that has enough readers to pay for it."""
        tokens, gathered = entries.num_rows * entries.queries, self._profile.gathered_block_cost
        each = gathered + self._costs.query * (entries.queries - 1)
        least = max(2, self._shared_block_cost(tokens) // each + 1)
        return entries.sharing(len(entries.blocks), least)

    def least_cost(self, batch: Batch, chunks: Chunks) -> float:
        """Of one pass with a row for each chunk. It is infinite if no bucket holds that."""
        entries = Entries(batch, chunks, self.widths[-1])
        shapes = (shape for path in self._paths for _, shape in self._fitting(entries, path))
        return min(map(self.cost, shapes), default=float("inf"))

    def choose(self, batch: Batch, chunks: Chunks, in_model: bool) -> tuple[list[DecodePlan], str]:
        """The passes, and the reason. `in_model` says that padded tokens also cross a model."""
        options = self._options(batch, chunks, in_model)
        path, reason = self._decide(options)
        plans = [entries.plan(shape) for entries, shape in options[path].passes]
        if shared := sum(plan.blocks_shared for plan in plans):
            reason += f"; {shared} shared blocks are read once for all their readers"
        return plans, reason + "."

    def _shared_block_cost(self, tokens: int) -> float:
        return self._shared_block + self._shared_query * tokens

    def _options(self, batch: Batch, chunks: Chunks, in_model: bool) -> dict[str, _Option]:
        """The cheapest on each path that can run the step."""
        longest = int(chunks.lengths.max())
        widths = self.widths or sorted({1, longest})
        layouts = [Entries(batch, chunks.cut(n), n) for n in widths[: 1 if longest == 1 else None]]
        found = {
            path: [[fit] for entries in layouts for fit in self._fitting(entries, path)]
            for path in self._paths
        }
        if not any(found.values()):
            widest = layouts[-1]
            warmed = (path for path in self._paths if (path, widest.queries, 0) in self._by_kind)
            found = {path: [[*self._split(widest, path)]] for path in warmed}
        # Between the paths alone the tokens are padded alike, and the profile prices only blocks.
        token = self._profile.sliced_block_cost / (KEY * batch.block_size)
        padding = token * (in_model and bool(self._buckets) and max(map(len, found.values())) > 1)

        def priced(passes: _Passes) -> _Option:
            own = sum(
                share * (self.cost(cast(DecodeShape, x)) + padding * x.tokens)
                for _, shape in passes
                for x, share in by_group(shape, self._narrower_groups, batch.block_size)
            )
            return _Option(own + (len(passes) - 1) * WEIGHTS * token, passes)

        return {
            path: min(map(priced, ways), key=lambda option: option.cost)
            for path, ways in found.items()
            if ways
        }

    def _decide(self, options: dict[str, _Option]) -> tuple[str, str]:
        name, margin = self._profile.name, self._profile.hysteresis
        path = min(options, key=lambda path: options[path].cost)
        if self._forced is not None:
            return path, f"VLLM_CONTIGUOUS_PA={str(self._forced).lower()} forces the {path} path"
        if self._never_slices:
            return path, f"The {name} profile never finds a slice cheaper, so gather is chosen"
        last, verdict = self._last_path, f"{path} is chosen"
        if len(options) == 1:
            self._last_path = path
            return path, f"Only a bucket of one path holds this step, so {verdict}"
        costs = {path: option.cost for path, option in options.items()}
        if last and last != path and costs[last] <= costs[path] * (1 + margin):
            path, verdict = last, f"the last step's {last} is kept, being within {margin:.0%}"
        if path == "gather" and self._buckets and self._is_compact(options["contiguous"].passes):
            path, verdict = "contiguous", "only padding favours gather, and contiguous is chosen"
        self._last_path = path
        return path, (
            f"The {name} profile puts the cost of gather at {costs['gather']:.1f} "
            f"and of contiguous at {costs['contiguous']:.1f}, so {verdict}"
        )

    def _is_compact(self, passes: _Passes) -> bool:
        """Whether one pass reads no block twice, and its slice clearly wins before padding."""
        entries = passes[0][0]
        if len(passes) > 1 or entries.shared or entries.repeats_a_block:
            return False
        sliced, gathered = (self.cost(entries.exact_shape(x)) for x in (True, False))
        return sliced * (1 + self._profile.hysteresis) < gathered

    def _fitting(self, entries: Entries, path: str) -> Iterator[tuple[Entries, DecodeShape]]:
        """Single passes: the cheapest without shared blocks, and for each number of them."""
        if shape := self._shape_for(entries, path):
            yield entries, shape
        if not entries.repeats_a_block:
            return
        if not self._buckets:
            if (sharing := self.worth_sharing(entries)).shared:
                yield sharing, sharing.exact_shape(path != "gather")
            return
        sharing = entries
        for (*kind, shared), shapes in self._by_kind.items():
            if shared and kind == [path, entries.queries]:
                # A bucket reads its shared blocks whether or not they are padding.
                if sharing is entries or sharing.shared < (entries.readers > 1).sum():
                    sharing = entries.sharing(shared, 2)
                if sharing.shared and (shape := next(filter(sharing.fits, shapes), None)):
                    yield sharing, shape

    def _shape_for(self, entries: Entries, path: str) -> DecodeShape | None:
        if not self._buckets:
            return entries.exact_shape(path != "gather")
        shapes = self._by_kind.get((path, entries.queries, 0), [])
        if path != "gather" and not entries.repeats_a_block:
            shapes = [shape for shape in shapes if not shape.gathered]
        return next(filter(entries.fits, shapes), None)

    def _split(self, entries: Entries, path: str) -> Iterator[tuple[Entries, DecodeShape]]:
        """Cut off the longest run of rows that has a bucket, until the rest has one."""
        while (shape := self._shape_for(entries, path)) is None:
            take, total = entries.take, entries.num_rows
            count = bisect_left(
                range(1, total), True, key=lambda n: not self._shape_for(take(0, n), path)
            )
            if count == 0:
                raise InputError(
                    f"Sequence {entries.rows.sequences[0]} reads more blocks than any bucket "
                    "holds. Warm up with a larger max_model_len."
                )
            yield from self._split(take(0, count), path)
            entries = take(count, total)
        yield entries, shape
