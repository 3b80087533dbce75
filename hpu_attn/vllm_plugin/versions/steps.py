"""The output of vLLM's scheduler as a `Step`, and a `StepOutput` as vLLM's."""

import math
from dataclasses import dataclass, field
from itertools import accumulate, chain, compress

import numpy as np
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from hpu_attn.engine.sampling import SamplingParams
from hpu_attn.engine.step import Grammar, Image, NewRequest, Step, StepOutput, WaitForOutput
from hpu_attn.vllm_plugin.translation.params import sampling_params
from hpu_attn.vllm_plugin.translation.pooling import pooling_params, with_token_types
from hpu_attn.vllm_plugin.versions import since
from hpu_attn.vllm_plugin.versions.lora import digest_of_adapter
from hpu_attn.vllm_plugin.versions.wrapping import overrides, replace

_RESUMES_AS_NEW = since("0.35")  # Earlier, a preempted request returns among the known ones.


def step_of(output: SchedulerOutput, is_encoder: bool = False) -> Step:
    cached = output.scheduled_cached_reqs
    has_grown = cached.new_block_ids  # It has None for a request without new blocks.
    added_blocks = dict(compress(zip(cached.req_ids, cached.new_block_ids, strict=True), has_grown))
    new = {}
    histories = {}
    block_tables = {}
    images = {}
    if not _RESUMES_AS_NEW:
        histories = dict(cached.all_token_ids)
        block_tables = {id: added_blocks.pop(id) for id in cached.resumed_req_ids}
    for request in output.scheduled_new_reqs:
        prompt = request.prompt_token_ids
        history = request.prefill_token_ids if _RESUMES_AS_NEW else prompt
        histories[request.req_id] = history
        block_tables[request.req_id] = request.block_ids
        if request.mm_features:
            images[request.req_id] = [_image_of(feature) for feature in request.mm_features]
        if is_encoder:  # It has token types, and no blocks.
            histories[request.req_id] = with_token_types(prompt, request.pooling_params)
            block_tables[request.req_id] = [[]]
        if request.pooling_params:
            pooling = pooling_params(request.pooling_params)
            new[request.req_id] = NewRequest(SamplingParams(), len(prompt), pooling=pooling)
        elif len(history) == len(prompt):  # One that has output goes on as it was.
            params = sampling_params(request.sampling_params)
            new[request.req_id] = NewRequest(params, len(prompt), digest_of_adapter(request))

    # In the scheduler's order, a shared block's writer comes before its readers.
    request_ids = list(output.num_scheduled_tokens)
    count = len(request_ids)
    pool_orders = output.kv_connector_metadata
    return Step(
        request_ids=request_ids,
        num_computed_tokens=np.fromiter(_num_computed_tokens(output, request_ids), np.int64, count),
        num_scheduled_tokens=np.fromiter(output.num_scheduled_tokens.values(), np.int64, count),
        new=new,
        finished=output.finished_req_ids,
        preempted=output.preempted_req_ids or (),
        block_tables=block_tables,
        histories=histories,
        images=images,
        freed_images=output.free_encoder_mm_hashes,
        added_blocks=added_blocks,
        loaded_blocks=pool_orders.loaded_ids() if pool_orders else {},
        relayed_tokens=dict(zip(cached.req_ids, cached.new_token_ids, strict=False)),
        drafts=output.scheduled_spec_decode_tokens,
        unsettled_drafts=getattr(output, "unsettled_drafts", {}),  # from `drafts.py`
        drafts_wanted=output.num_spec_tokens_to_schedule,
    )


def _image_of(feature: MultiModalFeatureSpec) -> Image:
    placeholder = feature.mm_position
    positions = placeholder.offset + np.arange(placeholder.length)
    if placeholder.is_embed is not None:  # The others are text, such as the ends of its rows.
        positions = positions[placeholder.is_embed.numpy()]
    fields = feature.data.get_data()
    columns = 0
    if "image_grid_thw" in fields:  # This grid is of patches, and a square of them is one token.
        _, height, width = fields["image_grid_thw"].tolist()
        columns = width // math.isqrt(height * width // len(positions))
    return Image(feature.identifier, positions, fields, columns)


