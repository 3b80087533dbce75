import json
import shutil
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from hpu_attn import native
from hpu_attn.attention.kernels import cpu_flash
from hpu_attn.attention.kernels.arithmetic import CpuArithmetic
from hpu_attn.cli.main import main
from hpu_attn.device.graph_backend import GraphBackend
from hpu_attn.device.runtime import Runtime
from tests.doubles.processes import run_python


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        code = main(["doctor", "--json", "--device", "cpu", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (code == 0)
        return report

    return run


def failures(report):
    return {check["name"]: check["detail"] for check in report["checks"] if not check["ok"]}


def test_a_sound_installation_passes_without_importing_vllm(tmp_path):
    code = (
        "import sys, hpu_attn.cli.main as m; sys.exit(m.main(['doctor']) or 'vllm' in sys.modules)"
    )
    result = run_python("-c", code, home=tmp_path, runtime=None)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["HPU_ATTN_KERNEL", "fused", "device"] in lines
    assert any(line[:4] == ["contiguous,", "graph", "replay", "ok"] for line in lines)
    assert any(line[:2] == ["sampler", "ok"] for line in lines)
    assert ["vllm", version("vllm")] in lines


def test_each_setting_says_where_it_came_from(doctor, monkeypatch):
    monkeypatch.setenv("HPU_ATTN_DEVICE", "hpu")
    monkeypatch.setenv("HPU_ATTN_PROFILE", "gaudi1")
    monkeypatch.setenv("VLLM_DECODE_BS_BUCKET_MAX", "64")
    monkeypatch.setenv("VLLM_MERGED_PREFILL", "1")
    report = doctor()
    settings = {flag: tuple(row.values()) for flag, row in report["settings"].items()}
    assert settings["HPU_ATTN_DEVICE"] == ("cpu", "command line")
    assert settings["HPU_ATTN_PROFILE"] == ("gaudi1", "environment")
    assert settings["HPU_ATTN_DECODE_GRAPHS"] == (64, "profile gaudi1")
    assert settings["VLLM_GRAPH_RESERVED_MEM"] == (0.1, "default")
    assert settings["VLLM_DECODE_BS_BUCKET_MAX"] == (64, "environment")
    assert "VLLM_MERGED_PREFILL has no effect" in report["notes"][0]
    verdicts = {flag["name"]: flag["verdict"] for flag in report["recipe"]["flags"]}
    assert verdicts["VLLM_MERGED_PREFILL"] == "drop"
    assert report["recipe"]["graphs"]["with_bucket_flags"]
    assert report["ok"]
    assert not any("FP8" in check["name"] for check in report["checks"])


def test_a_missing_build_is_noted_but_no_failure(doctor, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    report = doctor()
    assert report["ok"]
    assert "the fused kernel was not built" in report["notes"][0]
    assert report["settings"]["HPU_ATTN_KERNEL"]["value"] == "portable"


def test_the_fused_kernels_build_is_named_and_can_be_lowered(doctor, monkeypatch):
    report = doctor()
    assert report["device"]["fused_kernel_build"] == native.runnable_builds()[0]
    monkeypatch.setenv("HPU_ATTN_CPU_BUILD", "baseline")
    report = doctor()
    assert report["ok"]
    assert report["device"]["fused_kernel_build"] == "baseline"


def test_little_shared_memory_is_noted_where_one_rank_runs(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    report = doctor()
    assert report["ok"]
    assert any("64 MiB free" in note and "--ipc=host" in note for note in report["notes"])


def test_wrong_arithmetic_fails_every_path(doctor, monkeypatch):
    monkeypatch.setenv("HPU_ATTN_KERNEL", "portable")
    monkeypatch.setattr(CpuArithmetic, "exp_", lambda _, x: x.exp2())
    attend = cpu_flash.attend
    monkeypatch.setattr(cpu_flash, "attend", lambda query, *rest: attend(2 * query, *rest))
    assert {"gather", "contiguous", "prefill"} <= set(failures(doctor()))


def test_a_graph_that_does_not_replay_and_host_fallbacks_and_the_drop_in_fail(doctor, monkeypatch):
    monkeypatch.setattr(GraphBackend, "capture", lambda self, program: lambda: None)
    monkeypatch.setattr(Runtime, "host_fallbacks", lambda self: {"aten::sort": 3})
    monkeypatch.setenv("HPU_ATTN_DROP_IN", "1")
    failed = failures(doctor())
    assert "aten::sort (3 times)" in failed.pop("host fallbacks")
    assert "HPU_ATTN_DROP_IN is set, but" in failed.pop("drop-in")
    assert set(failed) == {f"{s}, graph replay" for s in ("gather", "contiguous", "prefill")}


def test_a_bad_flag_or_a_missing_runtime_still_gives_a_report(doctor, monkeypatch):
    report = doctor("--device", "hpu")
    assert "needs habana_frameworks" in failures(report)["set-up"]
    assert report["versions"]["torch"]
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", "ture")
    assert "'ture' is not understood" in failures(doctor())["set-up"]
