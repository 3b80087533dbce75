"""doctor passes a sound card, and names each fault that is planted in the double."""

import json
import math
import os

import pytest
import torch
from habana_frameworks import machine
from habana_frameworks.torch import hpu
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_attn.attention.kernels import precision
from hpu_attn.cli.main import main
from hpu_attn.config.profiles import load_profile
from hpu_attn.config.settings import Precision
from hpu_attn.ops.recurrent.states import StateCache
from hpu_attn.tools.doctor import collective, layer_checks, report
from hpu_attn.tools.doctor.self_check import self_checks
from hpu_attn.tools.doctor.trials import CheckFailure
from tests.doubles.processes import STARTUP
from tests.doubles.stand_in import DEVICE

in_lazy_mode = pytest.mark.skipif(not machine.lazy, reason="Compiling every check takes seconds.")
OF_A_CARD = {"sampler", "late copies", "shared blocks", "sinks", "hidden piece of a prompt"}
OF_A_CARD |= {"norms", "rotary", "FP8 products", "experts", "FP8 experts"}
OF_A_CARD |= {"Gated DeltaNet", "Mamba-2"}
OF_A_CARD |= {"int4 products", "int4 experts", "MXFP4 experts", "MXFP4 experts in FP8"}


@pytest.fixture
def doctor(capsys, monkeypatch):
    """On a machine with one card, unless the test gives it more."""
    monkeypatch.setattr(machine, "cards", 1)

    def run():
        code = main(["doctor", "--json"])
        found = json.loads(capsys.readouterr().out)
        assert code == bool(failures(found))
        return found

    return run


def failures(found):
    return {check["name"]: check["detail"] for check in found["checks"] if not check["ok"]}


