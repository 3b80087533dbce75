"""Random batches over a paged cache, with their dense K and V kept aside for the oracle."""

import math
import random
from dataclasses import dataclass, field, replace

import torch
from hypothesis import strategies as st

from hpu_attn import CacheLayout, KVCache, PagedAttention
from hpu_attn.attention.reference import dense_attention

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
# About one rounding of an output near 2.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@dataclass
class Scene:
    seq_lens: list
    query_lens: list = None
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    block_size: int = 4
    dtype: torch.dtype = torch.float32
    shared_blocks: int = 0  # leading blocks that every sequence long enough has in common
    forks: dict = field(
        default_factory=dict
    )  # by sequence: an earlier one, and their common blocks
    spare_blocks: int = 3
    options: dict = field(default_factory=dict)
    seed: int = 0
    kv_lora_rank: int = None

    def __post_init__(self):
        size = self.block_size
        self.query_lens = self.query_lens or [1] * len(self.seq_lens)
        self._generator = torch.Generator().manual_seed(self.seed)
        counts = [math.ceil(n / size) for n in self.seq_lens]
        self.num_blocks = self.shared_blocks + sum(counts) + self.spare_blocks
        free = random.Random(self.seed).sample(range(self.num_blocks), self.num_blocks)
        prefix = [free.pop() for _ in range(self.shared_blocks)]
        prefix_kv = self.random(2, self.shared_blocks * size, self.kv_heads)
        self.tables, self.keys, self.values = [], [], []
        for length, count in zip(self.seq_lens, counts, strict=True):
            shared = min(self.shared_blocks, length // size)
            self.tables.append(prefix[:shared] + [free.pop() for _ in range(count - shared)])
            key, value = kv = self.random(2, length, self.kv_heads)
            kv[:, : shared * size] = prefix_kv[:, : shared * size]
            self.keys.append(key)
            self.values.append(value)
        for child, (parent, blocks) in sorted(self.forks.items()):
            blocks = min(blocks, self.seq_lens[child] // size, self.seq_lens[parent] // size)
            self.tables[child][:blocks] = self.tables[parent][:blocks]
            for dense in (self.keys, self.values):
                dense[child][: blocks * size] = dense[parent][: blocks * size]
        if self.kv_lora_rank:
            self.values = [key[..., : self.kv_lora_rank] for key in self.keys]
        self.queries = [self.random(n, self.heads) for n in self.query_lens]

    def random(self, *shape):
        return torch.randn(*shape, self.head_size, generator=self._generator).to(self.dtype)

    def layout(self, device="cpu", dtype=None):
        sizes = (self.num_blocks, self.block_size, self.kv_heads, self.head_size)
        return CacheLayout(*sizes, dtype or self.dtype, device, self.kv_lora_rank)

    def slots(self, sequence):
        positions, size = torch.arange(self.seq_lens[sequence]), self.block_size
        return torch.tensor(self.tables[sequence])[positions // size] * size + positions % size

    def fill(self, cache, stale=None):
        """Write the sequences; before them, `stale` (a key and a value) into every slot."""
        device, slots = cache.layout.device, torch.arange(cache.layout.num_slots)

        def write(key, value, slots):
            cache.write(key.to(device), None if self.kv_lora_rank else value.to(device), slots)

        if stale is not None:
            shape = (len(slots), self.kv_heads, self.head_size)
            write(*(torch.full(shape, x, dtype=self.dtype) for x in stale), slots)
        for i, (key, value) in enumerate(zip(self.keys, self.values, strict=True)):
            write(key, value, self.slots(i))
        return cache

    def attention(self, kernel=None, device="cpu", **more):
        return PagedAttention(
            self.layout(device), self.heads, kernel=kernel, **self.options, **more
        )

    def run(self, attention, cache):
        plan = attention.plan(self.tables, self.seq_lens, self.query_lens)
        return attention.run(torch.cat(self.queries).to(cache.layout.device), cache, plan)

    def output(self, kernel=None, device="cpu", stale=None, **more):
        cache = self.fill(KVCache(self.layout(device)), stale)
        return self.run(self.attention(kernel, device, **more), cache).cpu()

    def expected(self):
        dense = zip(self.queries, self.keys, self.values, strict=True)
        return torch.cat([dense_attention(*qkv, **self.options) for qkv in dense])

    def expected_lse(self):
        """[tokens, heads], written out in float64."""
        options, rows = self.options, []
        sinks = torch.as_tensor(options.get("sinks", [-math.inf] * self.heads)).double()
        slopes = torch.as_tensor(options.get("alibi_slopes", [0] * self.heads)).double()
        for query, key in zip(self.queries, self.keys, strict=True):
            key = key.double().repeat_interleave(self.heads // self.kv_heads, 1)
            for position, own in enumerate(query.double(), len(key) - len(query)):
                seen = key[: position + 1][-options.get("sliding_window", len(key)) :]
                logits = (seen * own).sum(-1) * options.get("scale", self.head_size**-0.5)
                if cap := options.get("logit_softcap"):
                    logits = cap * (logits / cap).tanh()
                logits = logits - slopes * torch.arange(len(seen)).flip(0)[:, None]
                rows.append(torch.logaddexp(logits.logsumexp(0), sinks))
        return torch.stack(rows)

    def check(self, output):
        assert output.dtype == self.dtype
        tolerance = TOLERANCE[self.dtype]
        torch.testing.assert_close(output.cpu().double(), self.expected(), atol=tolerance, rtol=0)


@st.composite
def scenes(draw, dtypes=FLOATS, min_sequences=1, shared=True):
    seq_lens = draw(st.lists(st.integers(1, 150), min_size=min_sequences, max_size=5))
    kv_heads = draw(st.integers(1, 3))
    heads = kv_heads * draw(st.sampled_from([1, 2, 3, 4, 5, 7, 8]))

    def per_head(low, high):
        numbers = st.lists(st.floats(low, high, width=32), min_size=heads, max_size=heads)
        return numbers.map(torch.tensor)

    options = {
        "scale": st.sampled_from([0.02, 0.3]),
        "sliding_window": st.integers(1, 70),
        "alibi_slopes": per_head(0, 0.5),
        "logit_softcap": st.sampled_from([0.5, 5.0, 50.0]),
        "sinks": per_head(-4, 4),
    }
    return Scene(
        seq_lens,
        [draw(st.one_of(st.just(1), st.just(n), st.integers(1, n))) for n in seq_lens],
        heads,
        kv_heads,
        head_size=draw(st.sampled_from([1, 3, 8, 16, 24, 64, 80, 129])),
        block_size=draw(st.sampled_from([1, 2, 3, 7, 16, 100, 512])),
        dtype=draw(st.sampled_from(dtypes)),
        shared_blocks=draw(st.integers(0, 6 if shared else 0)),
        options=draw(st.fixed_dictionaries({}, optional=options)),
        seed=draw(st.integers(0, 999)),
    )


@st.composite
def forking_scenes(draw, dtypes=FLOATS):
    """Sequences with few queries, whose prefixes form a forest."""
    scene, size = draw(scenes(dtypes, shared=False)), draw(st.sampled_from([1, 3, 16]))
    seq_lens = draw(st.lists(st.integers(1, 9 * size), min_size=2, max_size=9))
    most = draw(st.sampled_from([1, 1, 4, 20]))
    forks = {
        child: (draw(st.integers(0, child - 1)), draw(st.sampled_from([9, 9, 2, 0])))
        for child in range(1, len(seq_lens))
    }
    query_lens = [draw(st.integers(1, min(most, n))) for n in seq_lens]
    return replace(scene, seq_lens=seq_lens, query_lens=query_lens, block_size=size, forks=forks)
