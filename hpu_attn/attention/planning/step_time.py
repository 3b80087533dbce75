"""Prices the shapes of a step by the model of a card's time. All times are estimates, in seconds.

It designs the buckets and chooses among them, and never decides what is covered. A pair is one
query meeting one key. The counts of bytes are the cost meter's, which the tests hold them against.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hpu_attn.attention.planning.batch import blocks_in_window, ceil_div
from hpu_attn.attention.planning.prefill import PrefillShape, query_tile
from hpu_attn.attention.planning.shapes import EncoderShape, PassShape, Shape
from hpu_attn.config.profiles import Profile
from hpu_attn.cost.card_time import CardTime, Numbers
from hpu_attn.cost.model_size import AttentionSize, ModelSize
from hpu_attn.cost.recurrent_time import RecurrentTime

# The bytes that a decode's softmax moves for each query head: for each key, and for each number of
# the query and of the result that an entry has.
_LOGIT_BYTES = 23
_VECTOR_BYTES = 6.5
_MASK_BYTES = 8  # for each pair that FusedSDPA masks, with the guard against a hidden key's NaN
# How often dense attention passes over its inputs and results, beside the one time that it must.
_KEY_PASSES = {"fused_sdpa": 5.5, "plain": 2.0, "cpu": 0.0}
_QUERY_PASSES = {"fused_sdpa": 3.5, "plain": 8, "cpu": 0}
_MERGE_PASSES = 3.5
_CAUSAL_QUERY_PASSES = 2  # in FusedSDPA's causal mode
_TILED_QUERY_PASSES = 16  # where the results of a tile's pieces are merged
_WIDENING_PASSES = 1.25  # over FP8 keys and values, in the bytes of bfloat16
_MERGE_ENTRIES = 4  # Merging the shared blocks' results costs about as much as so many entries.
_CPU_PANEL = 24  # On the CPU a shared block meets so many query heads at once, real or not.

_query_tiles = np.vectorize(query_tile, otypes=[np.int64])


def needed_pairs(queries: Numbers, context: Numbers) -> Numbers:
    """Count the pairs of causal attention when `queries` follow `context` cached tokens."""
    return queries * (context + (queries + 1) / 2)


def prefill_pairs(
    rows: Numbers, queries: Numbers, context: Numbers, packed: Numbers = False
) -> Numbers:
    """Count the pairs that a prefill of this shape computes."""
    # Causal mode skips all above the diagonal. Under a mask, only whole tiles go.
    masked_tile = np.where(np.logical_or(context, packed), _query_tiles(queries, context), 0)
    return rows * queries * (context + (queries + masked_tile) / 2)


@dataclass(frozen=True)
class GroupTime:
    """The time of attention in all layers of one cache group."""

    card: CardTime
    size: AttentionSize
    block_size: int

    def entry(self, queries: Numbers = 1) -> Numbers:
        """One block that a row of so many queries reads in place."""
        size = self.size
        if size.program == "cpu":  # Its further queries find the block in the cache.
            queries = np.ones_like(queries)
        width = size.head_size + size.value_size
        softmax_bytes = size.heads * (_LOGIT_BYTES * self.block_size + _VECTOR_BYTES * width)
        moving = self.card.moving(self._block_bytes + queries * softmax_bytes)
        rows = self.card.in_tiles(queries * size.heads / size.kv_heads)
        multiplying = self.card.multiplying(rows * size.kv_heads * self.block_size * width)
        return size.layers * np.maximum(moving, multiplying)

    @cached_property
    def sliced_block(self) -> float:
        """The unit of the profile's costs of blocks."""
        return float(self.entry())

    @cached_property
    def gather(self) -> float:
        """What it adds to an entry that its block is copied. The profile knows what overlaps."""
        profile = self.card.profile
        return self.sliced_block * (profile.gathered_block_cost / profile.sliced_block_cost - 1)

    def shared_block(self, tokens: Numbers) -> Numbers:
        """One block that meets all the queries of a part, whether they read it or not."""
        size = self.size
        if size.program == "cpu":  # It skips the others.
            gathers = max(2.0, _CPU_PANEL / (size.heads / size.kv_heads) / 2)
            return gathers * (self.sliced_block + self.gather) + 0 * tokens
        profile = self.card.profile
        of_block = profile.shared_block_cost
        of_query = profile.shared_query_cost
        if size.program == "fused_sdpa":
            of_block = profile.sdpa_shared_block_cost
            of_query = profile.sdpa_shared_query_cost
        if of_block is None and of_query is None:
            return self._keys(self.block_size, tokens * self.block_size)
        unit = self.sliced_block / profile.sliced_block_cost
        reading = self._keys(self.block_size, 0) if of_block is None else of_block * unit
        meeting = self._keys(0, self.block_size) if of_query is None else of_query * unit
        return reading + meeting * tokens

    def decode(
        self, rows: Numbers, sliced: Numbers, gathered: Numbers, queries: Numbers, shared: Numbers
    ) -> Numbers:
        """The arguments are the fields of a `DecodeShape`."""
        time = (sliced + gathered) * self.entry(queries) + gathered * self.gather
        if not np.any(shared):
            return time
        tokens = rows * queries
        merging = (shared > 0) * (sliced + gathered > 0) * self.merging(tokens)
        if self.size.program != "cpu":
            time = time + (shared > 0) * self.dense(tokens, keys=0, pairs=0)
        return time + shared * self.shared_block(tokens) + merging

    def merging(self, tokens: Numbers) -> Numbers:
        """What it takes to merge the results of shared blocks with those of entries."""
        return _MERGE_ENTRIES * self.sliced_block + self._queries(tokens, _MERGE_PASSES)

    def prefill(
        self, rows: Numbers, queries: Numbers, context: Numbers, packed: Numbers = False
    ) -> Numbers:
        """The arguments are the fields of a `PrefillShape`."""
        pairs = prefill_pairs(rows, queries, context, packed)
        is_causal = ~np.logical_or(context, packed) & (self.size.program == "fused_sdpa")
        passes = np.where(is_causal, _CAUSAL_QUERY_PASSES, _TILED_QUERY_PASSES)
        return self._queries(rows * queries, passes) + self._keys(rows * (context + queries), pairs)

    def around_tiles(self, tokens: Numbers) -> Numbers:
        """What a masked prefill spends on its queries and results, whatever its keys."""
        return self._queries(tokens, _TILED_QUERY_PASSES)

    def dense(self, tokens: Numbers, keys: Numbers, pairs: Numbers) -> Numbers:
        """Dense attention of so many queries, which gathers so many keys."""
        passes = _QUERY_PASSES[self.size.program]
        return self._queries(tokens, passes) + self._keys(keys, pairs)

    def of(self, shape: Shape) -> float:
        if isinstance(shape, EncoderShape):
            return float(self.dense(shape.tokens, keys=shape.tokens, pairs=shape.pairs))
        if isinstance(shape, PrefillShape):
            return float(self.prefill(shape.rows, shape.queries, shape.context, shape.packed))
        time = self.decode(shape.rows, shape.sliced, shape.gathered, shape.queries, shape.shared)
        return float(time)

    def least_readers(self, tokens: int, queries: int) -> float:
        """How many rows of `queries` must read a block for it to be cheaper shared."""
        return max(2, self.shared_block(tokens) // (self.entry(queries) + self.gather) + 1)

    def narrowed(self, shape: Shape, same_table: bool = False) -> Shape:
        """Give this group's shape for a part that has `shape` in the group of the widest window.

        Since one follows from the other, a further group needs no more graphs. It may slice only if
        it has the `same_table`: otherwise its blocks lie among the other groups'.
        """
        window = self.size.window
        if isinstance(shape, PrefillShape):
            return replace(shape, context=int(self.visible_context(shape.context)))
        all_gathered = replace(shape, sliced=0, gathered=shape.entries)
        if not window:
            return all_gathered
        most = shape.rows * blocks_in_window(window, shape.queries, self.block_size)
        with_sharing = replace(all_gathered, gathered=min(shape.entries, most))
        without_sharing = replace(all_gathered, gathered=most, shared=0)
        candidates = [with_sharing, without_sharing]
        if same_table:
            candidates.insert(0, shape)
        return min(candidates, key=self.of)

    def narrowed_decode(
        self, rows: Numbers, entries: Numbers, queries: Numbers, shared: Numbers
    ) -> Numbers:
        """The time of what `narrowed` makes of a decode."""
        if not self.size.window:
            return self.decode(rows, 0, entries, queries, shared)
        most = rows * blocks_in_window(self.size.window, queries, self.block_size)
        with_sharing = self.decode(rows, 0, np.minimum(entries, most), queries, shared)
        return np.minimum(with_sharing, self.decode(rows, 0, most, queries, 0))

    def visible_context(self, context: Numbers) -> Numbers:
        if not self.size.window:
            return context
        most_blocks = ceil_div(self.size.window - 1, self.block_size)
        return np.minimum(context, most_blocks * self.block_size)

    @property
    def _block_bytes(self) -> int:
        return self.size.token_bytes * self.block_size

    @cached_property
    def _further_pass(self) -> float:
        """What one more pass over some bytes costs, if the first costs 1. A gather makes two."""
        reading = self.size.layers * self.card.moving(self._block_bytes)
        return min(max(self.gather / 2 / reading, 0.0), 1.0)

    def _queries(self, tokens: Numbers, further_passes: Numbers) -> Numbers:
        size = self.size
        token_bytes = 2 * size.heads * (size.head_size + size.value_size)
        passes = 1 + further_passes * self._further_pass
        return size.layers * self.card.moving(tokens * token_bytes * passes)

    def _keys(self, keys: Numbers, pairs: Numbers) -> Numbers:
        size = self.size
        wide_bytes = max(size.token_bytes, 2 * size.kv_heads * (size.head_size + size.value_size))
        passes = _KEY_PASSES[size.program] + _WIDENING_PASSES * (wide_bytes > size.token_bytes)
        key_bytes = size.token_bytes + wide_bytes * passes * self._further_pass
        pair_bytes = _LOGIT_BYTES * size.heads if size.program == "plain" else _MASK_BYTES
        moving = self.card.moving(keys * key_bytes + pairs * pair_bytes)
        multiplications = pairs * size.heads * (size.head_size + size.value_size)
        return size.layers * np.maximum(moving, self.card.multiplying_in_attention(multiplications))


@dataclass(frozen=True)
class StepTime:
    """The time of a model's steps. A shape is that of the group of the widest window.

    The time of a part includes what the recurrent layers do for the same tokens.
    """

    card: CardTime
    block_size: int
    tokens_per_decode: int = 1  # A row of up to so many queries is a token with its drafts.
    _known: dict[PassShape, float] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of_attention(cls, profile: Profile, size: AttentionSize, block_size: int) -> "StepTime":
        """Price attention alone, which is all that the library runs."""
        return cls(CardTime(profile, ModelSize((size,), size.layers)), block_size)

    @cached_property
    def groups(self) -> list[GroupTime]:
        return [GroupTime(self.card, size, self.block_size) for size in self.card.model.attention]

    @property
    def widest(self) -> GroupTime:
        return self.groups[0]

    def decode(
        self, rows: Numbers, sliced: Numbers, gathered: Numbers, queries: Numbers, shared: Numbers
    ) -> Numbers:
        """The attention of a `DecodeShape` with these fields, in all layers."""
        time = self.widest.decode(rows, sliced, gathered, queries, shared)
        for group in self.groups[1:]:
            time = time + group.narrowed_decode(rows, sliced + gathered, queries, shared)
        return time + self._states_in_decode(rows, sliced + gathered, queries)

    def prefill(
        self, rows: Numbers, queries: Numbers, context: Numbers, packed: Numbers = False
    ) -> Numbers:
        """The attention of a `PrefillShape` with these fields, in all layers."""
        time = self.widest.prefill(rows, queries, context, packed)
        for group in self.groups[1:]:
            time = time + group.prefill(rows, queries, group.visible_context(context), packed)
        return time + self._states_in_prefill(rows, queries, packed)

    def of_part(self, shape: Shape) -> float:
        """The attention of one part, in all layers and without a launch."""
        time = self.widest.of(shape)
        for group in self.groups[1:]:
            time += group.of(group.narrowed(shape))
        if isinstance(shape, PrefillShape):
            return time + float(self._states_in_prefill(shape.rows, shape.queries, shape.packed))
        return time + float(self._states_in_decode(shape.rows, shape.entries, shape.queries))

    @cached_property
    def part_launch(self) -> float:
        """What one more part adds to a pass that is cut."""
        return float(self.card.cuts(1) - self.card.cuts(0))

    def of_bucket(self, shape: PassShape) -> float:
        """A pass without the parts that run between its cuts. The result is kept."""
        if shape not in self._known:
            time = self.card.outside_attention(shape.tokens) + sum(map(self.of_part, shape.parts))
            if shape.is_cut:
                time += self.card.cuts(0)
            self._known[shape] = float(time)
        return self._known[shape]

    def of_pass(self, shape: PassShape, parts: list[Shape]) -> float:
        """A forward pass that runs these `parts`. The LM head is not in it."""
        if not shape.is_cut:
            return self.of_bucket(shape)
        return self.of_bucket(shape) + sum(self.of_part(part) + self.part_launch for part in parts)

    def _states_in_decode(self, rows: Numbers, entries: Numbers, queries: Numbers) -> Numbers:
        """A decode without entries, or with more queries than drafts give, serves prompts."""
        size = self.card.model.recurrent
        if size is None:
            return 0.0
        time = RecurrentTime(self.card, size)
        serves_prompts = np.logical_or(entries == 0, queries > self.tokens_per_decode)
        scan = time.scan(rows * queries, size.scan_runs)
        decode = np.where(queries > 1, time.drafts(rows, queries), time.decode(rows))
        return np.where(serves_prompts, scan, decode)

    def _states_in_prefill(self, rows: Numbers, queries: Numbers, packed: Numbers) -> Numbers:
        size = self.card.model.recurrent
        if size is None:
            return 0.0
        runs = np.where(packed, size.scan_runs, rows)
        return RecurrentTime(self.card, size).scan(rows * queries, runs)
