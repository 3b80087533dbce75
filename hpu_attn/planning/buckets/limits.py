"""What a scheduler can send, and so the largest shapes worth warming."""

from dataclasses import dataclass

from hpu_attn.errors import positive_int
from hpu_attn.planning.batch import ceil_div
from hpu_attn.planning.shapes import Shape

# Estimates for a model of about 8B parameters. They steer where buckets go, never what is covered.
_BREAK_EVEN_CONTEXT = 8192  # where a token's attention costs as much as the rest of the model
_FIXED_PROMPT_TOKENS = 128  # reading the weights, in prompt tokens
_FIXED_DECODE_SHARE = 0.25  # reading the weights, beside reading the most blocks
_TOKEN_DECODE_SHARE = 0.3  # computing the most tokens, beside reading the most blocks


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
    def prompt_blocks(self) -> int:
        """Packed prompts pay for each other's keys, so a pass holds little more than one can."""
        fresh = ceil_div(self.max_num_batched_tokens, self.block_size)
        return min(max(self.blocks_per_sequence, fresh), self.decode_blocks(self.max_num_seqs))

    @property
    def prompt_tokens(self) -> int:
        return min(self.max_num_batched_tokens, self.prompt_blocks * self.block_size)

    def work(self, shape: Shape) -> float:
        """A rough model of a step's time, to compare shapes of one phase. It also takes arrays."""
        if shape.prompt:
            context = shape.blocks * self.block_size / _BREAK_EVEN_CONTEXT
            return _FIXED_PROMPT_TOKENS + shape.tokens * (1 + context)
        tokens = shape.tokens / self.decode_tokens
        blocks = shape.blocks / self.decode_blocks(self.decode_tokens)
        return _FIXED_DECODE_SHARE + _TOKEN_DECODE_SHARE * tokens + blocks
