"""A cache filled to a case's shape, and the rivals that read it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from os import PathLike

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hpu_attn.attention.cache.layout import FP8, CacheLayout
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.paged import PagedAttention
from hpu_attn.attention.plan import Plan, upload_plan
from hpu_attn.attention.planning.batch import Batch, Chunks
from hpu_attn.attention.planning.decode import GATHER
from hpu_attn.attention.planning.entries import Entries
from hpu_attn.attention.planning.planner import StepPlan
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.attention.reference import dense_attention
from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.harness import Harness, check_result, flags

PATH_FLAGS = {"gather": "false", "contiguous": "true", "auto": "auto"}
_HEADS_CHECKED = 8


def stored_dtype(case: Case) -> torch.dtype:
    return FP8 if case.dtype == "fp8" else getattr(torch, case.dtype)


def _gathered_decode(batch: Batch, queries: int, sharing: bool) -> StepPlan:
    """Plan without the planner, which would share only where its profile finds that cheaper."""
    entries = Entries(batch, Chunks.of(batch, np.arange(len(batch.seq_lens))), queries)
    if sharing:
        entries = entries.sharing(max_blocks=len(entries.blocks))
    part = entries.plan(entries.exact_shape(contiguous=False))
    return StepPlan([part], [], GATHER, "The benchmark forces this plan.")


class Workload:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.tables = case.tables()
        _, self.heads, kv_heads, size, self._rank, *_ = case.layer
        stored = stored_dtype(case)
        generator = torch.Generator().manual_seed(0)
        dtype = torch.bfloat16 if stored == FP8 else stored
        block = case.block_size
        self.cache = KVCache(
            CacheLayout(case.span, block, kv_heads, size, stored, device, self._rank)
        )
        # Each sequence is another piece of one random stream, which is quicker to make.
        shape = (1 if self._rank else 2, case.context + 16 * case.batch, kv_heads, size)
        self._stream = torch.randn(shape, generator=generator).to(stored).to(dtype)
        query = torch.randn(case.batch * case.queries, self.heads, size, generator=generator)
        self.query = query.to(device, dtype)
        for i, table in enumerate(self.tables):
            own = slice(case.shared_blocks * block if i else 0, case.context)
            slots = (table[:, None] * block + np.arange(block)).ravel()[own]
            kv = self._kv(i)[:, own].to(device)
            self.cache.write(kv[0], None if self._rank else kv[1], slots)

    def planned(
        self,
        kernel: str,
        path: str = "auto",
        profile: str | PathLike[str] | None = None,
        sharing: bool | None = None,
        times: int = 1,
    ) -> tuple[PagedAttention, Plan]:
        """`sharing` forces whether common blocks are read once, and gathers.

        Each sequence reads its blocks so many `times` over, which does not change the result.
        """
        with flags(VLLM_CONTIGUOUS_PA=PATH_FLAGS[path]):
            attention = PagedAttention(
                self.cache.layout, self.heads, kernel=kernel, profile=profile
            )
        case = self.case
        tables = np.tile(self.tables, times)
        seq_lens = [times * case.context] * case.batch
        query_lens = [case.queries] * case.batch
        if sharing is None:
            return attention, attention.plan(tables, seq_lens, query_lens)
        batch = read_batch(tables, seq_lens, query_lens, case.span, case.block_size)
        step = _gathered_decode(batch, case.queries, sharing)
        return attention, upload_plan(step, batch, self.cache.layout, window=None)

    def paged(
        self, kernel: str, path: str = "auto", sharing: bool | None = None, times: int = 1
    ) -> Callable[[], Tensor]:
        """Our attention, by the plan that `planned` makes."""
        attention, plan = self.planned(kernel, path, None, sharing, times)
        return lambda: attention.run(self.query, self.cache, plan)

    @cached_property
    def dense(self) -> Tensor:
        """[2, batch, kv_heads, context, size], or with 1 for 2 if it is latent."""
        sequences = [self._kv(i).transpose(1, 2) for i in range(self.case.batch)]
        dense = torch.stack(sequences, 1)
        return self.cache.device.cache_zeros(dense.shape, dense.dtype).copy_(dense)  # on like pages

    def sdpa(self) -> Tensor:
        """Torch's attention on dense KV of the query's dtype, for a decode or a whole prompt."""
        key, value = self._apart(self.dense)
        if self.case.queries == 1:  # A group's heads as queries of their KV head: SDPA's best form.
            query = self.query.unflatten(1, (key.shape[1], -1))
            return scaled_dot_product_attention(query, key, value).flatten(1, 2)
        query = self.query.unflatten(0, (self.case.batch, -1)).transpose(1, 2)
        output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1)

    def read(self) -> Tensor:
        """One pass over as many bytes. A CPU's sum keeps up with memory only in float32."""
        numbers = self.dense.flatten()
        numbers = numbers.view(torch.float32) if numbers.is_cpu else numbers
        return numbers[: self.case.kv_bytes // numbers.itemsize].sum()

    def verified(
        self, harness: Harness, rivals: Mapping[str, Callable[[], Tensor]]
    ) -> dict[str, Callable[[], Tensor]]:
        """The rivals as the device serves them, once each has passed `check`."""
        served = {name: harness.as_served(rival) for name, rival in rivals.items()}
        for name, rival in served.items():
            self.check(name, rival(), slack=4 if name == "peer" else 1)  # It rounds its logits.
        return served

    def check(
        self, rival: str, output: Tensor, slack: float = 1, window: int | None = None
    ) -> None:
        """Hold the last queries of the first and last sequence against the oracle."""
        heads = torch.linspace(0, self.heads - 1, min(self.heads, _HEADS_CHECKED)).round().long()
        kv_heads = heads // (self.heads // self.case.layer.kv_heads)
        if self.case.dtype == "fp8" and self.cache.device.ops.hpu is not None:
            slack *= 8  # A card also rounds the queries and the weights to FP8.
        for i in {0, self.case.batch - 1}:
            stop = (i + 1) * self.case.queries
            rows = slice(stop - min(self.case.queries, 2), stop)
            query = self.query[rows].cpu()[:, heads]
            kv = self._kv(i)[:, :, kv_heads]
            expected = dense_attention(query, *self._apart(kv), sliding_window=window)
            tolerance = slack * max(2 * torch.finfo(self.query.dtype).eps, 1e-4)
            result = output[rows].cpu()[:, heads]
            check_result(f"On {self.case}, {rival}", result, expected, tolerance)

    def _kv(self, sequence: int) -> Tensor:
        """[2, context, kv_heads, size], or with 1 for 2 if it is latent."""
        shared = self.case.shared_blocks * self.case.block_size
        start = 16 * sequence
        own = self._stream[:, start + shared : start + self.case.context]
        return torch.cat([self._stream[:, :shared], own], 1)

    def _apart(self, kv: Tensor) -> tuple[Tensor, Tensor]:
        return kv[0], kv[-1][..., : self._rank]
