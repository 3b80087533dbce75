"""vLLM's torch profiler, which knows the activities of a CPU and a GPU but not those of a Gaudi."""

from collections.abc import Sequence
from typing import Any

import torch

from hpu_attn.vllm_plugin.versions.wrapping import edited


def torch_profiler(config: Any, name: str, rank: int, activities: Sequence[str]) -> Any:
    """`config` is vLLM's ProfilerConfig, and `name` begins the name of the trace's file."""
    from vllm.profiler import wrapper

    known_activities = edited(wrapper, "TorchProfilerActivityMap")
    for activity in activities:
        known_activities[activity] = getattr(torch.profiler.ProfilerActivity, activity)
    return wrapper.TorchProfilerWrapper(config, name, rank, list(activities))
