"""The public API: its input forms, its choice of path, and its errors."""

import logging
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_attn import CacheLayout, KVCache, PagedAttention, native
from hpu_attn.attention.kernels import kernel as kernels
from tests.scenes import Scene

LAYOUT = CacheLayout(8, 4, 2, 16, torch.float32)
COMPACT = np.arange(64).reshape(8, 8), [32] * 8
FRAGMENTED = np.arange(64).reshape(8, 8) * 7, [32] * 8


def attention_for(profile=None):
    return PagedAttention(replace(LAYOUT, num_blocks=512), 4, profile=profile)


def test_importing_needs_neither_torch_nor_vllm():
    check = "import sys, hpu_attn.cli.main; assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: [np.array(row) for row in rows],
        lambda rows: [torch.tensor(row) for row in rows],
        lambda rows: np.array(rows, np.int32),
        lambda rows: np.asfortranarray(rows),
        torch.tensor,
    ],
)
def test_tables_come_in_any_form_and_their_padding_is_ignored(path, form):
    scene = Scene([13, 2, 7], [1, 2, 1])
    padded = [(table + [-1, 10**6, -7] * 2)[:6] for table in scene.tables]
    attention, cache = scene.attention(), scene.fill(KVCache(scene.layout()))
    plan = attention.plan(form(padded), torch.tensor(scene.seq_lens), np.array(scene.query_lens))
    scene.check(attention.run(torch.cat(scene.queries), cache, plan))


def test_a_plan_does_not_change_with_the_table_that_it_came_from(path):
    scene = Scene([8, 8])
    attention, table = scene.attention(), np.array(scene.tables)
    plan = attention.plan(table, scene.seq_lens)
    table[:] = 0
    scene.check(attention.run(torch.cat(scene.queries), scene.fill(KVCache(scene.layout())), plan))


def test_a_wider_plan_serves_a_windowed_layer(kernel, path):
    scene = Scene([30, 21], [1, 9], options={"sliding_window": 5})
    plan = PagedAttention(scene.layout(), scene.heads).plan(scene.tables, [30, 21], [1, 9])
    cache = scene.fill(KVCache(scene.layout()))
    scene.check(scene.attention(kernel).run(torch.cat(scene.queries), cache, plan))


@pytest.mark.slow
def test_write_and_run_compile_whole_and_serve_another_plan(kernel, path):
    first, second = Scene([9, 6, 7], [1, 6, 2]), Scene([11, 6, 8], [1, 6, 2])
    attention, cache = first.attention(kernel), KVCache(first.layout())

    def step(key, value, slots, query, plan):
        cache.write(key, value, slots)
        return attention.run(query, cache, plan)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=False)
    for scene in (first, second):
        plan = attention.plan(scene.tables, scene.seq_lens, scene.query_lens)
        slots = torch.cat([scene.slots(i) for i in range(3)])
        key, value, query = map(torch.cat, (scene.keys, scene.values, scene.queries))
        scene.check(compiled(key, value, slots, query, plan))


def test_the_portable_program_runs_on_the_meta_device(path):
    scene = Scene([9, 6, 30], [1, 6, 1], shared_blocks=1)
    cache = scene.fill(KVCache(scene.layout("meta")))
    assert scene.run(scene.attention(device="meta"), cache).shape == (8, 4, 16)


@pytest.mark.parametrize("tables", [[], np.zeros((0, 4), int), torch.tensor([])])
def test_an_empty_batch_gives_an_empty_result(kernel, path, tables):
    attention, cache = PagedAttention(LAYOUT, 4, kernel=kernel), KVCache(LAYOUT)
    cache.write(torch.zeros(0, 2, 16), torch.zeros(0, 2, 16), torch.tensor([]))
    plan = attention.plan(tables, [])
    assert attention.run(torch.zeros(0, 4, 16), cache, plan).shape == (0, 4, 16)
    assert plan.blocks_read == 0


@pytest.mark.parametrize(
    ("profile", "batch", "expected"),
    [
        ("gaudi3", COMPACT, "contiguous"),
        ("gaudi2", COMPACT, "contiguous"),
        ("gaudi3", FRAGMENTED, "gather"),
        ("gaudi2", FRAGMENTED, "gather"),
    ],
)
def test_the_profile_picks_the_path(monkeypatch, profile, batch, expected):
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", " Auto ")
    plan = attention_for(profile).plan(*batch)
    assert (plan.path, plan.blocks_read) == (expected, 64)
    assert profile in plan.reason
    assert f"{expected} is chosen" in plan.reason


def test_the_flag_outranks_the_profile_and_is_read_when_the_object_is_built(monkeypatch):
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", "YES")
    attention = attention_for("gaudi2")
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", "0")
    plan = attention.plan(*FRAGMENTED)
    assert (plan.path, plan.blocks_read) == ("contiguous", 63 * 7 + 1)
    assert "VLLM_CONTIGUOUS_PA=true" in plan.reason
    assert attention_for("gaudi3").plan(*COMPACT).path == "gather"


def test_the_argument_outranks_the_profile_flag(monkeypatch):
    monkeypatch.setenv("HPU_ATTN_PROFILE", "Gaudi3")
    assert "gaudi3" in attention_for().plan(*COMPACT).reason
    assert "gaudi1" in attention_for("gaudi1").plan(*COMPACT).reason


