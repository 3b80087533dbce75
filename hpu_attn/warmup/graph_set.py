"""The graphs of one model: one way to run a job, for warm-up, capture and serving."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from hpu_attn.device.base import Device
from hpu_attn.device.graphs import Program
from hpu_attn.errors import CompilationError, InputError
from hpu_attn.planning.batch import Ints
from hpu_attn.settings import Settings

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """Device work of one fixed shape, steered by one array of integers."""

    key: Hashable  # its str() names the shape in logs
    program: Callable[[Tensor], None]
    # Inputs with which the program changes nothing. A capture runs on these, since it may run the
    # program any number of times.
    idle_inputs: Callable[[], Ints]


@dataclass(frozen=True)
class WarmUpSummary:
    warmed: int
    captured: int
    seconds: float
    graph_bytes: int

    def __str__(self) -> str:
        return (
            f"Warmed {self.warmed} shapes in {self.seconds:.1f} s; {self.captured} are held as "
            f"graphs, in {self.graph_bytes / 2**20:.0f} MiB."
        )


class GraphSet:
    """With `capture` off, jobs run eagerly on the same static buffers.

    `agree` gives the largest of all ranks' numbers. Ranks must capture the same jobs, or their
    collectives would fall out of step.
    """

    def __init__(
        self,
        device: Device,
        settings: Settings,
        capture: bool,
        agree: Callable[[int], int] = lambda number: number,
    ) -> None:
        if settings.skip_warmup and settings.full_warmup:
            raise InputError("VLLM_SKIP_WARMUP and VLLM_FULL_WARMUP are both true. Unset one.")
        self._device, self._settings, self._capture, self._agree = device, settings, capture, agree
        self._ready: dict[Hashable, tuple[Tensor, Program]] = {}
        self._compiled_before = device.compilations()
        self.late_compilations = 0

    def warm_up(self, jobs: Sequence[Job], budget: int, progress: bool = True) -> WarmUpSummary:
        """Compile `jobs` in order, and capture them until their graphs take `budget` bytes.

        Put the largest first: the others then reuse its memory.
        """
        started, before = time.perf_counter(), self._device.bytes_in_use()
        jobs = [] if self._settings.skip_warmup else [j for j in jobs if j.key not in self._ready]
        captured = used = 0
        for job in tqdm(jobs, "Warming up", unit="shape", disable=not (jobs and progress)):
            capture = self._capture and not self._agree(int(used >= budget))
            self._prepare(job, capture)
            if capture:
                captured, used = captured + 1, max(0, self._device.bytes_in_use() - before)
        self._compiled_before = self._device.compilations()
        summary = WarmUpSummary(len(jobs), captured, time.perf_counter() - started, used)
        logger.info(
            "%s", "Warm-up is off (VLLM_SKIP_WARMUP)." if self._settings.skip_warmup else summary
        )
        if self._capture and captured < len(jobs):
            self._capture = False
            logger.warning(
                "%d shapes run without a graph, since the budget of %.0f MiB is spent. "
                "Raise VLLM_GRAPH_RESERVED_MEM to capture them.",
                len(jobs) - captured,
                budget / 2**20,
            )
        return summary

    def run(self, job: Job, inputs: Ints) -> None:
        if job.key not in self._ready:
            self._count_late(job.key, 1)
            self._prepare(job, self._capture)
            self._compiled_before = self._device.compilations()
        buffer, replay = self._ready[job.key]
        # A blocking copy from a fresh array: there is no staging buffer to refill too early.
        buffer.copy_(torch.from_numpy(inputs))
        replay()
        self._device.end_step()
        self.check_for_compilation(job.key)

    def check_for_compilation(self, during: object) -> None:
        """Account for anything that the device has compiled since the last check."""
        now = self._device.compilations()
        count, self._compiled_before = now - self._compiled_before, now
        if count:
            self._count_late(during, count)

    def _prepare(self, job: Job, capture: bool) -> None:
        with torch.inference_mode(False):
            buffer = torch.tensor(job.idle_inputs(), device=self._device.torch_device)
        program: Program = partial(job.program, buffer)
        replay = self._device.capture(program) if capture else program
        replay()  # Some back ends compile on the first call.
        self._device.end_step()
        self._device.synchronize()
        self._ready[job.key] = buffer, replay

    def _count_late(self, shape: object, count: int) -> None:
        self.late_compilations += count
        if self._settings.full_warmup:
            raise CompilationError(f"Not warmed up, and VLLM_FULL_WARMUP is true: {shape}.")
        logger.warning("Compiling after warm-up (%d so far): %s.", self.late_compilations, shape)
