"""Ends the engine when any of its ranks raises.

vLLM logs a worker's exception and takes the next call. The ranks are then out of step, so they
give wrong tokens or wait for each other.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

from torch.distributed import DistError, distributed_c10d
from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc
from vllm.v1.serial_utils import run_method

from hpu_attn.vllm_plugin.versions.wrapping import add, wrap

logger = logging.getLogger(__name__)

_RUN = "run_watched_call"
_FAILED_KEY = "hpu_attn_failed_rank"  # in the store at which the ranks of all nodes have met
_SECONDS_TO_REPORT = 2.0  # for the engine to read the error, and other nodes to see the key
_SECONDS_BETWEEN_LOOKS = 0.5


class _WatchedCalls:
    """Stands between a worker and its queue. After a call that has raised, it ends the process."""

    def __init__(self, process: WorkerProc) -> None:
        self._worker = process.worker
        self._rank = process.rank
        self._has_failed = False

    def take(self, dequeue: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """By now vLLM has logged the error, and has sent it to the engine if that waits for it."""
        if self._has_failed:
            logger.critical("Rank %d has raised the error above, so the engine ends.", self._rank)
            with suppress(DistError):
                distributed_c10d._get_default_store().set(_FAILED_KEY, str(self._rank))
            time.sleep(_SECONDS_TO_REPORT)
            os._exit(1)  # An orderly end would wait for the other ranks in the groups' barriers.
        *call_id, method, arguments, keywords, output_rank = dequeue(*args, **kwargs)
        return *call_id, _RUN, (method, arguments, keywords), {}, output_rank

    def run(self, method: str | bytes, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        try:
            return run_method(self._worker, method, arguments, keywords)
        except Exception:
            self._has_failed = True
            raise


def watch_calls(process: WorkerProc) -> None:
    calls = _WatchedCalls(process)
    add(process.worker, _RUN, calls.run)
    wrap(process.rpc_broadcast_mq, "dequeue", calls.take)
    if process.worker.vllm_config.parallel_config.nnodes > 1:
        threading.Thread(target=_end_with_other_nodes, name="rank-watch", daemon=True).start()


def _end_with_other_nodes() -> None:
    """vLLM watches only the processes of its own node."""
    store = distributed_c10d._get_default_store()
    with suppress(DistError):  # The store is gone once the first rank has ended.
        while not store.check([_FAILED_KEY]):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        logger.critical("Rank %s has failed, so this one ends.", store.get(_FAILED_KEY).decode())
        time.sleep(_SECONDS_TO_REPORT)
        os._exit(1)


def watch_workers(executor: MultiprocExecutor, *args: Any, **kwargs: Any) -> None:
    workers = [handle.proc for handle in executor.workers]
    threading.Thread(target=_kill_survivors, args=[workers], name="rank-watch", daemon=True).start()


def _kill_survivors(workers: list[BaseProcess]) -> None:
    """On cards they wait in a collective for the one that has failed, and heed no other signal."""
    running = {worker.sentinel: worker for worker in workers}
    while running:
        sentinel: Any = connection.wait(list(running))[0]
        ended = running.pop(sentinel)
        while ended.exitcode is None:  # It closes its files a moment before it has a status.
            time.sleep(0.01)
        if ended.exitcode != 0:
            for survivor in running.values():
                survivor.kill()
            return
