"""A benchmark's case: its shape, and a cache filled to that shape."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hpu_attn.attention import PagedAttention
from hpu_attn.bench.harness import WrongResultError, flags
from hpu_attn.cache.layout import CacheLayout
from hpu_attn.cache.storage import KVCache
from hpu_attn.planning.batch import Ints
from hpu_attn.planning.planner import Planner
from hpu_attn.planning.step_time import KernelCosts
from hpu_attn.reference import dense_attention

# Heads, KV heads and head size on one device.
MODELS = {"llama3-8b": (32, 8, 128), "llama3-70b-tp8": (8, 1, 128), "smollm2-135m": (9, 3, 64)}
DTYPES = ("float32", "bfloat16")
BLOCK_SIZE = 128
PATH_FLAGS = {"gather": "false", "contiguous": "true", "auto": "auto"}


@dataclass(frozen=True)
class Case:
    model: str = "llama3-8b"
    dtype: str = "bfloat16"
    batch: int = 16
    context: int = 1024  # a multiple of the block size
    fragmentation: float = 1.0  # the span, over the distinct blocks in use
    shared: float = 0.0  # the share of each context that is a common prefix
    queries: int = 1

    def described(self, *omitted: str) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in omitted}

    @property
    def shared_blocks(self) -> int:
        return round(self.context // BLOCK_SIZE * self.shared)

    @property
    def kv_bytes(self) -> int:
        """Of K and V, once for each sequence."""
        _, kv_heads, size = MODELS[self.model]
        return 2 * self.batch * self.context * kv_heads * size * getattr(torch, self.dtype).itemsize

    def tables(self) -> Ints:
        """Blocks in random order, the last of the span among them."""
        shared, own = self.shared_blocks, self.context // BLOCK_SIZE - self.shared_blocks
        used = shared + self.batch * own
        span, random = round(used * self.fragmentation), np.random.default_rng(0)
        ids = random.permutation(np.append(random.permutation(span - 1)[: used - 1], span - 1))
        return np.hstack(
            [np.tile(ids[:shared], (self.batch, 1)), ids[shared:].reshape(self.batch, own)]
        )


class Workload:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.tables = case, case.tables()
        self.heads, kv_heads, size = MODELS[case.model]
        dtype, generator = getattr(torch, case.dtype), torch.Generator().manual_seed(0)
        self.cache = KVCache(
            CacheLayout(self.tables.max() + 1, BLOCK_SIZE, kv_heads, size, dtype, device)
        )
        # Each sequence is another piece of one random stream, which is quicker to make.
        stream = torch.randn(2, case.context + 16 * case.batch, kv_heads, size, generator=generator)
        self._stream = stream.to(dtype)
        query = torch.randn(case.batch * case.queries, self.heads, size, generator=generator)
        self.query = query.to(device, dtype)
        for i, table in enumerate(self.tables):
            first = case.shared_blocks if i else 0
            slots = table[first:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
            key, value = self._kv(i)[:, first * BLOCK_SIZE :].to(device)
            self.cache.write(key, value, slots.ravel())

    def paged(
        self,
        kernel: str,
        path: str = "auto",
        profile: str | PathLike[str] | None = None,
        sharing: bool = True,
    ) -> tuple[Callable[[], Tensor], str]:
        """Our attention, and the path that it takes. Without `sharing`, each reader reads anew."""
        with flags(VLLM_CONTIGUOUS_PA=PATH_FLAGS[path]):
            attention = PagedAttention(
                self.cache.layout, self.heads, kernel=kernel, profile=profile
            )
        if not sharing:
            attention._planner = Planner(attention._profile, False, None, KernelCosts(0, 1e9, 0))
        batch = self.case.batch
        plan = attention.plan(self.tables, [self.case.context] * batch, [self.case.queries] * batch)
        return lambda: attention.run(self.query, self.cache, plan), plan.path

    @cached_property
    def dense(self) -> Tensor:
        """[2, batch, kv_heads, context, size]"""
        sequences = [self._kv(i).transpose(1, 2) for i in range(self.case.batch)]
        return torch.stack(sequences, 1).to(self.query.device)

    def sdpa(self) -> Tensor:
        """Torch's attention on dense KV, for a decode or a whole prompt."""
        key, value = self.dense
        if self.case.queries == 1:  # A group's heads as queries of their KV head: SDPA's best form.
            query = self.query.unflatten(1, (key.shape[1], -1))
            return scaled_dot_product_attention(query, key, value).flatten(1, 2)
        query = self.query.unflatten(0, (self.case.batch, -1)).transpose(1, 2)
        output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1)

    def read(self) -> Tensor:
        """One pass over as many bytes. A CPU's sum keeps up with memory only in float32."""
        return (self.dense.view(torch.float32) if self.dense.is_cpu else self.dense).sum()

    def check(
        self, rival: str, output: Tensor, slack: float = 1, window: int | None = None
    ) -> None:
        """Hold the last queries of the first and last sequence against the oracle."""
        for i in {0, self.case.batch - 1}:
            stop = (i + 1) * self.case.queries
            rows = slice(stop - min(self.case.queries, 2), stop)
            expected = dense_attention(self.query[rows], *self._kv(i), sliding_window=window)
            error = float((output[rows].cpu() - expected).norm() / expected.norm())
            if not error <= slack * max(2 * torch.finfo(self.query.dtype).eps, 1e-4):
                raise WrongResultError(
                    f"{rival} has a relative error of {error:.2g} on {self.case}."
                )

    def _kv(self, sequence: int) -> Tensor:
        """[2, context, kv_heads, size]"""
        shared, start = self.case.shared_blocks * BLOCK_SIZE, 16 * sequence
        own = self._stream[:, start + shared : start + self.case.context]
        return torch.cat([self._stream[:, :shared], own], 1)
