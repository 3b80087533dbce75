"""A user's program, which uses only what the manual shows.

A change that breaks it breaks users' programs, and needs an upgrade step in the changelog. It
imports nothing from the tests, so it runs on any install: python manual_program.py MODEL
"""

import contextlib
import io
import json
import math
import os
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import torch

import hpu_attn
from hpu_attn import (
    CacheLayout,
    KVCache,
    PagedAttention,
    merge_state,
    store_kv_block,
    store_kv_block_metadata,
)
from hpu_attn.compat import flat_pa, flat_pa_mla

TABLES = [[2, 0], [3]]
LENGTHS = [6, 3]
SLOTS = [8, 9, 10, 11, 0, 1, 12, 13, 14]
FLAGS = {
    "generate": "--model --dtype --max-tokens --temperature --seed --max-model-len "
    "--kv-cache-dtype --json --device --graphs --kv-pool",
    "serve": "--device --graphs --kv-pool",
    "doctor": "--json --device --recipe",
    "buckets": "--max-num-seqs --max-model-len --max-num-batched-tokens --num-blocks --block-size "
    "--num-speculative-tokens --no-prefix-caching --decode-graphs --prompt-graphs --profile --json "
    "--recording --output --model --concurrency --prefix-len --prefixes --prompt-len --output-len",
    "bench": "--device --threads --repeats --quick --generation --model --output --plots "
    "--estimate --load --compare --drift --tensor-parallel-size --dtype --kv-cache-dtype "
    "--block-size --batch-sizes --contexts",
    "calibrate": "--output --dtype --device --threads --repeats --quick",
    "cost": "--max-num-seqs",
    "plan": "--profile --json --memory-gib --contexts --batch-sizes --plot",
    "pool": "--model --remove --json",
    "report": "--output",
    "traffic": "--profile --fit --drafts --json",
}
VARIABLES = """HPU_ATTN_DEVICE HPU_ATTN_PROFILE HPU_ATTN_KERNEL HPU_ATTN_GRAPHS HPU_ATTN_DROP_IN
    HPU_ATTN_DECODE_GRAPHS HPU_ATTN_PROMPT_GRAPHS VLLM_T_COMPILE_REGIONAL_COMPILATION
    VLLM_CONTIGUOUS_PA VLLM_DEFRAG VLLM_DEFRAG_THRESHOLD VLLM_SKIP_WARMUP VLLM_FULL_WARMUP
    VLLM_GRAPH_RESERVED_MEM VLLM_ENABLE_BUCKETING VLLM_BUCKETING_STRATEGY
    VLLM_EXPONENTIAL_BUCKETING VLLM_BUCKETING_FROM_FILE VLLM_FP32_SOFTMAX HPU_ATTN_EXACT_LOGITS
    HPU_ATTN_CPU_BUILD HPU_ATTN_ALLOW_UNVERIFIED_MODEL HPU_ATTN_RECORD_STEPS
    VLLM_HPU_FORCE_CHANNEL_FP8"""
NUMBER = (int, float)


def tensors():
    """A query for each sequence, and the keys and values of both: 4 heads on 2, of size 8."""
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(n, h, 8, generator=generator) for n, h in ((2, 4), (9, 2), (9, 2)))


def dense(query, key, value, scale=8**-0.5, window=9, slopes=0.0, cap=None, sinks=-math.inf):
    """Each sequence's last token, in float64."""
    results = []
    for q, k, v in zip(query.double(), key.split(LENGTHS), value.split(LENGTHS), strict=True):
        k, v = (x[-window:].double().repeat_interleave(2, 1) for x in (k, v))
        logits = torch.einsum("hd,thd->ht", q, k) * scale
        logits = cap * torch.tanh(logits / cap) if cap else logits
        logits = logits + torch.as_tensor(slopes).view(-1, 1) * torch.arange(1 - len(k), 1)
        logits = torch.cat([logits, torch.as_tensor(sinks).expand(4)[:, None]], 1)
        results.append(torch.einsum("ht,thd->hd", logits.softmax(1)[:, :-1], v))
    return torch.stack(results).float()


