"""The package as users get it: a wheel built from the sdist, installed outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from tests.models import CAPITALS, GPT2

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(folder, **environment):
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=unwanted)
    command = (
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        folder,
        folder / "source",
    )
    run(*command, env=os.environ | environment)
    [wheel] = folder.glob("*.whl")
    return wheel


def test_the_wheel_finds_its_profiles_and_kernel_and_generates(tmp_path):
    # Optimising would take most of this test's time. Every other test runs the optimised kernel.
    # Like an old compiler, this one refuses AVX-512, which must cost only those builds.
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavx512*) exit 1; esac\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    wheel, scripts = build_wheel(tmp_path, CXX=str(compiler)), tmp_path / "venv/bin"
    assert "hpu_attn/py.typed" in zipfile.ZipFile(wheel).namelist()
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--no-deps", wheel)
    # torch and vLLM are borrowed. The editable install is not: its own .pth file is never read.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    home = run(scripts / "python", "-c", "import hpu_attn; print(hpu_attn.__file__)", cwd=tmp_path)
    assert home.startswith(str(packages))
    arguments = ("generate", CAPITALS, "--model", GPT2, "--max-tokens", "1", "--json")
    result = json.loads(run(scripts / "hpu-attn", *arguments, cwd=tmp_path))
    assert (result["outputs"][0]["text"], result["profile"], result["kernel"]) == (
        " Paris",
        "cpu",
        "fused",
    )


def test_the_build_succeeds_without_a_compiler(tmp_path):
    names = zipfile.ZipFile(build_wheel(tmp_path, CC="false", CXX="false")).namelist()
    assert "hpu_attn/configs/gaudi3.yaml" in names
    assert not [name for name in names if name.endswith(".so")]


def test_the_readmes_example_runs():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["out"].shape == (2, 32, 128)
    assert names["out"].isfinite().all()
