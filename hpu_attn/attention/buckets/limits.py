"""What a scheduler can send, and so the largest shapes worth warming."""

from dataclasses import dataclass, fields, replace

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import PassShape, Shape, Workload
from hpu_attn.config.errors import positive_int


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_model_len: int
    max_num_batched_tokens: int
    num_blocks: int
    block_size: int
    tokens_per_decode: int = 1  # above 1 with speculative decoding
    shared_blocks: bool = True  # whether two sequences of a step can read one block
    undeclared_drafts: bool = False  # whether steps may bring a few more queries all the same
    workload: Workload = Workload.GENERATION
    even_drafts: bool = False  # whether a step's decodes all have as many drafts, from a drafter

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int:
                positive_int(field.name, getattr(self, field.name))

    @property
    def blocks_per_sequence(self) -> int:
        return min(ceil_div(self.max_model_len, self.block_size), self.num_blocks)

    @property
    def decode_tokens(self) -> int:
        """The most tokens that a step's decodes can have."""
        sequences = self.max_num_seqs
        if not self.shared_blocks:
            sequences = min(sequences, self.num_blocks)
        return min(sequences * self.tokens_per_decode, self.max_num_batched_tokens)

    def in_rows(self, queries: int) -> "Limits":
        """The limits in which a decode's row of so many queries counts as one token."""
        rows = ceil_div(self.max_num_batched_tokens, queries)
        return replace(self, tokens_per_decode=1, max_num_batched_tokens=rows)

    def decode_blocks(self, tokens: int) -> int:
        """The most blocks that a pass of so many tokens reads.

        Shared blocks can be read more often than the cache is long, but such a step is split.
        """
        return min(tokens * self.blocks_per_sequence, self.num_blocks)

    @property
    def longest_sequence(self) -> int:
        if self.workload is Workload.ENCODING:
            return self.max_model_len
        return min(self.max_model_len, self.num_blocks * self.block_size)

    @property
    def longest_chunk(self) -> int:
        return min(self.max_num_batched_tokens, self.longest_sequence)

    def cut_decode(self, shape: DecodeShape) -> DecodeShape:
        """Cut a decode bucket down to what a step can fill."""
        rows = min(shape.rows, self.in_rows(shape.queries).decode_tokens)
        sliced = min(shape.sliced, self.num_blocks)
        gathered = min(shape.gathered, self.decode_blocks(rows), self.num_blocks - sliced)
        shared = min(shape.shared, self.num_blocks)
        return DecodeShape(rows, sliced, gathered, shape.queries, shared)

    def cut_prompt(self, shape: Shape) -> Shape:
        """Cut a prompt bucket down to what a step can fill."""
        is_packed = isinstance(shape, PrefillShape) and shape.packed
        queries = min(
            shape.queries, self.max_num_batched_tokens if is_packed else self.longest_chunk
        )
        rows = min(shape.rows, ceil_div(self.max_num_batched_tokens, queries))
        if isinstance(shape, PrefillShape):
            context = min(shape.context, self.longest_sequence - 1)
            return PrefillShape(min(rows, self.max_num_seqs), queries, context, shape.packed)
        gathered = min(shape.gathered, self.num_blocks)
        shared = min(shape.shared, self.num_blocks)
        return DecodeShape(rows, 0, gathered, queries, shared)

    def cut_pass(self, shape: PassShape) -> PassShape:
        """Cut a pass down to what a step can fill."""
        parts: list[Shape] = []
        if shape.decode:
            parts.append(self.cut_decode(shape.decode))
        if shape.prompt:
            parts.append(self.cut_prompt(shape.prompt))
        return PassShape(min(shape.tokens, self.max_num_batched_tokens), tuple(parts))
