"""The double's state, for tests to read. The real runtime has no such module."""

import os
from collections import Counter

generation = int(os.environ.get("HABANA_DOUBLE_GENERATION", "2"))
cards = int(os.environ.get("HABANA_DOUBLE_CARDS", "8"))
busy = {int(id) for id in os.environ.get("HABANA_DOUBLE_BUSY", "").split(",") if id}
memory = int(os.environ.get("HABANA_DOUBLE_MIB", "256")) * 2**20

# Like the real runtime, it reads these once, when it is loaded.
lazy = os.environ.get("PT_HPU_LAZY_MODE", "1") != "0"
lazy_collectives = os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() in ("1", "true")

module_id = None  # of the card that this process holds
capturing = None  # the recorder of the capture in progress
bytes_in_use = 0
calls = Counter()  # mark_step, synchronize, capture, replay, compile, compiled_run, fused operators
host_fallbacks = Counter()
copied_inputs = []  # the shapes of inputs that a compiled graph copies whole, to change some rows
eager_nodes = []  # the operators at which hpu_backend would cut a graph in two
