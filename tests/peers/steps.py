"""Drives vllm-gaudi's own runner, bucketing and defragmenter over steps, without a model."""

from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.tools.bench.harness import flags
from hpu_attn.tools.bench.peer import configured
from hpu_attn.tools.bench.traffic.peer_steps import PromptPass


@contextmanager
def runner_with(limits, peer_flags):
    """Give its runner, with only the attributes that decide the passes of a step."""
    module = import_module("vllm_gaudi.v1.worker.hpu_model_runner")
    merged = peer_flags.merged_prefill
    with flags(VLLM_MERGED_PREFILL=str(merged)), configured(peer_flags.contiguous):
        buckets = import_module("vllm_gaudi.extension.bucketing.common").HPUBucketingManager()
        buckets.initialize(
            max_num_seqs=limits.max_num_seqs,
            max_num_prefill_seqs=limits.max_num_seqs if merged else 1,
            block_size=limits.block_size,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            max_model_len=limits.max_model_len,
        )
        buckets.num_hpu_blocks = limits.num_blocks
        buckets.generate_decode_buckets()
        buckets.generate_prompt_buckets()
        runner = object.__new__(module.HPUModelRunner)
        vars(runner).update(
            bucketing_manager=buckets,
            use_merged_prefill=merged,
            use_contiguous_pa=peer_flags.contiguous,
            max_prefill_batch_size=1,
            max_num_tokens=limits.max_num_batched_tokens,
            attn_block_size=limits.block_size,
            block_size=limits.block_size,
            num_mamba_like_layers=0,
            use_async_scheduling=False,
            use_structured_output=False,
            defragmenter=None,
            get_dp_padding=lambda _: 0,
            _PAD_BLOCK_ID=limits.num_blocks,
            model_config=SimpleNamespace(dtype=torch.bfloat16),
        )
        yield runner


def decode_pass(runner, batch):
    """The shape of the pass that the batch's decodes take. They come first in it."""
    tables = _tables(batch)[: np.count_nonzero(batch.query_lens == 1)]
    if not tables:
        return None
    rows = runner.bucketing_manager.find_decode_bucket(len(tables), sum(map(len, tables)))[0]
    blocks, _, _ = runner.get_habana_paged_attn_buffers(tables, [[0]] * len(tables), rows)
    if runner.use_contiguous_pa:
        return DecodeShape(rows, sliced=len(blocks), gathered=0)
    return DecodeShape(rows, sliced=0, gathered=len(blocks))


def prompt_passes(runner, batch):
    tables = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, _tables(batch))), True)
    count = len(tables)
    runner.input_batch = SimpleNamespace(
        req_ids=list(range(count)),
        block_table=[SimpleNamespace(get_cpu_tensor=lambda: tables)],
        num_computed_tokens_cpu=batch.context_lens,
        num_prompt_tokens=batch.seq_lens,
        token_ids_cpu=np.zeros((count, batch.seq_lens.max()), np.int32),
    )
    num_decodes = np.count_nonzero(batch.query_lens == 1)
    groups, _ = runner._extract_prefill_batch_contents(
        count - num_decodes, num_decodes, batch.query_lens
    )
    passes = []
    for group in groups:
        if group.req_ids:
            contexts = [ceil_div(int(length), batch.block_size) for length in group.context_lens]
            rows, queries, blocks = runner._get_prompt_bucketing_fn()(
                group.get_num_tokens(), contexts
            )
            passes.append(PromptPass(group.req_ids, rows * queries, blocks))
    return passes


class Defragmenter:
    """It has the interface of ours. Each block is a request of its own."""

    def __init__(self):
        module = import_module("vllm_gaudi.extension.defragmentation")
        with (
            configured(contiguous=True),
            flags(VLLM_DEFRAG_WITH_GRAPHS="false"),
            patch.object(module, "CacheSwapUtils"),
        ):
            self._theirs = module.OnlineDefragmenter([(torch.empty(0), torch.empty(0))], 128)
        self._held = set()

    def arrange(self, blocks_in_use):
        in_use = set(blocks_in_use.tolist())
        added = {block: [block] for block in in_use - self._held}
        self._theirs.update_state(added, self._held - in_use)
        self._held = in_use
        with patch.object(self._theirs, "_swap") as swap:
            self._theirs.defragment()
        return swap.call_args.args[1] if swap.called else 0

    def physical(self, blocks):
        return [self._theirs.resolve(block) for block in blocks.tolist()]


@contextmanager
def fused_softmax():
    """Turn on the two operators of a Gaudi 3, for shapes only. The double has the second."""
    library = torch.library.Library("hpu", "FRAGMENT")
    library.define(
        "block_softmax(Tensor x, Tensor bias, Tensor groups) -> (Tensor, Tensor, Tensor)"
    )

    def softmax(logits, bias, groups):
        by_head = (*logits.shape[:-1], 1)
        return torch.empty_like(logits), logits.new_empty(by_head), logits.new_empty(by_head)

    library.impl("block_softmax", softmax, "Meta")
    with (
        flags(VLLM_FUSED_BLOCK_SOFTMAX="true"),
        patch("hpu_attn.tools.bench.peer.configured", partial(configured, fused_softmax=True)),
        patch.dict("hpu_attn.cost.operators.DTYPES", block_softmax=()),
    ):
        yield


def _tables(batch):
    return [table.tolist() for table in np.split(batch.blocks, batch.table_starts[1:])]
