"""scripts/install_vllm.sh on a torch like Habana's, with a Python whose pip does nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/install_vllm.sh"
# vLLM's file has this form: other blocks, and one that imports the class after further lines.
OVERRIDES = """
if True:
    print("earlier")

if True:
    import pickle

    from torch._dynamo.convert_frame import GraphCaptureOutput

    print("patched")

print("later")
"""


@pytest.mark.parametrize(
    ("name", "printed"),
    [("CaptureOutput", "earlier later"), ("GraphCaptureOutput", "earlier patched later")],
)
def test_vllm_can_be_imported_whether_or_not_torch_has_the_class_that_it_patches(
    tmp_path, name, printed
):
    files = {
        "torch/__init__.py": "",
        "torch/_dynamo/convert_frame.py": f"class {name}: ...",
        "vllm/__init__.py": "import vllm.env_override",
        "vllm/env_override.py": OVERRIDES,
        "python": f'#!/bin/sh\n[ "$2" = pip ] || PYTHONPATH={tmp_path} exec {sys.executable} "$@"',
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    python = tmp_path / "python"
    python.chmod(0o755)
    for _ in range(2):  # A second install finds the file changed already.
        subprocess.run([SCRIPT, python], check=True)
    output = subprocess.check_output([python, "-c", "import vllm"], text=True)
    assert output.split() == printed.split()
