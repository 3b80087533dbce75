"""The largest engine that traffic is modelled for. The model's memory grows with these sizes."""

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.config.errors import InputError

MOST_BLOCKS_IN_A_STEP = 2**22
_MOST_PAIRS_IN_A_STEP = 2**36  # A long prompt takes many passes, and each plan lists its context.
_MOST = {
    "max_num_seqs": 2**16,
    "max_model_len": 2**24,
    "max_num_batched_tokens": 2**20,
    "num_blocks": 2**24,
    "block_size": 2**16,
    "tokens_per_decode": 2**8,
}


def check_bounds(limits: Limits) -> None:
    for name, most in _MOST.items():
        value = getattr(limits, name)
        if value > most:
            raise InputError(f"{name}={value} is above the limit of {most}.")
    blocks = limits.decode_blocks(limits.decode_tokens)
    if blocks > MOST_BLOCKS_IN_A_STEP:
        raise InputError(
            f"max_num_seqs={limits.max_num_seqs}, max_model_len={limits.max_model_len} and "
            f"num_blocks={limits.num_blocks} allow a step of {blocks} blocks, which is above the "
            f"limit of {MOST_BLOCKS_IN_A_STEP}."
        )
    if limits.max_num_batched_tokens * limits.longest_sequence > _MOST_PAIRS_IN_A_STEP:
        raise InputError(
            f"max_num_batched_tokens={limits.max_num_batched_tokens} times sequences of "
            f"{limits.longest_sequence} tokens is above the limit of {_MOST_PAIRS_IN_A_STEP}."
        )
