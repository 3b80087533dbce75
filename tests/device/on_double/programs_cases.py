"""The checks without a card, on each program that a Gaudi runs, and on a fault planted in each."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from hpu_attn import CacheLayout, KVCache, store_kv_block, store_kv_block_metadata
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache import storage
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.kernels.arithmetic import Arithmetic
from hpu_attn.attention.kernels.kernel import Kernel, Part
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import PassShape
from hpu_attn.compat import flat_pa
from hpu_attn.compat import kernel as drop_in_kernel
from hpu_attn.config.settings import Precision
from hpu_attn.engine.runner import Runner
from hpu_attn.engine.sampling import SamplerConfig
from tests.compat.calls import gather
from tests.device.on_double.checks import check_operators, run_on_fake_hpu, run_on_meta
from tests.device.on_double.engines import engine_on_double
from tests.models import VOCABULARY, save_tiny_model

CHECKS = [run_on_meta, run_on_fake_hpu, check_operators]
SHAPES = {
    "gather": DecodeShape(3, 0, 5),
    "contiguous": DecodeShape(3, 6, 2),
    "short chunks": DecodeShape(3, 0, 5, queries=2),
    "shared": DecodeShape(3, 4, 0, queries=2, shared=3),
    "shared alone": DecodeShape(3, 0, 0, shared=3),
    "prompts": PrefillShape(2, 7, 0),
    "chunk": PrefillShape(1, 7, 40),
}
MASKS_ONLY = {"sliding_window": 5, "sinks": [1.0] * 4}
EVERY_OPTION = {
    "sliding_window": 5,
    "alibi_slopes": [0.5] * 4,
    "logit_softcap": 30,
    "sinks": [1.0] * 4,
}


def tensor(device, *shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device=device.torch_device)


def cache_on(device, dtype):
    return KVCache(CacheLayout(8, 4, 2, 16, dtype, device.torch_device))


def like(device, arrays):
    return tree_map_only(
        np.ndarray, lambda x: tensor(device, *x.shape, dtype=torch.from_numpy(x).dtype), arrays
    )


def attention(device, shape, dtype=torch.bfloat16, options=(), level=Precision.DEFAULT):
    """The cache write and the kernel, as a layer runs them."""
    cache, own = cache_on(device, dtype), torch.bfloat16 if dtype == FP8 else dtype
    query, key = (tensor(device, shape.tokens, heads, 16, dtype=own) for heads in (4, 2))
    slots, index = tensor(device, shape.tokens), like(device, shape.idle_index())
    scores = Scoring.checked(4, device.torch_device, scale=0.25, **dict(options))
    kernel = Kernel("portable", cache.layout, 4, scores, Arithmetic(device, level))
    if options:
        kernel.arithmetic.tile_elements = 256  # so that tiles are merged

    def program():
        cache.write(key, key, slots)
        kernel.attend(query, cache, Part(shape, index, {}), with_lse=bool(options))

    return program


def moves(device, dtype):
    return partial(cache_on(device, dtype).move, tensor(device, 4))


def grouped_write(device, dtype):
    slots, groups = tensor(device, 7), [tensor(device, 7, dtype=torch.int32) for _ in range(3)]
    rows, blocks = tensor(device, 7, 2, 16, dtype=dtype), tensor(device, 8, 4, 2, 16, dtype=dtype)

    def program():
        store_kv_block_metadata(slots, *groups, 4)
        store_kv_block(rows, blocks, *groups, 4)

    return program


def drop_in(device):
    numbers = partial(tensor, device, dtype=torch.bfloat16)
    return partial(
        flat_pa,
        query=numbers(3, 1, 64),
        key_cache=numbers(32, 2, 16),
        value_cache=numbers(32, 2, 16),
        block_size=4,
        block_list=tensor(device, 5),
        block_groups=tensor(device, 5),
        block_mapping=numbers(5, 3),
        block_bias=numbers(5, 4),
        position_bias=numbers(5, 4, 4),
        sinks=numbers(4),
        scale=0.25,
        **dict.fromkeys(("matmul_qk_op", "matmul_av_op"), torch.matmul),
        **dict.fromkeys(("keys_fetch_func", "values_fetch_func"), gather),
    )


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("llama"))
    options = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**16}
    with engine_on_double(model, {"VLLM_SKIP_WARMUP": "true"}, **options) as (_, running):
        yield running


@pytest.fixture
def model_step(worker):
    """Builds the worker's forward pass and sampler, with weights and caches on another device."""

    def build(device, shape):
        for module in worker.model.module.modules():
            for held in (module._parameters, module._buffers):
                for name, x in list(held.items()):
                    held[name] = x if x is None else tensor(device, *x.shape, dtype=x.dtype)
        worker.model._where = device.torch_device
        arithmetic = Arithmetic(device, Precision.DEFAULT)
        options = dataclasses.replace(worker.options, device=device, arithmetic=arithmetic)
        sampling = SamplerConfig(VOCABULARY, 4)
        runner = Runner(worker.model, options, Limits(4, 64, 32, 8, 8), sampling)
        graphs = [runner.passes.graph(PassShape.of(shape)), runner.passes.part_graph(shape)]
        if shape == SHAPES["gather"]:  # The others would only repeat these.
            graphs.append(runner.passes.graph(PassShape(8)))
            graphs.append(runner.passes.graph(PassShape(8, (shape, PrefillShape(1, 4, 0)))))
            graphs += [*runner.head.graphs(), *runner.table.graphs()]
        programs = [x.program_on(like(device, x.idle_inputs()), device) for x in graphs]
        return lambda: [program() for program in programs]

    return build


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("options", [{}, MASKS_ONLY, EVERY_OPTION], ids=["plain", "masks", "all"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16, FP8])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_passes(check, shape, dtype, options):
    check(partial(attention, shape=SHAPES[shape], dtype=dtype, options=options))


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
@pytest.mark.parametrize("program", [moves, grouped_write])
def test_block_moves_and_grouped_writes_pass(check, program, dtype):
    check(partial(program, dtype=dtype))


