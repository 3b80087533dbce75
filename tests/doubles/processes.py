"""Runs Python in a process of its own, where the double is the installed runtime."""

import os
import subprocess
import sys
from pathlib import Path

DOUBLES = Path(__file__).parent
ROOT = DOUBLES.parents[1]
STARTUP = DOUBLES / "startup"  # On PYTHONPATH, it loads the stand-in as Python starts.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # The tensors are tiny.
# The CPU stands in for the card. On AMX, torch 2.11's bfloat16 product can leak a NaN across rows.
NO_AMX = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}
_NOT_INHERITED = ("PT_", "HABANA_", "HLS_")


def run_python(*arguments, home, runtime=DOUBLES, **variables):
    """`runtime` is the folder that holds habana_frameworks, and `home` takes the recipe cache."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    path = os.pathsep.join(str(folder) for folder in (runtime, ROOT) if folder)
    variables = ONE_THREAD | NO_AMX | variables
    return subprocess.run(
        [sys.executable, *arguments],
        env=inherited | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(home)} | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
