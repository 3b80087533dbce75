"""Paged attention: `plan` on the host once per step, `run` on the device once per layer."""

import logging
import math
from collections.abc import Sequence
from os import PathLike
from typing import Literal, overload

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.attention.cache.layout import FP8, CacheLayout, check_alike, check_tokens
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.graphs import AttentionGraphs
from hpu_attn.attention.kernels.arithmetic import arithmetic_for
from hpu_attn.attention.kernels.kernel import Kernel, Part, choose_kernel
from hpu_attn.attention.kernels.precision import precision_in_use
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.kernels.softmax import Attended, joined
from hpu_attn.attention.plan import Plan, upload_plan
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.shapes import Shape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.attention.planning.tables import read_block_tables, read_csr_tables, visible_batch
from hpu_attn.config.errors import InputError, positive_int
from hpu_attn.config.settings import Settings
from hpu_attn.device.graphs.graph_set import GraphSet, WarmUpSummary
from hpu_attn.device.registry import device_for, profile_for


class PagedAttention:
    """Causal attention over a `KVCache`, for decode, prefill and any mix of them.

    Args:
        scale: multiplies q.k; by default 1 / sqrt(head_size).
        sliding_window: a query sees the last so many positions, its own included.
        alibi_slopes: per head; adds slope * (key position - query position).
        logit_softcap: c in c * tanh(scaled logit / c), applied before ALiBi.
        sinks: per head, one more logit that has no value.
        profile: a name such as "gaudi3" or a file; by default HPU_ATTN_PROFILE or the device's.
        kernel: "portable" or "fused"; by default HPU_ATTN_KERNEL or the device's fastest.
    """

    def __init__(
        self,
        layout: CacheLayout,
        num_heads: int,
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        alibi_slopes: ArrayLike | None = None,
        logit_softcap: float | None = None,
        sinks: ArrayLike | None = None,
        profile: str | PathLike[str] | None = None,
        kernel: str | None = None,
    ) -> None:
        if not isinstance(layout, CacheLayout):
            raise InputError(f"layout must be a CacheLayout, not {type(layout).__name__}.")
        self.layout = layout
        self.num_heads = positive_int("num_heads", num_heads)
        if self.num_heads % layout.num_kv_heads:
            raise InputError(
                f"num_heads={num_heads} is not divisible by num_kv_heads={layout.num_kv_heads}."
            )
        self._settings = Settings.from_env()
        self._device = device_for(layout.device)
        self._profile = profile_for(self._device, self._settings, profile)
        if layout.dtype == FP8:
            fp8_max(self._profile)  # It refuses a device without FP8.
        if kernel is None:
            kernel = self._settings.kernel
        self.kernel = choose_kernel(kernel, self._device)
        if scale is None:
            scale = layout.head_size**-0.5
        self._scoring = Scoring.checked(
            self.num_heads,
            self._device.torch_device,
            scale=scale,
            sliding_window=sliding_window,
            alibi_slopes=alibi_slopes,
            logit_softcap=logit_softcap,
            sinks=sinks,
        )
        self._kernel = self._new_kernel(graphs=False)
        # Warm-up and masks are prepared for queries of this dtype.
        self._query_dtype = torch.bfloat16 if layout.dtype == FP8 else layout.dtype
        self._time = StepTime.of_attention(self._profile, self._kernel.size, layout.block_size)
        self._planner = Planner(self._time, self._settings.contiguous)
        self._warmed: AttentionGraphs | None = None
        self._buckets: frozenset[Shape] = frozenset()

    def plan(
        self, block_tables: ArrayLike, seq_lens: ArrayLike, query_lens: ArrayLike | None = None
    ) -> Plan:
        """Plan a step.

        `block_tables` is a list of lists, or a padded array or tensor. `seq_lens` include the
        queries, whose keys and values must be written before `run`. `query_lens` default to ones.
        """
        batch = read_block_tables(block_tables, seq_lens, query_lens, self.layout.block_size)
        return self._plan(batch)

    def plan_csr(
        self,
        indptr: ArrayLike,
        indices: ArrayLike,
        last_page_len: ArrayLike,
        qo_indptr: ArrayLike | None = None,
    ) -> Plan:
        """Plan a step from page tables in FlashInfer's CSR form.

        Sequence i has the blocks `indices[indptr[i]:indptr[i + 1]]`, `last_page_len[i]` tokens in
        the last of them, and `qo_indptr[i + 1] - qo_indptr[i]` queries, by default one.
        """
        batch = read_csr_tables(indptr, indices, last_page_len, qo_indptr, self.layout.block_size)
        return self._plan(batch)

    @overload
    def run(
        self,
        query: Tensor,
        cache: KVCache,
        plan: Plan,
        *,
        out: Tensor | None = None,
        return_lse: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def run(
        self,
        query: Tensor,
        cache: KVCache,
        plan: Plan,
        *,
        out: Tensor | None = None,
        return_lse: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...

    def run(
        self,
        query: Tensor,
        cache: KVCache,
        plan: Plan,
        *,
        out: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend with `query`, which is [tokens, heads, head_size] with the sequences end to end.

        The result has the same shape, but `kv_lora_rank` for `head_size` over a latent cache. It
        goes into `out`, if that is given. With `return_lse` the result is a pair, whose second is
        each query's log-sum-exp: [tokens, heads], float32.
        """
        self._check(query, cache, plan, out)
        if query.requires_grad:
            query = query.detach()
        if plan._padding is None and len(plan._parts) == 1:
            output, lse = self._run_part(query, cache, plan._parts[0], return_lse, out)
        else:
            output, lse = self._run_parts(query, cache, plan, return_lse)
        if out is not None and output is not out:
            output = out.copy_(output)
        if not return_lse:
            return output
        assert lse is not None
        return output, lse

    def warm_up(
        self,
        caches: KVCache | Sequence[KVCache],
        *,
        max_num_seqs: int,
        max_model_len: int,
        max_num_batched_tokens: int = 2048,
        graphs: bool | None = None,
        max_query_len: int | None = None,
        return_lse: bool = False,
    ) -> WarmUpSummary:
        """Compile every shape within these limits, for each of `caches`, which stay unchanged.

        Later plans are padded to those shapes. `graphs` says whether to capture them; by default
        HPU_ATTN_GRAPHS decides, or else the device. An FP8 cache is warmed for bfloat16 queries.
        `max_query_len` is the most queries of a sequence that decodes: one, and its drafts.
        `return_lse` prepares for that argument of `run` with whole prompts too.
        """
        caches = list(caches) if isinstance(caches, Sequence) else [caches]
        for cache in caches:
            self._check_cache(cache)
        settings = self._settings
        tokens_per_decode = 1
        if max_query_len is not None:
            tokens_per_decode = positive_int("max_query_len", max_query_len)
        limits = Limits(
            max_num_seqs=max_num_seqs,
            max_model_len=max_model_len,
            max_num_batched_tokens=max_num_batched_tokens,
            num_blocks=self.layout.num_blocks,
            block_size=self.layout.block_size,
            tokens_per_decode=tokens_per_decode,
            undeclared_drafts=max_query_len is None,
        )
        capture = settings.captures(self._device.graphs.by_default, graphs)
        buckets = design_buckets(limits, settings, self._time)
        for notice in settings.notices():
            logging.getLogger(__name__).warning(notice)
        if settings.bucketing is False:
            return WarmUpSummary(warmed=0, captured=0, seconds=0.0, graph_bytes=0)

        # Of each kind, the largest come first.
        shapes = [*reversed(buckets.decode_parts), *reversed(buckets.prompt_parts)]
        max_tokens = max(shape.tokens for shape in shapes)
        kernel = self._new_kernel(capture)
        graph_set = GraphSet(self._device, settings, capture)
        warmed = AttentionGraphs(graph_set, kernel, max_tokens, return_lse)
        budget = int(self._device.memory.state().free * settings.graph_reserved_mem)
        summary = graph_set.warm_up(warmed.graphs_for(shapes, caches, self._query_dtype), budget)

        # Nothing changes before this point, so a failed warm-up leaves the object as it was.
        self._kernel = kernel
        self._planner = Planner(self._time, settings.contiguous, buckets)
        self._warmed = warmed
        self._buckets = frozenset(shapes)
        return summary

    @property
    def late_compilations(self) -> int:
        """How often something was compiled after `warm_up`."""
        return self._warmed.graphs.late_compilations if self._warmed else 0

    def _new_kernel(self, graphs: bool) -> Kernel:
        level = precision_in_use(self._device, self._settings.precision(), graphs)
        arithmetic = arithmetic_for(self._device, level)
        return Kernel(self.kernel, self.layout, self.num_heads, self._scoring, arithmetic)

    def _plan(self, batch: Batch) -> Plan:
        window = self._scoring.window
        step = self._planner.plan(visible_batch(batch, self.layout.num_blocks, window))
        plan = upload_plan(step, batch, self.layout, window)
        for part in plan._parts:  # Each part keeps its masks, so that no layer has to build them.
            self._kernel.masks(part, self._query_dtype)
        return plan

    def _run_parts(self, query: Tensor, cache: KVCache, plan: Plan, with_lse: bool) -> Attended:
        padding = plan._padding
        if padding is not None:
            query = query.index_select(0, padding.pad)
        results = []
        start = 0
        for part in plan._parts:
            stop = start + part.shape.tokens
            results.append(self._run_part(query[start:stop], cache, part, with_lse, out=None))
            start = stop
        if plan._has_empty_sequences:
            results.append(self._result_without_keys(query, num_tokens=1))
        elif not results:
            results.append(self._result_without_keys(query, num_tokens=0))

        def in_callers_order(pieces: list[Tensor]) -> Tensor:
            if padding is None:
                return joined(pieces)
            return joined(pieces).index_select(0, padding.unpad)

        lse = None
        if with_lse:
            lse = in_callers_order([result.lse for result in results if result.lse is not None])
        return Attended(in_callers_order([result.output for result in results]), lse)

    def _result_without_keys(self, query: Tensor, num_tokens: int) -> Attended:
        lse = query.new_full((num_tokens, self.num_heads), -math.inf, dtype=torch.float32)
        output = query.new_zeros(num_tokens, self.num_heads, self.layout.value_size)
        if self._scoring.sinks is not None:
            lse = torch.maximum(lse, self._scoring.sinks)
        return Attended(output, lse)

    def _run_part(
        self, query: Tensor, cache: KVCache, part: Part, with_lse: bool, out: Tensor | None
    ) -> Attended:
        if self._warmed and part.shape in self._buckets:
            return self._warmed.run(query, cache, part, with_lse, out)
        padding = part.shape.tokens - query.shape[0]
        if not padding:
            return self._kernel.attend(query, cache, part, with_lse)
        # The last row is short, or the plan comes from another layer, which was warmed up.
        query = torch.cat([query, query.new_zeros(padding, *query.shape[1:])])
        output, lse = self._kernel.attend(query, cache, part, with_lse)
        if lse is not None:
            lse = lse[:-padding]
        return Attended(output[:-padding], lse)

    def _check_cache(self, cache: KVCache) -> None:
        if not isinstance(cache, KVCache):
            raise InputError(f"cache must be a KVCache, not {type(cache).__name__}.")
        if not _is_same(cache.layout, self.layout):
            raise InputError(f"The cache has another layout: {cache.layout}, not {self.layout}.")

    def _check(self, query: Tensor, cache: KVCache, plan: Plan, out: Tensor | None) -> None:
        self._check_cache(cache)
        if not isinstance(plan, Plan):
            raise InputError(f"plan must come from PagedAttention.plan, not {type(plan).__name__}.")
        if not _is_same(plan._layout, self.layout):
            raise InputError(
                f"The plan was made for another layout: {plan._layout}, not {self.layout}."
            )
        window = self._scoring.window
        if plan._window is not None and (window is None or window > plan._window):
            raise InputError(
                f"The plan was made for sliding_window={plan._window}, so it lacks blocks that "
                f"sliding_window={window} needs. Plan with the widest window."
            )
        check_tokens("query", query, self.num_heads, self.layout)
        if query.shape[0] != plan._num_tokens:
            raise InputError(f"query has {len(query)} tokens but the plan has {plan._num_tokens}.")
        if out is not None:
            check_alike("out", out, "the result", query[..., : self.layout.value_size])


def _is_same(layout: CacheLayout, other: CacheLayout) -> bool:
    return layout is other or layout == other  # Comparing the fields takes a microsecond.
