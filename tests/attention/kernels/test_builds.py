"""Each build of the fused kernel gives the oracle's results. The widest also run emulated."""

import ctypes
import math
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

from hpu_attn import KVCache, PagedAttention, native
from hpu_attn.config.errors import InputError
from tests.scenes import FLOATS, Scene, forking_scenes, scenes

ROOT, FP8 = Path(__file__).parents[3], torch.float8_e4m3fn


EMULATED = {"emulated_avx512_bf16": "-D__AVX512BF16__", "emulated_amx": "-D__AMX_BF16__"}


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """Gives a build from its own source, with vectors that the compiler takes apart."""

    @cache
    def compiled(name):
        library = tmp_path_factory.mktemp("emulated") / f"{name}.so"
        flags = ["-std=c++17", "-O0", "-shared", "-fPIC", "-w", "-Wno-psabi", "-o", library]
        flags += ["-D__AVX2__", "-D__AVX512F__", EMULATED[name], f"-I{ROOT}/tests/doubles/avx512"]
        source = ROOT / f"hpu_attn/native/csrc/{name.removeprefix('emulated_')}.cpp"
        subprocess.run(["c++", *flags, source], check=True)
        spec = SimpleNamespace(origin=str(library))
        with mock.patch.object(native, "find_spec", return_value=spec):
            return native._load(name)

    return compiled


# Compiling the emulated builds takes most of a minute.
SLOW_BUILDS = [pytest.param(name, marks=pytest.mark.slow) for name in EMULATED]


@pytest.fixture(params=[*native.runnable_builds(), *SLOW_BUILDS])
def build(request, monkeypatch, emulated):
    if request.param in EMULATED:
        emulated(request.param)
        monkeypatch.setattr(native, "build", lambda: request.param)
    else:
        monkeypatch.setenv("HPU_ATTN_CPU_BUILD", request.param)
    return request.param


@settings(max_examples=40)
@given(scene=scenes() | forking_scenes())
def test_any_batch_matches_the_oracle(build, scene):
    scene.check(scene.output("fused"))


@pytest.mark.parametrize("dtype", [*FLOATS, FP8])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 16])
def test_a_decode_is_right_for_every_type_and_several_numbers_of_heads(build, dtype, group):
    """A head of 168 has whole runs of chunks and a tail in every build."""
    queries = torch.bfloat16 if dtype == FP8 else dtype
    scene = Scene([83, 16, 37], [1, 1, 3], 2 * group, 2, 168, 32, queries)
    for dense in (scene.keys, scene.values):
        dense[:] = [x.to(dtype).to(queries) for x in dense]
    cache = scene.fill(KVCache(scene.layout(dtype=dtype)), stale=(math.nan, math.inf))
    scene.check(scene.run(PagedAttention(cache.layout, scene.heads, kernel="fused"), cache))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_a_bfloat16_prefill_errs_by_little_more_than_its_outputs_rounding(build, dtype):
    """So the softmax's weights are not rounded to bfloat16."""
    scene = Scene([290, 21], [45, 21], 3, 1, 72, 16, torch.bfloat16)
    for dense in (scene.keys, scene.values):
        dense[:] = [x.to(dtype).bfloat16() for x in dense]
    cache = scene.fill(KVCache(scene.layout(dtype=dtype)), stale=(math.nan, math.inf))
    output = scene.run(PagedAttention(cache.layout, scene.heads, kernel="fused"), cache)
    expected = scene.expected()
    assert (output - expected).norm() <= 1.01 * (expected.bfloat16() - expected).norm()


@pytest.mark.parametrize(("queries", "dtype"), [(1, torch.float32), (20, torch.bfloat16)])
@pytest.mark.parametrize("rise", [-3, 0.05, 0.4, 3])
def test_logits_may_rise_or_fall_all_along_a_context(build, rise, queries, dtype):
    """The row's maximum is raised only when a logit passes it by a margin."""
    scene = Scene([300], [queries], 4, 1, 32, 16, dtype, options={"scale": 1.0})
    scene.keys[0] /= 8
    scene.queries[0][..., 0] = torch.tensor([1, 0.25, -1 / 64, 0])
    logits = torch.arange(300) * rise
    scene.keys[0][:, 0, 0] = logits - logits.max()
    scene.check(scene.output("fused"))


def test_every_fp8_number_is_read_as_itself(build):
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8).float()
    scene = Scene([1] * 256, None, 1, 1, 40, 1, options={"scale": 1.0})
    for i, number in enumerate(numbers):
        scene.queries[i][:], scene.keys[i][:], scene.values[i][:] = 1, 0, number
        scene.keys[i][..., i % 40] = number
    cache = scene.fill(KVCache(scene.layout(dtype=FP8)))
    attention = PagedAttention(cache.layout, 1, kernel="fused", scale=1.0)
    plan = attention.plan(scene.tables, scene.seq_lens)
    out, logits = attention.run(torch.cat(scene.queries), cache, plan, return_lse=True)
    for read in (out[:, 0, 0], out[:, 0, 39], logits[:, 0]):
        torch.testing.assert_close(read, numbers, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("build", "queries", "flag"),
    [("emulated_avx512_bf16", 1, "used_dot_products"), ("emulated_amx", 40, "used_matrix_unit")],
    indirect=["build"],
)
@pytest.mark.slow
def test_bfloat16_uses_the_builds_own_products(build, emulated, queries, flag):
    used = ctypes.c_int.in_dll(emulated(build), flag)
    used.value = 0
    Scene([40], [queries], dtype=torch.bfloat16).output("fused")
    assert used.value


def test_torch_can_use_the_matrix_unit_between_our_calls():
    scene, x = Scene([70], [70], dtype=torch.bfloat16), torch.randn(1, 2, 96, 64).bfloat16()
    attend = torch.nn.functional.scaled_dot_product_attention
    before = attend(x, x, x), x @ x.mT
    scene.check(scene.output("fused"))
    assert all(map(torch.equal, before, (attend(x, x, x), x @ x.mT)))


@pytest.mark.parametrize("name", native.runnable_builds())
def test_the_flag_picks_the_library_that_runs(monkeypatch, name):
    monkeypatch.setenv("HPU_ATTN_CPU_BUILD", name)
    library = native._load(name)
    assert Path(library._name).name.startswith(f"{name}.")
    with mock.patch.object(library, "decode", wraps=library.decode) as decode:
        Scene([9]).output("fused")
    assert decode.call_count == 1


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", native.runnable_builds())
def test_the_floor_of_arithmetic_does_its_multiply_adds(name, threads):
    assert native.multiply_adds(384_000, threads, name) == 384_000


def test_a_build_that_the_cpu_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr(native, "runnable_builds", lambda: ["baseline"])
    monkeypatch.setenv("HPU_ATTN_CPU_BUILD", "avx512_bf16")
    with pytest.raises(InputError, match=r"BUILD=avx512_bf16 cannot run: .*\. Use baseline\."):
        Scene([9]).attention("fused")


def test_the_widest_build_that_the_cpu_runs_is_the_default():
    flags = Path("/proc/cpuinfo").read_text().split()
    needs = {"amx": "amx_bf16", "avx512_bf16": "avx512_bf16", "avx512": "avx512bw", "avx2": "avx2"}
    assert native.build() == next((name for name in needs if needs[name] in flags), "baseline")