def attend():
    query, key, value = tensors()
    layout = CacheLayout(4, 4, 2, 8, torch.float32, "cpu")
    cache = KVCache(layout)
    cache.write(key=key, value=value, slot_mapping=SLOTS)
    cache.write(key[:1], value[:1], torch.tensor([-1]))
    slopes, sinks = torch.tensor([0.5, 0.25, 0.1, 0.0]), torch.tensor([0.0, 1.0, -1.0, 2.0])
    attention = PagedAttention(
        layout,
        num_heads=4,
        scale=0.3,
        sliding_window=5,
        alibi_slopes=slopes,
        logit_softcap=2.0,
        sinks=sinks,
        profile="gaudi3",
        kernel="portable",
    )
    plan = attention.plan(block_tables=TABLES, seq_lens=LENGTHS, query_lens=None)
    expected = dense(query, key, value, 0.3, 5, slopes, 2.0, sinks)
    torch.testing.assert_close(attention.run(query=query, cache=cache, plan=plan), expected)
    assert plan.path in ("gather", "contiguous")
    assert plan.reason.strip()
    assert plan.blocks_read >= 3

    attention = PagedAttention(layout, 4)
    mixed = attention.plan(torch.tensor([[2, 0], [3, 99]]), torch.tensor(LENGTHS), [2, 1])
    result = attention.run(query[[0, 0, 1]], cache, mixed)
    torch.testing.assert_close(result[1:], dense(query, key, value))
    try:
        attention.plan([[0]], [5])
    except ValueError:
        return
    raise AssertionError("Five tokens in one block of four were not refused.")


def warm_up_an_fp8_cache():
    query, key, value = (x.bfloat16() for x in tensors())
    layout = CacheLayout(
        num_blocks=4, block_size=4, num_kv_heads=2, head_size=8, dtype=torch.float8_e4m3fn
    )
    cache = KVCache(layout, key_scale=0.5, value_scale=2.0, profile="gaudi2")
    cache.write(key, value, SLOTS)
    attention = PagedAttention(layout, 4)
    summary = attention.warm_up(
        [cache], max_num_seqs=2, max_model_len=8, max_num_batched_tokens=2, graphs=False
    )
    assert summary.warmed > 0
    assert (summary.captured, summary.graph_bytes) == (0, 0)
    assert summary.seconds >= 0
    result = attention.run(query, cache, attention.plan(TABLES, LENGTHS))
    torch.testing.assert_close(result.float(), dense(query, key, value), atol=0.2, rtol=0)
    assert attention.late_compilations == 0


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


def write_groups():
    names = ("group_len", "group_key_idx", "group_key_cache_idx")
    groups = {name: torch.ones(6, dtype=torch.int32) for name in names}
    store_kv_block_metadata(slot_mapping=torch.tensor([6, 7, 8, 9, -1, 10]), **groups, block_size=4)
    assert [x[:4].tolist() for x in groups.values()] == [[2, 2, 1, 0], [0, 2, 5, 0], [6, 8, 10, 0]]
    cache = torch.zeros(3, 4, 1)
    store_kv_block(key_in=torch.arange(1.0, 7)[:, None], key_cache_in=cache, **groups, block_size=4)
    assert cache.flatten().tolist() == [0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 6, 0]


def call_flat_pa():
    query, key, value = tensors()
    caches = torch.zeros(2, 16, 2, 8)
    caches[:, SLOTS] = torch.stack([key, value])
    owners, used = torch.tensor([0, 0, 1]), torch.tensor([4, 2, 3])
    common = {
        "block_list": torch.tensor([2, 0, 3]),
        "block_mapping": torch.eye(2)[owners],
        "block_bias": torch.where(torch.arange(4) < used[:, None], 0, -math.inf),
        "block_groups": owners,
        "scale": 8**-0.5,
        "matmul_qk_op": torch.matmul,
        "matmul_av_op": torch.matmul,
        "keys_fetch_func": lambda cache, blocks: cache.index_select(0, blocks),
        "values_fetch_func": lambda cache, blocks: cache.index_select(0, blocks),
    }
    in_blocks = caches.view(2, 4, 4, 2, 8)
    result = flat_pa(
        query=query,
        key_cache=in_blocks[0],
        value_cache=in_blocks[1],
        block_scales=torch.tensor([0.5, 0.5, 1]),
        **common,
    )
    torch.testing.assert_close(result, dense(query, key, value))
    result = flat_pa(
        query=query.view(2, 1, 32),
        key_cache=caches[0],
        value_cache=caches[1],
        block_size=4,
        batch2block_matmul_op=torch.matmul,
        block2batch_matmul_op=torch.matmul,
        position_bias=None,
        sinks=torch.ones(4),
        k_scales=None,
        v_scales=None,
        **common,
    )
    torch.testing.assert_close(result, dense(query, key, value, sinks=1.0))


def command(*words):
    """What `hpu-attn` prints, run in this process."""
    main = next(iter(entry_points(group="console_scripts", name="hpu-attn"))).load()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main([str(word) for word in words])
        except SystemExit as end:
            status = end.code
    assert status == 0, (words, output.getvalue())
    return output.getvalue()


def check_fields(value, shape, where="the result"):
    """`value` has every field of `shape`, with that type. It may have more."""
    if isinstance(shape, dict):
        for key, part in shape.items():
            assert key in value, f"{where} has no {key}"
            check_fields(value[key], part, key)
    elif isinstance(shape, list):
        assert value, f"{where} is empty"
        for item in value:
            check_fields(item, shape[0], where)
    else:
        assert isinstance(value, shape), f"{where} is {value!r}"


