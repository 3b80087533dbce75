"""The runtime's mode is fixed for a process, so the cases in on_double/ get one for each mode."""

import pytest

from tests.doubles.processes import run_python

# The device's cases read our log, which vLLM takes over once a later file imports it.
_MODELS = ["expert", "fp8", "kind", "hybrid", "lora", "scan"]
IN_BOTH_MODES = [
    "device",
    "pass",
    "doctor",
    "engine",
    "precision",
    "fused_softmax",
    "bench",
    "layer",
    "rotary",
    *_MODELS,
    "parallel",
]


@pytest.mark.parametrize(
    ("lazy", "files"),
    [
        ("0", ["attention", "sharing", *IN_BOTH_MODES]),
        ("1", [*IN_BOTH_MODES, "lazy", "multimodal", "programs", "profiler"]),
    ],
    ids=["torch.compile", "lazy"],
)
def test_the_cases_pass_on_the_double(tmp_path, lazy, files):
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
    result = run_python("-m", "pytest", *options, *paths, home=tmp_path, PT_HPU_LAZY_MODE=lazy)
    assert result.returncode == 0, result.stdout + result.stderr
