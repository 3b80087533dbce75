"""vLLM's torch profiler, which knows the activities of a CPU and a GPU but not those of a Gaudi."""

from collections.abc import Sequence
from typing import Any

import torch


def torch_profiler(config: Any, name: str, rank: int, activities: Sequence[str]) -> Any:
    """`config` is vLLM's ProfilerConfig, and `name` begins the name of the trace's file."""
    from vllm.profiler.wrapper import TorchProfilerActivityMap, TorchProfilerWrapper

    for activity in activities:
        TorchProfilerActivityMap[activity] = getattr(torch.profiler.ProfilerActivity, activity)
    return TorchProfilerWrapper(config, name, rank, list(activities))