def fields(names, kind):
    return dict.fromkeys(names.split(), kind)


def find_every_flag():
    assert command("--version").startswith("hpu-attn ")
    for name, flags in FLAGS.items():
        offered = command(name, "--help").replace(",", " ").split()
        assert not set(flags.split()) - set(offered), name


def read_doctor():
    figures = "block_size decode_graphs prompt_graphs seconds_per_graph hysteresis fp8_max "
    figures += "gathered_block_cost sliced_block_cost bandwidth_gb_s"
    shape = {
        "ok": bool,
        "versions": fields("python hpu-attn torch", str)
        | fields("vllm habana-torch-plugin vllm-gaudi vllm-hpu-extension", (str, type(None))),
        "device": fields("type graph_backend", str)
        | fields("free_bytes total_bytes", int)
        | {"fused_kernel_built": bool},
        "profile": {"name": str, "memory_gb": object}
        | fields(figures, NUMBER)
        | {"provenance": fields(figures, fields("basis source", str))},
        "settings": fields(VARIABLES, {"value": object, "source": str}),
        "drop_in": {"enabled": bool},
        "notes": list,
        "checks": [{"name": str, "ok": bool, "detail": str}],
    }
    check_fields(json.loads(command("doctor", "--json", "--device", "cpu")), shape)


def read_buckets():
    flags = "--max-num-seqs 4 --max-model-len 64 --max-num-batched-tokens 32 --num-blocks 16 "
    flags += "--block-size 16 --num-speculative-tokens 1 --no-prefix-caching --decode-graphs 6 "
    flags += "--prompt-graphs 3 --profile gaudi3 --json"
    result = json.loads(command("buckets", *flags.split()))
    kinds = "contiguous gather prompt"
    limits = "max_num_seqs max_model_len max_num_batched_tokens num_blocks block_size"
    shape = {
        "profile": str,
        "limits": fields(f"{limits} tokens_per_decode shared_blocks", int),
        **fields("decode_graphs prompt_graphs estimated_warm_up_seconds", NUMBER),
        "padding": fields("decode prompt", fields("tokens blocks", NUMBER)),
        "buckets": fields(kinds, [fields("tokens sliced gathered", int)]),
    }
    check_fields(result, shape)
    assert 0 < result["decode_graphs"] <= 6
    assert result["limits"]["tokens_per_decode"] == 2


def read_buckets_with_flags_as_vllm_spells_them():
    limits = "--max_num_seqs 2 --max_model_len 128 --num_blocks 4 --json"
    shape = {
        "buckets": {"gather": [fields("rows queries shared", int)]},
    }
    check_fields(json.loads(command("buckets", *limits.split())), shape)


def save_and_load_a_benchmark():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        command("bench", "writes", "--device", "cpu", "--quick", "--repeats", 1, "--output", file)
        row = {"case": dict, "ms": dict, "figures": dict}
        shape = {"format_version": int, "estimated": bool, "suites": {"writes": [row]}}
        shape |= fields("label created", str) | fields("versions hardware", dict)
        check_fields(json.loads(file.read_text()), shape)
        assert "writes" in command("bench", "--load", file)


def generate(model):
    flags = "--dtype float32 --max-tokens 3 --temperature 0.5 --seed 1 --max-model-len 32 "
    flags += "--kv-cache-dtype auto --device cpu --json"
    with tempfile.TemporaryDirectory() as pool:
        output = command("generate", "Once", "--model", model, "--kv-pool", pool, *flags.split())
        verified = json.loads(command("pool", "verify", pool, "--json"))
    check_fields(verified, fields("format entries bytes damaged", int) | {"spaces": list})
    shape = {
        **fields("model device profile kernel reason path", str),
        "outputs": [{"prompt": str, "text": str, "token_ids": [int]}],
        "graphs": object,
        "steps": fields("gather contiguous", int),
        "late_compilations": int,
        "tokens_per_second": NUMBER,
        "kv_pool": fields("lookups hit_blocks loaded_bytes saved_bytes", NUMBER),
    }
    check_fields(json.loads(output), shape)


WITHOUT_A_MODEL = [
    attend,
    warm_up_an_fp8_cache,
    merge_two_parts_of_forked_sequences,
    attend_to_latents,
    write_groups,
    call_flat_pa,
    find_every_flag,
    read_doctor,
    read_buckets,
    read_buckets_with_flags_as_vllm_spells_them,
    save_and_load_a_benchmark,
]

if __name__ == "__main__":
    for part in WITHOUT_A_MODEL:
        part()
    generate(sys.argv[1])
    print(f"It passes on {os.path.dirname(hpu_attn.__file__)}")
