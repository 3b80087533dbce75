"""Ties the processes of an engine together, so that none waits for a part that has gone."""

import inspect
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from vllm.utils.system_utils import kill_process_tree
from vllm.v1.engine import utils as engine_start

logger = logging.getLogger(__name__)


def guard_process(*args: Any, **kwargs: Any) -> None:
    """End this process if one of its threads dies, or its parent."""
    threading.excepthook = _end_after_thread
    if multiprocessing.parent_process():
        # A fork would report its signals to the server's event loop, which takes them for its own.
        signal.set_wakeup_fd(-1)
    end_with_parent()


def guard_api_server(*args: Any, client_addresses: Any = None, **kwargs: Any) -> None:
    if client_addresses:  # It is one of several, and their parent holds the engine.
        end_with_parent()


def _end_after_thread(death: threading.ExceptHookArgs) -> NoReturn:
    try:
        name = death.thread.name if death.thread else "unknown"
        message = "The thread %r has died, so this process ends."
        logger.critical(message, name, exc_info=death.exc_value)
    finally:
        os._exit(1)


def end_with_parent() -> None:
    """A parent that is killed cannot end its children, and they would keep the device."""
    parent = multiprocessing.parent_process()
    if parent is None:  # Ray has started this process, and ends it.
        return

    def wait() -> NoReturn:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, name="parent-watch", daemon=True).start()


def wait_for_start(wait: Callable[..., None], *args: Any) -> None:
    """Wait for the engines to start, and kill them on a signal."""
    arguments = inspect.signature(wait).bind(*args).arguments
    arguments["coordinated_dp"] = False  # Our replicas are independent, also with experts.
    try:
        wait(**arguments)
    except (KeyboardInterrupt, SystemExit):  # A server raises one of them for SIGTERM too.
        # From 0.30 the manager of the engines is within another argument.
        for argument in args:
            engines = getattr(argument, "engine_manager", argument)
            if isinstance(engines, engine_start.CoreEngineProcManager):
                for process in engines.processes:
                    kill_process_tree(process.pid)
        raise SystemExit(130) from None


def monitor_workers(monitor: Callable[..., None], executor: Any, inline: bool = False) -> None:
    """End a headless node with a status of 1 after a worker's death."""
    monitor(executor, inline)
    if inline and executor.is_failed:
        raise SystemExit(1)
