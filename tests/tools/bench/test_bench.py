"""That the benchmarks run, check their rivals and keep their results. None asserts a speed."""

import json
from pathlib import Path

import pytest
import torch

from hpu_attn import native
from hpu_attn.cli.commands import calibrate
from hpu_attn.cli.main import main
from hpu_attn.compat import flat_pa
from hpu_attn.device.registry import device_for
from hpu_attn.tools.bench import calibration, floors, peer
from hpu_attn.tools.bench.cases import Case, Model
from hpu_attn.tools.bench.crossover import crossover
from hpu_attn.tools.bench.harness import Harness, WrongResultError
from hpu_attn.tools.bench.results import Results
from hpu_attn.tools.bench.workload import Workload
from tests.peers import model

FORMAT_1 = Path(__file__).parents[2] / "fixtures/results_format_1.json"
ONE_SHAPE = ["--batch-sizes=1", "--contexts=128"]
LIBRARY_SUITES = ["reference", "plan", "memory", "sweep", "prefill", "scaling", "writes"]
LIBRARY_SUITES += ["prefixes", "drafts", "windows", "floors", "recurrent"]


def test_a_generations_script_on_the_cpu_is_labelled_saved_and_drawn(tmp_path, capsys):
    options = ["--generation", "gaudi2", "--device", "cpu", "--quick", "--repeats", "2"]
    files = ["--output", str(tmp_path / "r.json"), "--plots", str(tmp_path)]
    assert main(["bench", *LIBRARY_SUITES, *options, *files]) == 0
    printed, results = capsys.readouterr().out, Results.load(tmp_path / "r.json")
    assert printed.startswith("Measured on the CPU, not on a Gaudi")
    assert list(results.suites) == LIBRARY_SUITES
    assert torch.__version__.startswith(results.versions["torch"])
    row = results.suites["sweep"][0]
    assert set(row.ms) == {"fused", "gather", "contiguous", "auto", "sdpa", "read"}
    assert row.figures["sdpa/fused"] == row.ms["sdpa"].median / row.ms["fused"].median
    assert "reference: model llama3-8b, batch 2, context 1024," in printed  # The full one has 16.
    assert printed.splitlines()[-1].startswith("Use VLLM_CONTIGUOUS_PA=")
    assert results.hardware["build"] == native.build()
    row = results.suites["floors"][-1]
    assert {"fused/read", "fused/arithmetic", "sdpa/fused", "fused/fp8"} <= set(row.figures)
    for name in ("fragmentation.png", "bandwidth.png", "prefixes.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--load", str(tmp_path / "r.json")]) == 0
    assert capsys.readouterr().out == printed


def test_edited_results_that_cannot_be_drawn_are_named(tmp_path, capsys):
    file = tmp_path / "r.json"
    assert main(["bench", "--estimate", "--generation=gaudi3", *ONE_SHAPE, f"--output={file}"]) == 0
    file.write_text(file.read_text().replace('"fragmentation"', '"span"'))
    assert main(["bench", "--load", str(file), "--plots", str(tmp_path)]) == 2
    assert "Row 0 of the sweep suite has no 'fragmentation'" in capsys.readouterr().err


def test_results_of_format_1_open_whole(tmp_path):
    Results.load(FORMAT_1).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(FORMAT_1.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version=2 is newer"),
        ('"suites"', '"suits"', "lacks the key 'suites'"),
        ('"median"', '"mean"', "mean"),
        ('"label"', '"title"', "lacks the key 'label'"),
        ('"figures": {', '"figures": {"ratio": NaN,', "ratio=nan"),
        ("{", "[", "cannot be read"),
    ],
)
def test_a_faulty_results_file_is_named(tmp_path, old, new, message):
    (tmp_path / "r.json").write_text(FORMAT_1.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"r.json.*{message}"):
        Results.load(tmp_path / "r.json")


def test_a_wrong_rival_is_not_timed():
    workload = Workload(
        Case(batch=2, context=256, shared=0.5, fragmentation=2), torch.device("cpu")
    )
    assert workload.tables.max() + 1 == 2 * 3
    workload.check("sdpa", workload.sdpa())
    for wrong in (workload.sdpa().flip(0), workload.sdpa() * torch.nan):
        with pytest.raises(WrongResultError, match="rival has a relative error"):
            workload.check("rival", wrong)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "fp8"])
