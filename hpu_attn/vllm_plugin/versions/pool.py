"""The part of our scheduler that deals with the KV pool's transfers, which outlast a step."""

from collections.abc import Collection
from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.cache_specs import narrowest_window
from hpu_attn.vllm_plugin.versions.outputs import append_outputs
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace

_Outputs = dict[int, EngineCoreOutputs]  # by client


def resumed_ids(output: SchedulerOutput) -> Collection[str]:
    """Of the requests that vLLM counts as known. From 0.35, one that resumes counts as new."""
    return () if since("0.35") else output.scheduled_cached_reqs.resumed_req_ids


def state_tables(config: KVCacheConfig) -> list[int]:
    """Give the numbers of the block tables that hold checkpoints of recurrent states."""
    numbers = []
    for number, group in enumerate(config.kv_cache_groups):
        if since("0.35"):
            holds_states = isinstance(group.manager_config.params, managers.MambaManager.Params)
        else:
            holds_states = isinstance(group.kv_cache_spec, MambaSpec)
        if holds_states:
            numbers.append(number)
    return numbers


def keeps_part_of_a_load(config: KVCacheConfig) -> bool:
    """Whether a request can go on from the first block that failed to load.

    Otherwise it starts again from nothing, since a load has only the windows and the recurrent
    states of its own end.
    """
    return not (narrowest_window(config) or state_tables(config))


def end_a_chunk_at(request: Request, position: int) -> None:
    """Have vLLM stop a prompt at this end of a block, as it does where cached prompts part."""
    replace(request, "shared_prefix_boundary", max(position, request.shared_prefix_boundary))


@overrides(adds=["_after_the_saves"])
class PoolScheduler(Scheduler):
    """It stands first among our scheduler's bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pool = self.connector and self.connector.scheduler_half
        self._held_outputs: _Outputs = {}
        replace(self, "defer_block_free", False)
        replace(self, "defer_async_loads", False)
        replace(self, "has_mamba_layers", False)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._pool:
            self._pool.begin_step(nothing_runs=not self.running)
        return super().schedule(*args, **kwargs)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> _Outputs:
        if not self._pool:
            return super().update_from_output(scheduler_output, model_runner_output)
        transfers = model_runner_output.kv_connector_output
        finished, invalid = self._pool.receive(transfers.kv_connector_worker_meta)
        replace(transfers, "finished_recving", finished)
        replace(transfers, "invalid_block_ids", invalid)
        return self._after_the_saves(
            super().update_from_output(scheduler_output, model_runner_output)
        )

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """A request that waits with the blocks of a load gives them up, as if it had failed."""
        if self._pool and reset_running_requests:
            for request, had_ended in self._pool.give_up_loads():
                self.kv_cache_manager.free(request)
                request.num_computed_tokens = 0
                request.status = RequestStatus.WAITING_FOR_REMOTE_KVS
                self.failed_recving_kv_req_ids.add(request.request_id)
                if had_ended:
                    self.finished_recving_kv_req_ids.add(request.request_id)
        return super().reset_prefix_cache(reset_running_requests, reset_connector)

    def _after_the_saves(self, outputs: _Outputs) -> _Outputs:
        """An engine in its caller's process takes no more steps once its last request is answered.

        So that answer waits for the saves, which are then in the store and in the counters.
        """
        for client, held in self._held_outputs.items():
            if newer := outputs.get(client):
                append_outputs(held, newer)
                if held.scheduler_stats and (stats := newer.scheduler_stats):
                    held.scheduler_stats.kv_connector_stats = stats.kv_connector_stats
        outputs = outputs | self._held_outputs
        if self._pool.is_in_caller and self._pool.is_saving and not self.has_unfinished_requests():
            self._held_outputs = outputs
            return {}
        self._held_outputs = {}
        return outputs
