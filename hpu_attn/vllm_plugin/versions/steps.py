"""The output of vLLM's scheduler as a `Step`, and a `StepOutput` as vLLM's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, count

import numpy as np
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from hpu_attn.engine.step import Grammar, NewRequest, Step, StepOutput
from hpu_attn.vllm_plugin.translation.params import sampling_params
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.lora import digest_of_adapter
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace

_RESUMES_AS_NEW = since("0.35")  # Earlier, a preempted request returns among the known ones.


def step_of(output: SchedulerOutput) -> Step:
    known, orders = output.scheduled_cached_reqs, output.kv_connector_metadata
    ids, starts = list(known.req_ids), list(known.num_computed_tokens)
    growing = compress(zip(ids, known.new_block_ids, strict=True), known.new_block_ids)
    new, added, histories, tables = {}, dict(growing), {}, {}
    if not _RESUMES_AS_NEW:
        histories = dict(known.all_token_ids)
        tables = {id: added.pop(id) for id in known.resumed_req_ids}
    for request in output.scheduled_new_reqs:
        id, prompt = request.req_id, request.prompt_token_ids
        histories[id] = request.prefill_token_ids if _RESUMES_AS_NEW else prompt
        tables[id] = request.block_ids
        if len(histories[id]) == len(prompt):  # One that has output goes on as it was.
            params = sampling_params(request.sampling_params)
            new[id] = NewRequest(params, len(prompt), digest_of_adapter(request))
        ids.append(id)
        starts.append(request.num_computed_tokens)
    counts = output.num_scheduled_tokens
    if ids != list(counts):  # In the scheduler's order, a shared block's writer comes first.
        by_id, ids = dict(zip(ids, starts, strict=True)), list(counts)
        starts = [by_id[id] for id in ids]
    return Step(
        ids,
        np.fromiter(starts, np.int64, len(ids)),
        np.fromiter(counts.values(), np.int64, len(ids)),
        new=new,
        finished=output.finished_req_ids,
        preempted=output.preempted_req_ids or (),
        block_tables=tables,
        histories=histories,
        added_blocks=added,
        loaded_blocks=orders.loaded_ids() if orders else {},
        relayed_tokens=dict(zip(known.req_ids, known.new_token_ids, strict=False)),
        # vLLM pads a request that starts at its last token with drafts of -1. Those are no tokens,
        # so nothing that is sampled can agree with them.
        drafts=output.scheduled_spec_decode_tokens,
        drafts_wanted=output.num_spec_tokens_to_schedule,
    )


def grammar_of(output: GrammarOutput | None) -> Grammar | None:
    if not output:
        return None
    ids, bitmask = output.structured_output_request_ids, output.grammar_bitmask
    return Grammar(ids, bitmask, len(bitmask) // len(ids) if since("0.35") else None)


@contextmanager
def pool_transfers(output: SchedulerOutput) -> Iterator[KVConnectorOutput | None]:
    """Advances the loads on entry, and starts the saves on exit unless the forward pass failed."""
    if not has_kv_transfer_group():
        yield None
        return
    connector, transfers = get_kv_transfer_group(), KVConnectorOutput()
    connector.bind_connector_metadata(output.kv_connector_metadata)
    connector.start_load_kv(None)
    yield transfers
    connector.wait_for_save()
    replace(transfers, "kv_connector_worker_meta", connector.build_connector_worker_meta())
    connector.clear_connector_metadata()


@overrides(adds=[] if since("0.35") else ["get_kv_connector_output"])
class PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, wait: Callable[[], StepOutput], transfers: KVConnectorOutput | None) -> None:
        self._wait, self._transfers = wait, transfers

    def get_output(self) -> ModelRunnerOutput:
        return runner_output(self._wait(), self._transfers)

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._transfers


@overrides()
@dataclass
class _RunnerOutput(ModelRunnerOutput):
    failures: dict[str, str] = field(default_factory=dict)  # for `failures.py`


def runner_output(output: StepOutput, transfers: KVConnectorOutput | None) -> ModelRunnerOutput:
    indices = {} if since("0.35") else {"req_id_to_index": dict(zip(output.ids, count()))}
    return _RunnerOutput(
        req_ids=output.ids,
        sampled_token_ids=output.tokens,
        logprobs=_logprobs(output),
        prompt_logprobs_dict={
            id: LogprobsTensors(*map(_sendable, arrays))
            for id, arrays in output.prompt_logprobs.items()
        },
        kv_connector_output=transfers,
        failures=output.failures,
        **indices,
    )


def _sendable(array: np.ndarray) -> torch.Tensor:
    """vLLM sends a tensor as a view of its bytes, for which its last stride has to be 1.

    With fewer than two elements an array has any strides, and `contiguous` leaves them.
    """
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)


def _logprobs(output: StepOutput) -> LogprobsLists | None:
    by_request = [output.logprobs.get(id, ()) for id in output.ids] if output.logprobs else []
    if not (rows := [row for own in by_request for row in own]):
        return None
    shape = len(rows), max(len(row.token_ids) for row in rows)
    ids, values = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    for i, row in enumerate(rows):
        ids[i, : len(row.values)], values[i, : len(row.values)] = row.token_ids, row.values
    starts = np.cumsum([0, *map(len, by_request)]).tolist()
    return LogprobsLists(ids, values, np.array([row.rank for row in rows]), starts)
