"""The buckets that make sure that every step is served, whichever others there are.

The planner splits a decode that no bucket holds, and cuts such a chunk. So attention's graphs cover
every step once they hold the longest sequence, and the passes once one has a step's most tokens.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.padding import BOUNDED_FROM, MOST_PADDING
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.card_time import Numbers

Size = tuple[int, int]  # (rows, blocks)
_LONG_CONTEXTS_QUERIES = 512
_MOST_SHARED_PAIRS = 2**27  # of a query and a shared key in a decode: their mask is held whole
_SMALL_CUT_SIZES = (32, 128)  # Below a tile, more tokens cost little.


@dataclass(frozen=True)
class Family:
    """Decode buckets that slice the same share of their blocks, and gather the rest."""

    sliced_eighths: int
    queries: int = 1  # in each row

    def of_sizes(self, limits: Limits, sizes: Iterable[Size]) -> list[DecodeShape]:
        """Cut the sizes down to what can occur, and add one for the longest sequence if none is."""
        limits = limits.in_rows(self.queries)
        kept = []
        for rows, blocks in sizes:
            rows = min(rows, limits.decode_tokens)
            blocks = min(max(blocks, 1), self._most_blocks(limits, rows))
            kept.append((rows, blocks))
        needed = self._most_blocks(limits, 1)
        if all(blocks < needed for _, blocks in kept):
            largest_batch = max(rows for rows, _ in kept)
            kept.append((largest_batch, needed))
        return [self._shape(rows, blocks) for rows, blocks in kept]

    def largest(self, limits: Limits) -> DecodeShape:
        return self.of_sizes(limits, [(limits.decode_tokens, limits.num_blocks)])[0]

    def _shape(self, rows: int, blocks: int) -> DecodeShape:
        sliced = ceil_div(blocks * self.sliced_eighths, 8)
        return DecodeShape(rows, sliced, blocks - sliced, self.queries)

    def _most_blocks(self, limits: Limits, rows: int) -> int:
        """A slice may have to reach the end of the cache, however few blocks are in use."""
        return limits.num_blocks if self.sliced_eighths == 8 else limits.decode_blocks(rows)


_GATHER = Family(sliced_eighths=0)
_SLICE = Family(sliced_eighths=8)
# For the contiguous path, where all readers of a block but one have to gather it.
_HEAVY_SHARING = Family(sliced_eighths=1)


def families(
    limits: Limits, contiguous: bool | None, profile: Profile, queries: int
) -> list[Family]:
    """List a family for each path that may run. `contiguous` is VLLM_CONTIGUOUS_PA."""
    if contiguous:
        needed = [_SLICE, _HEAVY_SHARING] if limits.shared_blocks else [_SLICE]
    elif contiguous is None and profile.prefers_contiguous:
        needed = [_SLICE, _GATHER]
    else:
        needed = [_GATHER]
    return [replace(family, queries=queries) for family in needed]


def covering_decodes(
    limits: Limits, contiguous: bool | None, profile: Profile, widths: Iterable[int]
) -> list[DecodeShape]:
    """The largest bucket of each path that may run. A width is a number of queries in a row."""
    shapes = []
    for queries in sorted(set(widths)):
        for family in families(limits, contiguous, profile, queries):
            shapes.append(family.largest(limits))
    return list(dict.fromkeys(shapes))


def covering_decode_parts(
    limits: Limits, contiguous: bool | None, profile: Profile
) -> list[DecodeShape]:
    """A gather holds any decode, so a slice is needed only where that path is forced."""
    return covering_decodes(limits, bool(contiguous), profile, [limits.tokens_per_decode])


def most_shared_blocks(tokens: Numbers, limits: Limits) -> Numbers:
    return _MOST_SHARED_PAIRS // (tokens * limits.block_size)


def covering_prompt(limits: Limits) -> PrefillShape:
    queries = min(limits.longest_chunk, _LONG_CONTEXTS_QUERIES)
    return PrefillShape(1, queries, limits.longest_sequence - 1)


def completed_prompts(limits: Limits, shapes: Iterable[Shape]) -> list[Shape]:
    """Cut the shapes down to the limits, and add one for the longest context if none is."""
    kept = [limits.cut_prompt(shape) for shape in shapes]
    prefills = [shape for shape in kept if isinstance(shape, PrefillShape)]
    longest_context = limits.longest_sequence - 1
    if all(shape.context < longest_context for shape in prefills):
        queries = max((shape.queries for shape in prefills), default=limits.longest_chunk)
        kept.append(PrefillShape(1, queries, longest_context))
    return kept


def bounding_sizes(limits: Limits, tile: int) -> list[int]:
    """List the sizes of passes that keep the bound on padding. They end on tiles where they can."""
    most = limits.max_num_batched_tokens
    sizes = [*_SMALL_CUT_SIZES, BOUNDED_FROM]
    while sizes[-1] < most:
        last = sizes[-1]
        furthest = int((last + 1) * (1 + MOST_PADDING))
        if furthest >= most:
            sizes.append(most)
        elif furthest // tile * tile > last:
            sizes.append(furthest // max(tile, 16) * max(tile, 16))
        else:  # The next tile is too far, so the way there is cut into even steps.
            sizes += _even_steps(last, min(ceil_div(last + 1, tile) * tile, most))
    return sorted({min(size, most) for size in sizes})


def _even_steps(start: int, stop: int) -> list[int]:
    """Go from `start` to `stop` in the fewest steps that each grow by at most 30%."""
    count = 1
    while (stop / start) ** (1 / count) > 1.3:
        count += 1
    between = [start * (stop / start) ** (i / count) for i in range(1, count)]
    return [round(size / 16) * 16 for size in between] + [stop]