@pytest.mark.parametrize("level", [Precision.FLOAT32, Precision.EXACT])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_higher_levels_of_precision_pass(shape, dtype, level):
    check_operators(partial(attention, shape=SHAPES[shape], dtype=dtype, level=level))


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("level", [Precision.DEFAULT, Precision.EXACT])
def test_the_drop_in_passes(check, level, monkeypatch):
    monkeypatch.setattr(drop_in_kernel, "level_on", lambda *_: (level, False))
    check(drop_in)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_whole_model_step_passes(check, model_step, shape):
    check(partial(model_step, shape=SHAPES[shape]))


# Each takes the logits, from within the kernel.
FAULTS = {
    "host sync": (run_on_meta, lambda x: bool(x.any()), "meta"),
    "shape from data": (run_on_meta, lambda x: x[x > 0], "nonzero|data.independent"),
    "fake host sync": (run_on_fake_hpu, lambda x: x.max().item(), "_local_scalar_dense"),
    "tensor on the host": (run_on_fake_hpu, lambda x: x + torch.ones(x.shape), "on cpu"),
    "operator": (check_operators, lambda x: x.float().sort(stable=True), "sort.stable"),
    "dtype": (check_operators, lambda x: x.double() * 2, "float64"),
    "dtype of one operator": (check_operators, lambda x: x.half().exp2(), "exp2.*float16"),
    "rank": (check_operators, lambda x: x.view(-1, 1, 1, 1, 1, 1) + 1, "rank 6"),
}


@pytest.mark.parametrize("whole_model", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, model_step, whole_model, fault):
    check, commit, message = FAULTS[fault]
    logits = Scoring.logits
    monkeypatch.setattr(Scoring, "logits", lambda s, x, *rest: (commit(x), logits(s, x, *rest))[1])
    with pytest.raises((AssertionError, RuntimeError), match=message):
        check(partial(model_step if whole_model else attention, shape=SHAPES["gather"]))


def test_a_fault_in_the_fp8_write_is_caught(monkeypatch):
    monkeypatch.setattr(storage, "quantise", lambda x, *_: x.to(FP8).neg())
    with pytest.raises(AssertionError, match=r"neg.*float8"):
        check_operators(partial(attention, shape=SHAPES["gather"], dtype=FP8))