@pytest.mark.parametrize("layer", ["smollm2-135m", Model("latent", 4, 1, 48, 32)])
def test_the_read_is_of_as_many_bytes_as_the_cache_holds(dtype, layer):
    workload = Workload(Case(layer, dtype, batch=2, context=256), torch.device("cpu"))
    workload.dense.view(torch.float32).fill_(1)
    assert 4 * workload.read() == sum(stored[:512].nbytes for stored in workload.cache.stored)


def test_the_floors_are_of_the_steps_own_work(monkeypatch):
    counts, plans, planned = set(), [], Workload.planned
    monkeypatch.setattr(native, "multiply_adds", lambda count, *_: counts.add(count))
    monkeypatch.setattr(floors, "l2_bytes", lambda: 2**19)
    monkeypatch.setattr(floors, "last_level_bytes", lambda: 2**20)
    monkeypatch.setattr(Workload, "planned", lambda *x: plans.append(planned(*x)) or plans[-1])
    row = next(floors.floors(Harness(device_for("cpu"), repeats=1, quick=True)))
    assert counts == {2 * 256 * 32 * 128 * 2}  # Each of 2 x 256 keys meets 32 heads, twice.
    assert row.figures["kv_over_caches"] == 4
    in_l2, plan = plans[-1]
    assert 2 * 4 * in_l2.layout.num_blocks * in_l2.layout.block_elements <= 2**18
    assert plan.blocks_read * in_l2.layout.block_size == 2 * 256


@pytest.mark.parametrize(("sharing", "blocks_read"), [(True, 1 + 2 * 3), (False, 2 * 4)])
def test_forced_sharing_decides_how_often_a_prefix_is_read(sharing, blocks_read):
    workload = Workload(Case(batch=2, context=512, shared=0.25), torch.device("cpu"))
    attention, plan = workload.planned("portable", sharing=sharing)
    assert plan.blocks_read == plan.blocks_gathered == blocks_read
    workload.check("forced", attention.run(workload.query, workload.cache, plan))


def test_rivals_take_turns():
    calls = []
    Harness(device_for("cpu"), repeats=3).race(
        {name: lambda n=name: calls.append(n) for name in "ab"}
    )
    assert [sorted(calls[i : i + 2]) for i in range(0, 8, 2)] == [["a", "b"]] * 4


def test_the_crossover_is_where_two_lines_meet():
    assert crossover([1, 2, 3], [16, 16, 16], [12, 22, 32]) == pytest.approx(1.4)


@pytest.mark.parametrize("changes", [{}, {"fragmentation": 2, "shared": 0.5}, {"block_size": 48}])
def test_the_peer_is_given_metadata_that_describes_the_case(changes):
    workload = Workload(Case(dtype="float32", batch=3, context=256, **changes), torch.device("cpu"))
    torch.testing.assert_close(peer.host_decode(flat_pa, workload)(), workload.sdpa())


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_report_holds_every_step_and_goes_on_after_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(peer, "installed_flat_pa", lambda: model.flat_pa)
    monkeypatch.setattr(calibrate, "time_ranks", lambda _: {1: 1e-5, 1000: 2e-5})
    monkeypatch.setattr(calibration, "crossover", lambda *_: 0)
    command = ["report", "--quick", "--repeats", "1", "--output", str(tmp_path / "new")]
    assert main(command) == 1
    files = {file.name: file for file in (tmp_path / "new").iterdir()}
    assert json.loads(files["doctor.json"].read_text())["ok"]
    assert "too noisy" in files["calibrate.txt"].read_text()
    assert "calibrate: FAILED" in files["summary.txt"].read_text()
    row = Results.load(files["bench.json"]).suites["sweep"][0]
    assert {"peer/contiguous", "peer/gather", "peer/drop-in"} <= set(row.figures)
    assert "fragmentation.png" in files
    for suite, figure in (
        ("launch", "launch/estimate"),
        ("steps", "cut/estimate"),
        ("peer", "peer/ours"),
    ):
        [row] = Results.load(files[f"{suite}.json"]).suites[suite]
        assert figure in row.figures
        assert figure in files[f"{suite}.txt"].read_text()
    assert row.figures["peer_fused_softmax"] == 0  # A CPU has none.
    assert "vocabulary 128256" in files["sampler.txt"].read_text()
    assert main(["bench", "--compare", str(FORMAT_1), str(files["steps.json"])]) == 0
    assert main(command) == 2
    assert "is not an empty folder" in capsys.readouterr().err
