"""Fails /health while requests wait and the engine of any replica ends no step.

The engine answers a call only between two steps, and through the same threads as its tokens. So
the front end calls it while requests wait, and watches how long the answer takes.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import vllm.envs
from vllm.config import VllmConfig
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCoreProc

from hpu_attn.config.settings import Settings
from hpu_attn.vllm_plugin import metrics
from hpu_attn.vllm_plugin.versions.wrapping import replace

logger = logging.getLogger(__name__)

NOT_WAITING = None  # an engine core's `waits_since` at its start
_SECONDS_BETWEEN_CALLS = 1
_SECONDS_BETWEEN_LOOKS = 0.1  # at whether the engines' processes run
_BUSY_SHARE_OF_A_CORE = 0.05  # Threads that only poll stay below it.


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


@dataclass(frozen=True)
class Replica:
    """One engine, as an API server knows it."""

    call: Callable[[str], Awaitable[Any]]  # calls a method of its core
    process: psutil.Process
    numbers: metrics.ReplicaNumbers


async def replicas_of(engine: AsyncLLM) -> list[Replica]:
    client = engine.engine_core
    replicas = []
    for identity, numbers in zip(client.core_engines, metrics.exported_replicas(), strict=True):
        call = partial(client._call_utility_async, engine=identity)
        replicas.append(Replica(call, psutil.Process(await call("process_id")), numbers))
    return replicas


async def fail_once_one_ends(engine: AsyncLLM, replicas: list[Replica]) -> None:
    """Fail the open requests and end the server, unless it is draining."""
    while all(replica.process.is_running() for replica in replicas):
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)  # The same signal may be on its way to us.
    if not engine.drain.has_begun and not engine.errored:
        logger.error("An engine's process has ended, so the server ends.")
        replace(engine.engine_core.resources, "engine_dead", True)
        engine.engine_core.outputs_queue.put_nowait(engine.dead_error)


class StallWatch:
    """Marks a replica as stalled for as long as it is."""

    def __init__(self, engine: AsyncLLM, replica: Replica, patience: Patience) -> None:
        self._engine = engine
        self._replica = replica
        self._patience = patience

    async def run(self) -> None:
        while not self._engine.errored:
            await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
            has_requests = self._engine.output_processor.has_unfinished_requests()
            if has_requests or self._replica.numbers.is_stalled_here:
                await self._call_engine()

    async def _call_engine(self) -> None:
        call = self._replica.call("seconds_of_empty_steps")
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
        core = self._replica.process
        with suppress(psutil.NoSuchProcess):
            for process in (core, *core.children(recursive=True)):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def _report(self, is_stalled: bool) -> None:
        numbers = self._replica.numbers
        _, index = numbers.labels
        if is_stalled and not numbers.is_stalled_here:
            logger.error("Requests wait and engine %s ends no step, so /health fails.", index)
        if numbers.is_stalled_here and not is_stalled:
            logger.warning("Engine %s has gone on, and no longer fails /health.", index)
        numbers.mark_stalled(is_stalled)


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
    if any(replica.is_stalled for replica in metrics.exported_replicas()):
        raise engine.dead_error
