"""How a suite is timed."""

import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpu_attn import native
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings
from hpu_attn.device.base import Device
from hpu_attn.device.registry import profile_for
from hpu_attn.tools.bench.processor import last_level_bytes
from hpu_attn.tools.bench.question import Question
from hpu_attn.tools.bench.results import Timing


class WrongResultError(ValueError):
    """A rival's output is wrong, so its time would mean nothing."""


@dataclass(frozen=True)
class Harness:
    device: Device
    repeats: int
    quick: bool = False  # small cases only: it shows that a suite runs, not how fast
    model: str = ""  # for the suites that run vLLM
    question: Question | None = None  # for the sweep

    @property
    def on_cpu(self) -> bool:
        return self.device.torch_device.type == "cpu"

    @property
    def profile(self) -> Profile:
        """The one that would serve here, and so the one whose estimates a measurement corrects."""
        return profile_for(self.device, Settings.from_env())

    @property
    def kernels(self) -> list[str]:
        return ["fused", "portable"] if self.on_cpu and native.library() else ["portable"]

    @property
    def queue_length(self) -> int:
        """How many calls to queue so that a card is never left waiting for the host."""
        return 1 if self.on_cpu else 8

    def hardware(self) -> dict[str, Any]:
        """What a time depends on, beside the processor and the packages."""
        facts = {"device": self.device.runtime.profile_name(), "threads": torch.get_num_threads()}
        if self.on_cpu and (caches := last_level_bytes()):
            facts["last_level_cache_mb"] = caches >> 20
        if "fused" in self.kernels:
            facts["build"] = native.build()
        if self.device.graphs.by_default:
            facts["graphs"] = self.device.graphs.name
        return facts

    def as_served(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """From a graph, on a device that serves from graphs."""
        if not self.device.graphs.by_default:
            return compute
        output = torch.empty_like(compute())

        def program() -> None:
            output.copy_(compute())

        replay = self.device.graphs.capture(program)

        def run() -> Tensor:
            replay()
            return output

        return run

    def race(self, rivals: Mapping[str, Callable[[], Any]], queued: int = 1) -> dict[str, Timing]:
        """Time the rivals in turns, in shuffled order, so that drift and caches favour none.

        A turn queues so many calls before it waits for the device, and a time is that of one.
        """
        times: dict[str, list[float]] = {name: [] for name in rivals}
        order = random.Random(0)
        for _ in range(1 + self.repeats):
            for name in order.sample(list(rivals), len(rivals)):
                started = time.perf_counter()
                for _ in range(queued):
                    kept = rivals[name]()  # A lazy device computes only what is still referred to.
                    self.device.runtime.launch()
                self.device.runtime.synchronize()
                times[name].append((time.perf_counter() - started) * 1000 / queued)
                del kept
        return {name: summarise(own[1:]) for name, own in times.items()}


def check_result(name: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise unless the relative error is within the tolerance, which that of a NaN never is."""
    error = float((result.cpu() - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise WrongResultError(f"{name} has a relative error of {error:.2g}.")


def summarise(milliseconds: list[float]) -> Timing:
    return Timing(*np.percentile(milliseconds, [50, 25, 75]).tolist())


@contextmanager
def flags(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
