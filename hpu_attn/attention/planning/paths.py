"""Chooses how a step's decodes read the cache.

There are three choices: the gather or the contiguous path, how many of a sequence's queries lie in
one row, and which blocks are shared. Each way is right for every input, so the quickest is taken.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpu_attn.attention.planning import padding
from hpu_attn.attention.planning.batch import Batch, Chunks
from hpu_attn.attention.planning.decode import CONTIGUOUS, GATHER, DecodePlan, DecodeShape
from hpu_attn.attention.planning.decode_shapes import DecodeBuckets, DecodePart, exact_parts
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.shapes import PassShape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.errors import InputError


class DecodeChoice(NamedTuple):
    parts: list[DecodePart]  # There is one, unless no bucket is large enough.
    reason: str  # what decided the path, as a sentence without its end

    def plans(self) -> list[DecodePlan]:
        return [part.entries.plan(part.shape) for part in self.parts]

    def sentence(self) -> str:
        num_shared = sum(part.entries.num_shared for part in self.parts)
        if num_shared:
            return f"{self.reason}; {num_shared} shared blocks are read once for all their readers."
        return f"{self.reason}."


class _Way(NamedTuple):
    """One way to run all of a step's decodes."""

    parts: list[DecodePart]
    time: float  # of attention, and what the padding adds outside it


class DecodeRows:
    """A step's decodes, in rows of each number of queries that is asked for."""

    def __init__(self, batch: Batch, chunks: Chunks) -> None:
        self.lengths = chunks.lengths
        self._batch = batch
        self._chunks = chunks
        self._by_width: dict[int, Entries] = {}

    def entries(self, queries: int) -> Entries:
        if queries not in self._by_width:
            self._by_width[queries] = Entries(self._batch, self._chunks.cut(queries), queries)
        return self._by_width[queries]


class PathChooser:
    """Its only memory is the last path, which it prefers.

    Args:
        contiguous: forces the contiguous or the gather path, unless it is None.
        buckets: the shapes to pad to, with the cheapest first. Without any, shapes are exact.
    """

    def __init__(
        self, time: StepTime, contiguous: bool | None, buckets: Sequence[DecodeShape]
    ) -> None:
        self._time = time
        self._profile = time.card.profile
        self._forced = contiguous
        self._buckets = DecodeBuckets(buckets) if buckets else None
        self._bucket_times = {shape: time.of_part(shape) for shape in buckets}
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

    def single_part_time(self, rows: DecodeRows) -> float:
        """Return the least time of a bucket with a row for each chunk, or infinity if none fits."""
        entries = rows.entries(self.max_queries)
        least = math.inf
        for path in self._paths:
            for part in self._single_parts(entries, path):
                least = min(least, self._time_of(part.shape))
        return least

    def choose_parts(self, rows: DecodeRows) -> DecodeChoice:
        """Choose among shapes that are attention's alone."""
        ways = []
        for path in self._paths:
            for width in self._widths(rows):
                for part in self._single_parts(rows.entries(width), path):
                    ways.append(_Way([part], self._time_of(part.shape)))
        return self._choose(ways or self._in_several_parts(rows))

    def choose_whole(self, rows: DecodeRows, most_tokens: float) -> DecodeChoice | None:
        """Choose among whole graphs, which pay for their padded tokens too. None may hold it."""
        assert self._buckets is not None
        unpadded = float(self._time.card.outside_attention(rows.lengths.sum()))
        most_rows = int(padding.most_rows(len(rows.lengths)))
        ways = []
        for width in self._widths(rows):
            entries = rows.entries(width)
            snug_tokens = min(most_tokens, max(most_rows, entries.num_rows) * width)
            for path in self._paths:
                part = self._buckets.cheapest(entries, path, most_tokens)
                if part and part.shape.tokens > snug_tokens:
                    time = self._time.of_bucket(PassShape.of(part.shape))
                    ways.append(_Way([part], time * (1 + padding.PRICE_OF_EMPTY_ROWS) - unpadded))
                    part = self._buckets.cheapest(entries, path, snug_tokens)
                if part:
                    time = self._time.of_bucket(PassShape.of(part.shape))
                    ways.append(_Way([part], time - unpadded))
        return self._choose(ways) if ways else None

    def _in_several_parts(self, rows: DecodeRows) -> list[_Way]:
        assert self._buckets is not None
        ways = []
        for path in self._paths:
            for width in self._buckets.query_widths:
                if parts := self._buckets.split(rows.entries(width), path):
                    time = sum(self._time_of(part.shape) for part in parts)
                    ways.append(_Way(parts, time + (len(parts) - 1) * self._time.part_launch))
        if not ways:
            chunks = rows.entries(1).rows
            raise InputError(
                f"Sequence {chunks.sequences[chunks.stops.argmax()]} reads more blocks than any "
                "bucket holds. Warm up with a larger max_model_len."
            )
        return ways

    def _widths(self, rows: DecodeRows) -> list[int]:
        longest = int(rows.lengths.max())
        widths = self._buckets.query_widths if self._buckets else sorted({1, longest})
        return widths[:1] if longest == 1 else widths

    def _single_parts(self, entries: Entries, path: str) -> Iterator[DecodePart]:
        if self._buckets is None:
            yield from exact_parts(entries, path, self._time)
        elif part := self._buckets.cheapest(entries, path):
            yield part

    def _time_of(self, shape: DecodeShape) -> float:
        return self._bucket_times.get(shape) or self._time.of_part(shape)

    def _choose(self, ways: list[_Way]) -> DecodeChoice:
        quickest: dict[str, _Way] = {}
        for way in sorted(ways, key=lambda way: way.time):
            quickest.setdefault(way.parts[0].shape.path, way)
        path, reason = self._choose_path(quickest)
        return DecodeChoice(quickest[path].parts, reason)

    def _choose_path(self, quickest: dict[str, _Way]) -> tuple[str, str]:
        """Return the path and the reason for it. The quicker of `quickest` comes first."""
        path = next(iter(quickest))
        profile = self._profile
        if self._forced is not None:
            return path, f"VLLM_CONTIGUOUS_PA={str(self._forced).lower()} forces the {path} path"
        if self._buckets and not profile.prefers_contiguous and not self._buckets.any_slices:
            reason = f"The {profile.name} profile never finds a slice cheaper, so gather is chosen"
            return path, reason
        if len(quickest) == 1:
            self._last_path = path
            return path, f"Only a bucket of one path holds this step, so {path} is chosen"

        verdict = f"{path} is chosen"
        last_path = self._last_path
        tolerated_time = quickest[path].time * (1 + profile.hysteresis)
        if last_path and last_path != path and quickest[last_path].time <= tolerated_time:
            path = last_path
            verdict = f"the last step's {last_path} is kept, being within {profile.hysteresis:.0%}"
        self._last_path = path
        # The costs are given in the profile's unit.
        unit = self._time.widest.sliced_block / profile.sliced_block_cost
        return path, (
            f"The {profile.name} profile puts the cost of gather at "
            f"{quickest[GATHER].time / unit:.1f} and of contiguous at "
            f"{quickest[CONTIGUOUS].time / unit:.1f}, so {verdict}"
        )