def test_a_near_tie_keeps_the_last_path():
    def reaching(span):  # Gather costs 64 * 1.3 = 83.2.
        return np.append(np.arange(63), span - 1).reshape(8, 8), [32] * 8

    attention = attention_for("gaudi3")
    paths = [attention.plan(*reaching(span)).path[0] for span in (70, 85, 87, 82, 80)]
    assert paths == list("ccggc")


class CacheReads(TorchDispatchMode):
    """Counts the elements that operators other than views and matmuls take out of a cache."""

    def __init__(self, cache):
        super().__init__()
        self.storages = {x.untyped_storage().data_ptr() for x in (cache.key, cache.value)}
        self.copied = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        reads = any(x.untyped_storage().data_ptr() in self.storages for x in tensors)
        if reads and not func.is_view and func is not torch.ops.aten.bmm.default:
            self.copied += result.numel()
        return result


def test_the_span_is_never_copied_and_only_further_readers_gather(path):
    scene = Scene([16, 16, 9], shared_blocks=1)
    cache = scene.fill(KVCache(scene.layout()))
    with CacheReads(cache) as reads:
        output = scene.run(scene.attention("portable"), cache)
    scene.check(output)
    blocks = {"contiguous": 2, "gather": 11}[path]
    assert reads.copied == 2 * blocks * cache.layout.block_elements


def test_without_a_build_the_portable_kernel_runs_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(native, "library", lambda: None)
    kernels._warn_once_of_missing_build.cache_clear()
    scene = Scene([9, 5], [1, 5])
    with caplog.at_level(logging.WARNING):
        scene.check(scene.output())
    assert "portable kernel" in caplog.text
    with pytest.raises(ValueError, match="not built"):
        scene.attention("fused")


def test_the_fused_kernel_is_the_default_on_the_cpu():
    assert PagedAttention(LAYOUT, 4).kernel == "fused"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 8]], [5]), "Sequence 0 uses block id 8, out of range for a cache of 8"),
        (([[1], [2, -1]], [1, 5]), "Sequence 1 uses block id -1"),
        (([[1], [2]], [4, 5]), "Sequence 1 has 5 tokens but its block table holds 1 blocks of 4"),
        ((np.ones((1, 2), int), [9]), "9 tokens but its block table holds 2 blocks"),
        (([[1]], [2**63 - 1]), "table holds 1 blocks"),
        (([[1]], [1, 1]), "1 rows but seq_lens has 2"),
        (([[1]], [-1]), "length -1"),
        (([[1]], [2], [3]), "length 2 and query length 3"),
        (([[1]], [2], [-1]), "query length -1"),
        (([[1]], [2], [1, 1]), "query_lens has 2 entries"),
        (([[1.5]], [2]), "must hold integers.*1.5"),
        (([[1]], [2.5]), "seq_lens must hold integers"),
        (([[10**30]], [2]), "must hold integers"),
        (([1, 2], [1, 1]), "one list of block ids per sequence"),
        ((None, [1]), "not None"),
        ((np.arange(2), [1, 1]), r"shape \(2,\)"),
    ],
)
def test_a_bad_batch_is_named(path, arguments, message):
    with pytest.raises(ValueError, match=message):
        PagedAttention(LAYOUT, 4).plan(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, "num_heads=3 is not divisible by num_kv_heads=2"),
        ({"num_heads": 0}, "num_heads=0"),
        ({"scale": float("nan")}, "scale=nan"),
        ({"sliding_window": 0}, "sliding_window=0"),
        ({"sliding_window": 2.5}, "sliding_window=2.5"),
        ({"logit_softcap": -1}, "logit_softcap=-1"),
        ({"alibi_slopes": [1, 2]}, r"alibi_slopes has shape \[2\] but there are 4 heads"),
        ({"sinks": [0, 0, float("nan"), 0]}, r"sinks\[2\]=nan"),
        ({"sinks": "abcd"}, "one number per head"),
        ({"kernel": "fast"}, "kernel='fast'"),
        ({"profile": "gaudi4"}, "'gaudi4' is not one of cpu, gaudi1"),
        ({"layout": "big"}, "must be a CacheLayout"),
        ({"layout": replace(LAYOUT, device="meta"), "kernel": "fused"}, "not on meta"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        PagedAttention(**{"layout": LAYOUT, "num_heads": 4} | options)


def plan_of(layout=LAYOUT, **options):
    return PagedAttention(layout, 4, **options).plan([[1]], [3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.zeros(2, 4, 16)}, "query has 2 tokens but the plan has 1"),
        ({"query": torch.zeros(1, 64)}, r"shape \[1, 64\] but must be \[tokens, 4, 16\]"),
        ({"query": torch.zeros(1, 4, 16).half()}, "dtype torch.float16"),
        ({"query": torch.zeros(1, 4, 16, device="meta")}, "device meta"),
        ({"cache": KVCache(replace(LAYOUT, num_blocks=2))}, "cache has another layout"),
        ({"plan": plan_of(replace(LAYOUT, block_size=8))}, "another layout.*block_size=8"),
        ({"plan": plan_of(sliding_window=2)}, "sliding_window=2"),
        ({"plan": None}, "not NoneType"),
    ],
)
def test_a_mismatched_run_is_named(kernel, changes, message):
    arguments = {"query": torch.zeros(1, 4, 16), "cache": KVCache(LAYOUT), "plan": plan_of()}
    with pytest.raises(ValueError, match=message):
        PagedAttention(LAYOUT, 4, kernel=kernel).run(**arguments | changes)
