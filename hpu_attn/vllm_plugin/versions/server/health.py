"""Fails /health while requests wait and the engine ends no step.

The engine answers a call only between two steps, and through the same threads as its tokens. So
the front end calls it while requests wait, and watches how long the answer takes.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import vllm.envs
from prometheus_client import Gauge
from vllm.config import VllmConfig
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCoreProc

from hpu_attn.config.settings import Settings

logger = logging.getLogger(__name__)

NOT_WAITING = None  # an engine core's `waits_since` at its start
NOT_STALLED = False  # an AsyncLLM's `is_stalled` at its start
_SECONDS_BETWEEN_CALLS = 1
_BUSY_SHARE_OF_A_CORE = 0.05  # Threads that only poll stay below it.
_STALLED = Gauge(
    "hpu_attn:engine_stalled",
    "1 while /health fails because requests wait and no step ends.",
    ["model_name", "engine"],
    multiprocess_mode="livemax",
)


@dataclass(frozen=True)
class Patience:
    """How many seconds may pass without the end of a step."""

    busy: float  # while the engine's processes use the CPU
    idle: float  # while they do not, so that they neither compute nor compile

    @classmethod
    def of(cls, config: VllmConfig) -> "Patience":
        step = vllm.envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
        busy = 6 * step if Settings.from_env().skip_warmup else step
        ranks = config.parallel_config
        sees_every_rank = ranks.nnodes == 1 and not ranks.use_ray
        return cls(busy=busy, idle=step / 10 if sees_every_rank else busy)


def process_id(core: EngineCoreProc) -> int:
    return os.getpid()


async def engine_process(engine: AsyncLLM) -> psutil.Process:
    return psutil.Process(await engine.engine_core.call_utility_async("process_id"))


class StallWatch:
    """Keeps `is_stalled` of an AsyncLLM up to date."""

    def __init__(self, engine: AsyncLLM, process: psutil.Process, patience: Patience) -> None:
        self._engine = engine
        self._process = process
        self._patience = patience
        self._gauge = _STALLED.labels(engine.model_config.served_model_name, "0")

    async def run(self) -> None:
        while not self._engine.errored:
            await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
            if self._engine.is_stalled or self._engine.output_processor.has_unfinished_requests():
                await self._call_engine()

    async def _call_engine(self) -> None:
        call = self._engine.engine_core.call_utility_async("seconds_of_empty_steps")
        answer = asyncio.ensure_future(call)
        asked_at = time.monotonic()
        await asyncio.wait([answer], timeout=_SECONDS_BETWEEN_CALLS)
        interval = min(self._patience.idle, self._patience.busy / 10)
        worked_at = time.monotonic()
        while not answer.done():
            used = self._cpu_seconds()
            await asyncio.wait([answer], timeout=interval)
            now = time.monotonic()
            if self._cpu_seconds() - used > _BUSY_SHARE_OF_A_CORE * interval:
                worked_at = now
            is_idle = now - worked_at >= self._patience.idle
            if not answer.done() and (is_idle or now - asked_at > self._patience.busy):
                self._report(is_stalled=True)
        if not answer.exception():  # An engine that shuts down refuses every call.
            self._report(is_stalled=answer.result() > self._patience.busy)

    def _cpu_seconds(self) -> float:
        """What the engine and its workers have used so far."""
        total = 0.0
        with suppress(psutil.NoSuchProcess):
            for process in (self._process, *self._process.children(recursive=True)):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def _report(self, is_stalled: bool) -> None:
        if is_stalled and not self._engine.is_stalled:
            logger.error("Requests wait and the engine ends no step, so /health fails.")
        if self._engine.is_stalled and not is_stalled:
            logger.warning("The engine has gone on, so /health passes again.")
        self._engine.is_stalled = is_stalled
        self._gauge.set(is_stalled)


def note_empty_steps(step: Callable[..., bool], core: EngineCoreProc) -> bool:
    """Take a step, and note since when steps compute nothing for the requests that wait.

    The scheduler does not count requests that are paused, or that wait for their client's input.
    """
    computed = step(core)
    if computed or not core.scheduler.has_unfinished_requests():
        core.waits_since = None
    elif core.waits_since is None:
        core.waits_since = time.monotonic()
    return computed


def seconds_of_empty_steps(core: Any) -> float:
    if core.waits_since is None or not core.scheduler.has_unfinished_requests():
        return 0.0
    return time.monotonic() - core.waits_since


def fail_while_stalled(engine: AsyncLLM) -> None:
    if engine.is_stalled:
        raise engine.dead_error
