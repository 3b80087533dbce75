"""Lets a checkout of a peer be imported on the CPU."""

import os
import sys
from pathlib import Path

DOUBLES = Path(__file__).parents[1] / "doubles"


def prepare(checkout):
    """Call it before vLLM or the peer is imported. It changes the whole process."""
    sys.dont_write_bytecode = True  # The checkout is not ours.
    sys.path[:0] = [str(DOUBLES), str(checkout)]
    os.environ.update(
        VLLM_USE_FAKE_HPU="1",  # The peers' own switch for metadata that the CPU can build.
        VLLM_BUILD="1.21.0.0",  # Too old for their fused softmax, which only a card has.
        VLLM_MODEL_TYPE="llama",
        VLLM_PLUGINS="",
        VLLM_LOGGING_LEVEL="ERROR",
        VLLM_NO_USAGE_STATS="1",
    )
    import habana_frameworks.torch as ht

    if not hasattr(ht.hpu, "Stream"):
        ht.hpu.Stream = object  # It appears in an annotation.
