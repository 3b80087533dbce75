"""Ties the processes of an engine together, so that none waits for a part that has gone."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from vllm.utils.system_utils import kill_process_tree
from vllm.v1.engine import utils as engine_start
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc

from hpu_attn.vllm_plugin.versions import rank_failures
from hpu_attn.vllm_plugin.versions.wrapping import precede, wrap

logger = logging.getLogger(__name__)


def install() -> None:
    precede(EngineCoreProc, "__init__", _guard_process)
    precede(WorkerProc, "__init__", _guard_process)
    precede(AsyncLLM, "__init__", _guard_api_server)
    wrap(engine_start, "wait_for_engine_startup", _wait_for_start)
    wrap(MultiprocExecutor, "start_worker_monitor", _monitor_workers)
    rank_failures.install()


def _guard_process(*args: Any, **kwargs: Any) -> None:
    """End this process if one of its threads dies. vLLM notices only the end of a process."""
    threading.excepthook = _end_after_thread
    _end_with_parent()


def _guard_api_server(*args: Any, client_addresses: Any = None, **kwargs: Any) -> None:
    if client_addresses:  # It is one of several, and their parent holds the engine.
        _end_with_parent()


def _end_after_thread(death: threading.ExceptHookArgs) -> NoReturn:
    try:
        name = death.thread.name if death.thread else "unknown"
        message = "The thread %r has died, so this process ends."
        logger.critical(message, name, exc_info=death.exc_value)
    finally:
        os._exit(1)


def _end_with_parent() -> None:
    """A parent that is killed cannot end its children, and they would keep the device."""
    parent = multiprocessing.parent_process()
    if parent is None:  # Ray has started this process, and ends it.
        return

    def wait() -> NoReturn:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, name="parent-watch", daemon=True).start()


def _wait_for_start(wait: Callable[..., None], *args: Any) -> None:
    """Stop on a signal. vLLM would swallow it here, and its workers would finish their warm-up."""
    try:
        wait(*args)
    except KeyboardInterrupt:  # The server raises it for SIGTERM too.
        # From 0.30 it is within another.
        managers = (getattr(x, "engine_manager", x) for x in args)
        for engines in (x for x in managers if isinstance(x, engine_start.CoreEngineProcManager)):
            for process in engines.processes:
                kill_process_tree(process.pid)
        raise SystemExit(130) from None


def _monitor_workers(monitor: Callable[..., None], executor: Any, inline: bool = False) -> None:
    """A headless node waits here, and would end with a status of 0 after a worker's death."""
    monitor(executor, inline)
    if inline and executor.is_failed:
        raise SystemExit(1)
