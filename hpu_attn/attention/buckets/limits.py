"""What a scheduler can send, and so the largest shapes worth warming."""

from dataclasses import dataclass, fields, replace

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.narrowing import NarrowerGroups, by_group
from hpu_attn.attention.planning.step_time import Shape, time_of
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
    narrower_groups: NarrowerGroups = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int:
                positive_int(field.name, getattr(self, field.name))

    @property
    def blocks_per_sequence(self) -> int:
        return min(ceil_div(self.max_model_len, self.block_size), self.num_blocks)

    @property
    def decode_tokens(self) -> int:
        most = self.max_num_seqs if self.shared_blocks else min(self.max_num_seqs, self.num_blocks)
        return min(most * self.tokens_per_decode, self.max_num_batched_tokens)

    def in_rows(self, queries: int) -> "Limits":
        """The limits in which a decode's row of so many queries counts as one token."""
        rows = ceil_div(self.max_num_batched_tokens, queries)
        return replace(self, tokens_per_decode=1, max_num_batched_tokens=rows)

    def decode_blocks(self, tokens: int) -> int:
        """Shared blocks can be read more often than the cache is long. Such a step is split."""
        return min(tokens * self.blocks_per_sequence, self.num_blocks)

    @property
    def longest_sequence(self) -> int:
        return min(self.max_model_len, self.num_blocks * self.block_size)

    @property
    def longest_chunk(self) -> int:
        return min(self.max_num_batched_tokens, self.longest_sequence)

    def time_of(self, shape: Shape) -> float:
        """The modelled time of a pass, in which each cache group has its own shape."""
        groups = by_group(shape, self.narrower_groups, self.block_size)
        return sum(share * time_of(own, self.block_size) for own, share in groups)
