"""A user's program, written against what release 491769a added. It must never need a change.

It also runs in a checkout of that release, with this folder: python -m tests.released.second
"""

import json
import math

import torch

from hpu_attn import CacheLayout, KVCache, PagedAttention, merge_state
from hpu_attn.compat import flat_pa_mla
from tests.released.first import (
    LENGTHS,
    SLOTS,
    TABLES,
    check_fields,
    command,
    dense,
    fields,
    tensors,
)


def merge_two_parts_of_forked_sequences():
    query, key, value = tensors()
    layout = CacheLayout(4, 4, 2, 8, torch.float32)
    cache, attention = KVCache(layout), PagedAttention(layout, 4)
    cache.write(key, value, SLOTS)
    cache.copy_blocks(sources=[2], targets=[1])
    attention.warm_up(
        cache,
        max_num_seqs=2,
        max_model_len=8,
        max_num_batched_tokens=2,
        max_query_len=1,
        return_lse=True,
    )
    head = attention.plan_csr(
        indptr=[0, 1, 2], indices=[1, 3], last_page_len=[4, 3], qo_indptr=None
    )
    assert head.blocks_read == head.blocks_sliced + head.blocks_gathered
    out = torch.empty_like(query)
    _, s_a = attention.run(query, cache, head, out=out, return_lse=True)
    v_b, s_b = attention.run(query, cache, attention.plan([[0], []], [2, 0]), return_lse=True)
    merged, _ = merge_state(v_a=out, s_a=s_a, v_b=v_b, s_b=s_b)
    torch.testing.assert_close(merged, dense(query, key, value))


def attend_to_latents():
    query, key, _ = tensors()
    latents = key[:, :1]
    expected = dense(query, *[latents.expand(-1, 2, -1)] * 2, scale=0.3)[..., :6]
    layout = CacheLayout(4, 4, 1, 8, torch.float32, kv_lora_rank=6)
    cache, attention = KVCache(layout), PagedAttention(layout, 4, scale=0.3)
    cache.write(latents, None, SLOTS)
    result = attention.run(query, cache, attention.plan(TABLES, LENGTHS))
    torch.testing.assert_close(result, expected)

    stored, owners = torch.zeros(16, 1, 8), torch.tensor([0, 0, 1])
    stored[SLOTS] = latents
    result = flat_pa_mla(
        query=query,
        key_cache=stored,
        value_cache=None,
        block_list=torch.tensor([2, 0, 3]),
        block_mapping=torch.eye(2)[owners],
        block_bias=torch.where(torch.arange(4) < torch.tensor([[4], [2], [3]]), 0, -math.inf),
        block_groups=owners,
        block_size=4,
        scale=0.3,
        matmul_qk_op=torch.matmul,
        matmul_av_op=torch.matmul,
        batch2block_matmul_op=torch.matmul,
        block2batch_matmul_op=torch.matmul,
        keys_fetch_func=lambda cache, blocks: cache.index_select(0, blocks),
        values_fetch_func=None,
        kv_lora_rank=6,
    )
    torch.testing.assert_close(result, expected)


def read_the_new_commands_and_fields():
    assert command("--version").startswith("hpu-attn ")
    assert "--output" in command("report", "--help")
    assert "--max-num-seqs" in command("cost", "--help")
    limits = "--max_num_seqs 2 --max_model_len 128 --num_blocks 4 --json"
    slowdowns = "mean_slowdown worst_slowdown peer_mean_slowdown peer_worst_slowdown"
    shape = {
        "padding": {"gather": fields(slowdowns, (int, float))},
        "buckets": {"gather": [fields("rows queries shared", int)]},
    }
    check_fields(json.loads(command("buckets", *limits.split())), shape)


WITHOUT_A_MODEL = [
    merge_two_parts_of_forked_sequences,
    attend_to_latents,
    read_the_new_commands_and_fields,
]

if __name__ == "__main__":
    for part in WITHOUT_A_MODEL:
        part()
    print("It passes.")
