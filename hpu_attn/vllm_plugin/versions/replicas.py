"""Makes vLLM's data-parallel engines independent, also for a model with experts.

vLLM would divide the experts among the replicas, which then take every step together.
"""

from collections.abc import Callable
from multiprocessing import connection
from typing import Any

from vllm.config import ParallelConfig, VllmConfig
from vllm.v1.engine.coordinator import DPCoordinatorProc
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.utils import CoreEngineProcManager

from hpu_attn.vllm_plugin.versions.processes import end_with_parent
from hpu_attn.vllm_plugin.versions.wrapping import overrides


def make_independent(parallel: ParallelConfig) -> None:
    """Leave the settings of one replica, as vLLM does for a dense model."""
    parallel.data_parallel_size = 1
    parallel.data_parallel_size_local = 1
    parallel.data_parallel_rank = 0


def independent_engine(vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> EngineCoreProc:
    parallel = vllm_config.parallel_config
    make_independent(parallel)
    return EngineCoreProc(vllm_config, *args, engine_index=parallel.data_parallel_index, **kwargs)


@overrides()
class Coordinator(DPCoordinatorProc):
    """It only passes the replicas' loads on to the load balancer, and ends with its parent."""

    @staticmethod
    def run_coordinator(*args: Any, **kwargs: Any) -> None:
        end_with_parent()
        DPCoordinatorProc.run_coordinator(*args, **kwargs | {"enable_wave_coordination": False})


def monitor_replicas(monitor: Callable[..., None], engines: CoreEngineProcManager) -> None:
    """Let vLLM end the replicas once one has failed, but not because one has finished its drain."""
    running = {process.sentinel: process for process in engines.processes}
    while running and not engines.manager_stopped.is_set():
        for sentinel in connection.wait(list(running), timeout=1):
            ended = running.pop(sentinel)
            ended.join()
            if ended.exitcode != 0:
                return monitor(engines)
    return monitor(engines)