def _num_computed_tokens(output: SchedulerOutput, request_ids: list[str]) -> list[int]:
    cached = output.scheduled_cached_reqs
    if cached.req_ids == request_ids:  # as in every steady decode
        return cached.num_computed_tokens
    by_id = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    for request in output.scheduled_new_reqs:
        by_id[request.req_id] = request.num_computed_tokens
    return [by_id[id] for id in request_ids]


def grammar_of(output: GrammarOutput | None) -> Grammar | None:
    if not output:
        return None
    request_ids = output.structured_output_request_ids
    return Grammar(request_ids, output.grammar_bitmask, mask_stride(output))


def mask_stride(output: GrammarOutput) -> int | None:
    """From 0.35 each request has as many rows of the bitmask, whatever its drafts."""
    if not since("0.35"):
        return None
    return len(output.grammar_bitmask) // len(output.structured_output_request_ids)


def advance_loads(output: SchedulerOutput) -> None:
    """Call it once the step's blocks are placed, and `start_saves` once its work is launched."""
    if has_kv_transfer_group():
        connector = get_kv_transfer_group()
        connector.bind_connector_metadata(output.kv_connector_metadata)
        connector.start_load_kv(None)


def start_saves() -> KVConnectorOutput | None:
    if not has_kv_transfer_group():
        return None
    connector = get_kv_transfer_group()
    transfers = KVConnectorOutput()
    connector.wait_for_save()
    replace(transfers, "kv_connector_worker_meta", connector.build_connector_worker_meta())
    connector.clear_connector_metadata()
    return transfers


@overrides(adds=[] if since("0.35") else ["get_kv_connector_output"])
class PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, wait: WaitForOutput, transfers: KVConnectorOutput | None) -> None:
        self._wait = wait
        self._transfers = transfers

    def get_output(self) -> ModelRunnerOutput:
        return runner_output(self._wait(), self._transfers)

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._transfers


@overrides(adds=["drafts_wanted"])
@dataclass
class _RunnerOutput(ModelRunnerOutput):
    failures: dict[str, str] = field(default_factory=dict)  # for `failures.py`
    drafts_wanted: int | None = None  # for `drafts.py`


def runner_output(output: StepOutput, transfers: KVConnectorOutput | None) -> ModelRunnerOutput:
    indices = {}
    if not since("0.35"):
        indices["req_id_to_index"] = dict(
            zip(output.request_ids, range(len(output.request_ids)), strict=True)
        )
    pooled = [output.pooled.get(id) for id in output.request_ids] if output.pooled else None
    return _RunnerOutput(
        req_ids=output.request_ids,
        sampled_token_ids=output.tokens,
        logprobs=_logprobs(output),
        prompt_logprobs_dict={
            id: LogprobsTensors(*map(_sendable, arrays))
            for id, arrays in output.prompt_logprobs.items()
        },
        pooler_output=pooled,
        kv_connector_output=transfers,
        failures=output.failures,
        drafts_wanted=output.drafts_wanted,
        **indices,
    )


def _sendable(array: np.ndarray) -> torch.Tensor:
    """vLLM sends a tensor as a view of its bytes, for which its last stride has to be 1.

    With fewer than two elements an array has any strides, and `contiguous` leaves them.
    """
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)


def _logprobs(output: StepOutput) -> LogprobsLists | None:
    """vLLM takes one row for each sampled token, all padded to one width."""
    if not output.logprobs:
        return None
    by_request = [output.logprobs.get(id, ()) for id in output.request_ids]
    rows = list(chain.from_iterable(by_request))
    if not rows:
        return None
    shape = (len(rows), max(len(row.token_ids) for row in rows))
    token_ids = np.zeros(shape, np.int32)
    values = np.full(shape, -np.inf, np.float32)
    for i, row in enumerate(rows):
        token_ids[i, : len(row.token_ids)] = row.token_ids
        values[i, : len(row.values)] = row.values
    ranks = np.array([row.rank for row in rows])
    first_rows = list(accumulate(map(len, by_request), initial=0))
    return LogprobsLists(token_ids, values, ranks, first_rows)
