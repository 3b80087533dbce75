"""The parent of several API servers, which starts them and the engines, and ends them all."""

import multiprocessing
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from vllm.utils.system_utils import kill_process_tree

from hpu_attn.vllm_plugin import metrics
from hpu_attn.vllm_plugin.versions.server import SECONDS_FOR_LAST_ANSWERS

_A_WEEK = 7 * 24 * 3600


def supervise(run: Callable[[Namespace], None], args: Namespace) -> None:
    # Each API server makes its own configuration from these arguments.
    args.additional_config = metrics.with_file_name(args.additional_config)
    # vLLM's 10 minutes are too few for a warm-up, and this process notices an engine that dies.
    os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(_A_WEEK))
    try:
        run(args)
    finally:
        # After a start that has failed or was interrupted, they would go on waiting.
        for child in multiprocessing.active_children():
            kill_process_tree(child.pid)
        metrics.remove_files(args.additional_config)


def wait_for_last_answers(
    shutdown: Callable[..., None], servers: Any, timeout: float | None = None
) -> None:
    """The servers themselves drain until the timeout, and then fail the calls that are open."""
    shutdown(servers, (timeout or 0) + SECONDS_FOR_LAST_ANSWERS)
