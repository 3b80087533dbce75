"""The stalls that take minutes to find. `test_processes.py` has the others, on a real server."""

import asyncio
import time
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from hpu_attn.engine.counters import NAMES


@pytest.fixture
def health():
    from hpu_attn.vllm_plugin.versions.server import health

    return health


@pytest.mark.parametrize(
    ("nodes", "skips_warm_up", "busy", "idle"),
    [(1, "false", 300, 30), (1, "true", 1800, 30), (2, "false", 300, 300)],
)
def test_the_limits_allow_for_late_compilations_and_other_nodes(
    health, monkeypatch, nodes, skips_warm_up, busy, idle
):
    monkeypatch.setenv("VLLM_SKIP_WARMUP", skips_warm_up)
    config = SimpleNamespace(parallel_config=SimpleNamespace(nnodes=nodes, use_ray=False))
    assert health.Patience.of(config) == health.Patience(busy=busy, idle=idle)


async def never(method):
    await asyncio.Event().wait()


async def after_a_minute_of_empty_steps(method):
    return 60.0


@pytest.mark.parametrize("answer", [never, after_a_minute_of_empty_steps])
def test_an_engine_that_uses_the_cpu_and_gets_nowhere_is_stalled(health, answer):
    from hpu_attn.vllm_plugin.metrics import ReplicaNumbers

    file = np.zeros((3, len(NAMES) + 2), np.int64)  # of one rank and two API servers
    numbers, of_other_server = (ReplicaNumbers(file, row, ("stuck", "0")) for row in (1, 2))
    process, seconds = Mock(children=lambda recursive: []), count()
    process.cpu_times = lambda: Mock(
        user=next(seconds), system=0, children_user=0, children_system=0
    )

    async def watch_until_stalled():
        patience = health.Patience(busy=0.5, idle=1000)
        replica = health.Replica(answer, process, numbers)
        watch = asyncio.create_task(health.StallWatch(Mock(errored=False), replica, patience).run())
        while not (numbers.is_stalled or watch.done()):
            await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(watch_until_stalled(), 60))
    assert of_other_server.is_stalled


def test_steps_count_as_empty_only_while_a_request_waits_in_vain(health, monkeypatch):
    now = 0
    monkeypatch.setattr(health, "time", Mock(wraps=time, monotonic=lambda: now))
    core, found = Mock(waits_since=None), []
    # Whether a request waits, and whether the step computes a token.
    steps = [(False, False), (True, False), (True, False), (True, True), (True, False)]
    for waits, computes in steps:
        core.scheduler.has_unfinished_requests.return_value = waits
        health.note_empty_steps(Mock(return_value=computes), core)
        now += 10
        found.append(health.seconds_of_empty_steps(core))
    assert found == [0, 10, 20, 0, 10]