@pytest.fixture
def ranks(monkeypatch, tmp_path):
    """Puts the processes that doctor starts on the double. Each then runs the given code."""

    def prepare(code=""):
        startup = f"import runpy, sys\nrunpy.run_path({str(STARTUP / 'sitecustomize.py')!r})\n"
        (tmp_path / "sitecustomize.py").write_text(startup + code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(machine, "cards", 8)
        monkeypatch.delenv("HLS_MODULE_ID", raising=False)

    return prepare


def test_a_sound_machine_passes_in_the_mode_that_will_serve(doctor, ranks):
    if (
        not machine.lazy
    ):  # Ranks take seconds to start, and in lazy mode they run with a fault below.
        ranks()
    before = machine.calls.copy()
    found = doctor()
    assert not failures(found)
    details = {check["name"]: check["detail"] for check in found["checks"]}
    assert set(details) >= OF_A_CARD
    assert ("collectives" in details) != machine.lazy
    graphs = (machine.calls - before)["capture" if machine.lazy else "compile"]
    assert graphs >= len(OF_A_CARD) + 3  # The three paths have one each.
    assert not machine.eager_nodes
    level = "stay in float32" if machine.lazy else "exact level takes"
    assert level in details["VLLM_FP32_SOFTMAX"]
    assert found["profile"]["name"] == "gaudi2"
    assert found["device"]["graph_backend"] == ("HPUGraph" if machine.lazy else "torch.compile")
    assert found["settings"]["PT_HPU_RECIPE_CACHE_CONFIG"]["source"] == "hpu_attn"


@pytest.mark.skipif(machine.lazy, reason="Only torch.compile rounds them.")
def test_logits_that_are_rounded_all_the_same_fail(monkeypatch):
    monkeypatch.setattr(precision, "keeps_float32", lambda *_: True)
    checks = self_checks(DEVICE, load_profile("gaudi2"), "portable", Precision.DEFAULT, True)
    with pytest.raises(CheckFailure, match="the error is"):
        dict(checks)["VLLM_FP32_SOFTMAX"]()


class Faulty(TorchDispatchMode):
    """`faults` has, by an operator's name, a function that is given it and its arguments."""

    def __init__(self, faults):
        super().__init__()
        self._faults = faults

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if fault := self._faults.get(func.name().partition("::")[2]):
            return fault(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


@pytest.fixture
def plant(monkeypatch):
    """The faults are in the card's graphs, and so leave the oracles on the host alone."""

    def plant(faults):
        replay = hpu.HPUGraph.replay

        def faulty_replay(*args, **kwargs):
            with Faulty(faults):
                replay(*args, **kwargs)

        monkeypatch.setattr(hpu.HPUGraph, "replay", faulty_replay)

    return plant


def sums_on_another_scale(sdpa, *args):
    """A factor that all pieces share cancels where only pieces are merged, as in vllm-gaudi."""
    output, row_max, inverse_sum, seed = sdpa(*args)
    return output, row_max, inverse_sum * math.log(2), seed


def mask_that_overflows(sdpa, query, keys, values, mask, *others):
    return sdpa(query, keys, values, None if mask is None else mask * math.log2(math.e), *others)


def always_the_fast_softmax(sdpa, *args):
    return sdpa(*args[:8], "fast" if args[6] else args[8], *args[9:])


def integers_corrupted(cat, tensors, *others):
    joined = cat(tensors, *others)
    return joined if joined.is_floating_point() else joined.bfloat16().to(joined.dtype)


def without_epsilon(norm, x, weight, epsilon):
    return norm(x, weight, 0.0)


def one_scale_for_all_tokens(product, *args):
    return product(*args[:6], args[6].mean(), *args[7:]) if args[0].dim() == 2 else product(*args)


def one_matrix_for_all_rows(product, left, flips_left, right, flips_right, *others):
    """Only gathered experts have their second factor transposed."""
    return product(left, flips_left, right[:1] if flips_right else right, flips_right, *others)


def ids_from_zero(experts, x, ids, *others, **options):
    return experts(x, ids + 2, *others, **options)


def one_inner_scale_too_small(experts, *args):
    return experts(*args[:6], [scale / 64 for scale in args[6]], *args[7:])


def unsorted(topk, *args):
    values, indices = topk(*args)
    return values.flip(-1), indices


def unsupported(operator, *args, **kwargs):
    raise RuntimeError("synStatus 26")


def always_symmetric(convert, values, scales, zeros, dtype):
    return convert(values, scales, torch.full_like(zeros, 0x88888888 - 2**32), dtype)


def without_limit(experts, *args, **options):
    return experts(*args, **options | {"limit": 1e9})


# The faults of one machine, and the checks that must name them. Each run of doctor takes a second,
# so faults in unrelated operators share a machine. Every check also passes on some machine.
MACHINES = {
    "sums, epsilon, ids and topk": (
        {
            "sdpa_recomp_fwd": sums_on_another_scale,
            "rms_norm": without_epsilon,
            "mixture_of_experts.fused_weights": ids_from_zero,
            "topk": unsorted,
        },
        {"shared blocks", "sinks", "norms", "experts", "FP8 experts", "int4 experts", "sampler"},
    ),
    "mask, scales and cat": (
        {
            "sdpa_recomp_fwd": mask_that_overflows,
            "fp8_gemm_v2": one_scale_for_all_tokens,
            "fp8_gemm_v2.scalar": one_matrix_for_all_rows,
            "cat": integers_corrupted,
        },
        {
            "hidden piece of a prompt",
            "FP8 products",
            "FP8 experts",
            "MXFP4 experts in FP8",
            "sampler",
        },
    ),
    "softmax, pairs, inner scales and sigmoid": (
        {
            "sdpa_recomp_fwd": always_the_fast_softmax,
            "rotary_pos_embedding": lambda rotate, *args: rotate(*args[:-1], 0),
            "mixture_of_experts.fp8_fused_weights": one_inner_scale_too_small,
            "sigmoid": lambda sigmoid, x: sigmoid(x / 2),
        },
        {"dominant keys", "rotary", "FP8 experts", "experts with biases", "Gated DeltaNet"},
    ),
    "zero points and the activation's limit": (
        {
            "convert_from_uint4": always_symmetric,
            "mixture_of_experts.bias_mxfp4_fused_weights": without_limit,
        },
        {"int4 products", "int4 experts", "MXFP4 experts"},
    ),
}


@in_lazy_mode
@pytest.mark.parametrize("name", MACHINES)
def test_faulty_operators_fail_their_own_checks_and_no_other(doctor, plant, name):
    faults, expected = MACHINES[name]
    plant(faults)
    failed = failures(doctor())
    assert set(failed) == expected
    assert all(detail.startswith("CheckFailure") for detail in failed.values())


@in_lazy_mode
def test_faults_of_the_runtime_are_named_and_a_check_that_raises_stops_no_other(
    doctor, plant, monkeypatch
):
    plant({"rms_norm": unsupported})
    to_host = DEVICE.runtime.to_host
    monkeypatch.setattr(DEVICE.runtime, "to_host", lambda tensors, copy: to_host(tensors, False))
    monkeypatch.setattr(layer_checks, "built_on_host", lambda build, device: build())
    monkeypatch.setattr(machine, "host_fallbacks", {"aten::sort": 2})
    found = doctor()
    failed = failures(found)
    assert set(failed) == {"late copies", "norms", "rotary", "host fallbacks"}
    assert failed["norms"] == "RuntimeError: synStatus 26"
    assert "from step 1 were not that step's" in failed["late copies"]
    assert "Collectives were not checked: only one card is visible." in found["notes"]


@in_lazy_mode
def test_an_event_that_does_not_wait_for_its_copy_fails(monkeypatch):
    monkeypatch.setattr(hpu.Event, "synchronize", lambda self: None)
    checks = self_checks(DEVICE, load_profile("gaudi2"), "portable", Precision.DEFAULT, True)
    with pytest.raises(CheckFailure, match="were not that step's"):
        dict(checks)["late copies"]()
    hpu.synchronize()


@in_lazy_mode
@pytest.mark.parametrize("name", ["Gated DeltaNet", "Mamba-2"])
def test_a_card_that_drops_the_write_of_a_state_fails(monkeypatch, name):
    monkeypatch.setattr(StateCache, "write", lambda *_: None)
    checks = self_checks(DEVICE, load_profile("gaudi2"), "portable", Precision.DEFAULT, True)
    with pytest.raises(CheckFailure, match="for the decode after a prompt"):
        dict(checks)[name]()


@in_lazy_mode
def test_a_profile_with_a_wider_fp8_range_than_the_cards_fails():
    checks = self_checks(DEVICE, load_profile("gaudi3"), "portable", Precision.DEFAULT, False)
    with pytest.raises(CheckFailure, match=r"the error is \S+, where \S+ is allowed"):
        dict(checks)["FP8 experts"]()


def collectives():
    found = report.Report()
    report._examine_collectives(found, graphs=True)
    return {check.name: check.detail for check in found.checks if not check.ok}, found.notes


LOSES_A_ROW = """
import torch.distributed as dist
from habana_frameworks.torch.distributed.hccl import LazyGroup
def faulty(group, output, shard, options, gather=LazyGroup._allgather_base):
    work = gather(group, output, shard, options)
    if dist.get_rank() == 1:
        output[0].zero_()
    return work
LazyGroup._allgather_base = LazyGroup.all_gather_single = faulty
"""


@in_lazy_mode
def test_a_collective_that_loses_numbers_is_named_with_its_rank(ranks, monkeypatch):
    """The all-gather is compared last, so all else has passed."""
    ranks(LOSES_A_ROW)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "4,6")
    failed, _ = collectives()
    assert "on rank 1 of 2, 4,096 of the all-gather's 131,072 numbers" in failed["collectives"]


@in_lazy_mode
@pytest.mark.parametrize(
    ("code", "listed", "failure", "note"),
    [
        ("time.sleep(600)", "4,5,6", "rank 0 and 1 and 2 of 3 had not finished", None),
        ("print('Fatal', flush=True); os._exit(9)", "4,6", "ended with status 9: Fatal", None),
        (f"os._exit({collective.NO_CARD})", None, None, "no two cards are free"),
    ],
    ids=["hang", "crash", "busy"],
)
def test_ranks_that_give_no_result_are_ended_and_named(
    monkeypatch, tmp_path, code, listed, failure, note
):
    """These ranks go no further than Python's start, which spares them the import of torch."""
    (tmp_path / "sitecustomize.py").write_text(f"import os, time\n{code}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if listed:
        monkeypatch.setenv("HABANA_VISIBLE_MODULES", listed)
    if "sleep" in code:
        monkeypatch.setattr(collective, "_DEADLINE_SECONDS", 0.2)
    started, popen = [], collective.subprocess.Popen
    monkeypatch.setattr(
        collective.subprocess,
        "Popen",
        lambda *a, **k: started.append(popen(*a, **k)) or started[-1],
    )
    failed, notes = collectives()
    assert failure in failed["collectives"] if failure else not failed
    assert notes == ([f"Collectives were not checked: {note}."] if note else [])
    assert started
    assert all(process.poll() is not None for process in started)


def test_doctor_waits_for_a_card_that_its_ranks_have_just_left(monkeypatch):
    monkeypatch.setattr(machine, "module_id", None)
    monkeypatch.setattr(machine, "busy", set(range(machine.cards)))
    monkeypatch.setattr(collective.time, "sleep", lambda _: machine.busy.clear())
    with pytest.raises(ValueError, match="cannot take a Gaudi"):
        collective.take_card(DEVICE, 0, is_patient=False)
    collective.take_card(DEVICE, 0, is_patient=True)
    assert hpu.is_initialized()
