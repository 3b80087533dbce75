"""Random limits, and the steps that a scheduler may send within them."""

import math

from hypothesis import strategies as st

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.tables import read_batch


@st.composite
def limits(draw):
    drafts = draw(st.sampled_from([0, 0, 3]))
    return Limits(
        max_num_seqs=draw(st.integers(1, 40)),
        max_model_len=draw(st.integers(1, 700)),
        max_num_batched_tokens=draw(st.integers(1, 600)),
        num_blocks=draw(st.integers(1, 300)),
        block_size=draw(st.sampled_from([1, 3, 16, 128, 512])),
        tokens_per_decode=1 + drafts,
        shared_blocks=draw(st.booleans()),
    )


def scheduled_step(limits, random, window):
    """A step within the limits, often at them: (batch, which of its sequences decode)."""

    def upto(most):
        return int(random.choice([1, most, random.integers(1, most + 1)]))

    size, free = limits.block_size, random.permutation(limits.num_blocks).tolist()
    tables, lengths, queries, budget = [], [], [], limits.max_num_batched_tokens
    decode_share = random.choice([0, 0.7, 1])
    for _ in range(upto(limits.max_num_seqs)):
        shared = tables[0][: upto(len(tables[0])) - 1] if tables and limits.shared_blocks else []
        if not free or not budget:
            break
        length = max(upto(min(limits.max_model_len, (len(shared) + len(free)) * size)), 1)
        shared = shared[: (length - 1) // size]
        most = limits.tokens_per_decode if random.random() < decode_share else length
        queries.append(upto(min(most, length, budget)))
        tables.append(shared + [free.pop() for _ in range(math.ceil(length / size) - len(shared))])
        lengths.append(length)
        budget -= queries[-1]
    batch = read_batch(tables, lengths, queries, limits.num_blocks, size, window)
    return batch, batch.query_lens <= limits.tokens_per_decode
