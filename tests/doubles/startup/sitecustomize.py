"""With this folder on PYTHONPATH, Python and every process that it starts run on the double.

PYTHONPATH=$PWD/tests/doubles/startup HABANA_DOUBLE_MIB=2048 hpu-attn generate "Hello"
"""

import sys
from importlib import import_module
from pathlib import Path

_DOUBLES = Path(__file__).resolve().parents[1]

# The process that multiprocessing starts to clean up after it would import torch for nothing.
if not any("multiprocessing.resource_tracker" in argument for argument in sys.orig_argv):
    sys.path[:0] = [str(_DOUBLES), str(_DOUBLES.parents[1])]
    import_module("tests.doubles.stand_in")
