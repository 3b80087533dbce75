"""What a scheduler can send, and so the largest shapes worth warming."""

from dataclasses import dataclass

from hpu_attn.errors import positive_int
from hpu_attn.planning.batch import ceil_div


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_model_len: int
    max_num_batched_tokens: int
    num_blocks: int
    block_size: int
    tokens_per_decode: int = 1  # above 1 with speculative decoding
    shared_blocks: bool = True  # whether two queries of a step can read one block

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "shared_blocks":
                positive_int(name, value)

    @property
    def blocks_per_sequence(self) -> int:
        return min(ceil_div(self.max_model_len, self.block_size), self.num_blocks)

    @property
    def decode_tokens(self) -> int:
        most = min(self.max_num_seqs * self.tokens_per_decode, self.max_num_batched_tokens)
        return most if self.shared_blocks else min(most, self.num_blocks)

    def decode_blocks(self, tokens: int) -> int:
        """Shared blocks can be read more often than the cache is long. Such a step is split."""
        return min(tokens * self.blocks_per_sequence, self.num_blocks)

    @property
    def longest_sequence(self) -> int:
        return min(self.max_model_len, self.num_blocks * self.block_size)

    @property
    def longest_chunk(self) -> int:
        return min(self.max_num_batched_tokens, self.longest_sequence)
