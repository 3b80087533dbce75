"""Keeps the garbage collector away from what imports and earlier files of tests have left.

vLLM, torch and transformers leave very many objects. A full collection walks them all, and
vLLM asks for one at each start and each shutdown of an engine.
"""

import gc
import sys

_MANY_MODULES = 100


class FrozenImports:
    """A pytest plugin. What a test makes is still collected, so engines do not pile up."""

    def __init__(self):
        self._freeze = gc.freeze
        self._modules = 0
        self._file = None
        gc.freeze = gc.unfreeze = lambda: None  # Or an engine's shutdown would undo our freeze.
        gc.set_threshold(50_000)

    def pytest_runtest_setup(self, item):
        if item.path != self._file or len(sys.modules) > self._modules + _MANY_MODULES:
            gc.collect()
            self._freeze()
            self._modules = len(sys.modules)
            self._file = item.path
