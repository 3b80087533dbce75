"""The runtime's mode is fixed for a process, so the cases in on_double/ get one for each mode."""

import pytest

from tests.doubles.processes import run_python

# The device's cases read our log, which vLLM takes over once a later file imports it.
PARTS = ["device", "pass", "doctor", "engine", "precision", "fused_softmax", "bench"]
MODELS = ["layer", "rotary", "expert", "fp8", "kind", "hybrid", "lora", "scan", "parallel"]
MODELS += ["four_bit", "tower", "pooling", "image", "drafter"]
# Under torch.compile they take two processes, so that neither comes near a test's time limit.
RUNS = {
    "torch.compile": ("0", ["attention", "sharing", *PARTS]),
    "torch.compile, models": ("0", MODELS),
    "lazy": ("1", [*PARTS, *MODELS, "lazy", "multimodal", "programs", "profiler", "replica"]),
}


@pytest.mark.parametrize(("lazy", "files"), RUNS.values(), ids=RUNS)
def test_the_cases_pass_on_the_double(tmp_path, pytestconfig, lazy, files):
    paths = [f"tests/device/on_double/{name}_cases.py" for name in files]
    options = [
        "-q",
        "--tb=short",
        "--show-capture=no",
        "-p",
        "tests.doubles.stand_in",
        "-p",
        "no:cacheprovider",
    ]
    if "not wide" in pytestconfig.option.markexpr:
        options += ["-m", "not wide"]
    result = run_python("-m", "pytest", *options, *paths, home=tmp_path, PT_HPU_LAZY_MODE=lazy)
    assert result.returncode == 0, result.stdout + result.stderr
