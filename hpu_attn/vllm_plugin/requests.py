"""The worker's copy of the running requests, kept up to date from the scheduler's output."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hpu_attn.planning.batch import Batch, Ints, ceil_div, starts_of

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput

_NO_BLOCKS = np.zeros(0, np.int64)


@dataclass(eq=False)
class Request:
    id: str
    params: "SamplingParams"
    tokens: list[int]  # the prompt, then the output
    prompt_len: int
    blocks: Ints = field(default_factory=lambda: _NO_BLOCKS)  # vLLM's ids; none while preempted
    prompt_logprobs: Any = None  # filled in chunk by chunk
    owes_prompt_logprobs: bool = False


@dataclass(frozen=True)
class Scheduled:
    """One request's share of a step."""

    request: Request
    place: int  # of its first token in the step
    position: int  # of its first token in the sequence
    tokens: list[int]  # the drafts come last
    drafts: list[int]

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def samples(self) -> bool:
        return self.end - len(self.drafts) >= len(self.request.tokens)


class Requests:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._by_id: dict[str, Request] = {}
        # By request: blocks that the KV pool has filled, before the request itself comes here.
        self._loaded: dict[str, Ints] = {}

    def update(self, output: "SchedulerOutput") -> tuple[list[Scheduled], Ints]:
        """The step's work in the scheduler's order, and the blocks allocated for it."""
        for id in output.finished_req_ids:
            self._by_id.pop(id, None)
            self._loaded.pop(id, None)
        for id in output.preempted_req_ids or ():
            if id in self._by_id:
                self._by_id[id].blocks = _NO_BLOCKS
        positions, fresh = {}, [_NO_BLOCKS]
        if orders := output.kv_connector_metadata:
            for id, ids in orders.loaded_ids().items():
                self._loaded[id] = np.array(ids, np.int64)
                fresh.append(self._loaded[id])

        def admit(request: Request, blocks: list[int], position: int) -> None:
            request.blocks = np.array(blocks, np.int64)
            fresh.append(request.blocks[ceil_div(position, self._block_size) :])
            self._loaded.pop(request.id, None)

        for new in output.scheduled_new_reqs:
            prompt, params = new.prompt_token_ids, new.sampling_params
            request = self._by_id[new.req_id] = Request(
                new.req_id, params, list(prompt), len(prompt)
            )
            request.owes_prompt_logprobs = params.prompt_logprobs is not None
            positions[new.req_id] = new.num_computed_tokens
            admit(request, new.block_ids[0], new.num_computed_tokens)

        known = output.scheduled_cached_reqs
        for i, id in enumerate(known.req_ids):
            request = self._by_id[id]
            position = positions[id] = known.num_computed_tokens[i]
            if id in known.resumed_req_ids:
                admit(request, known.new_block_ids[i][0], position)
            elif known.new_block_ids[i]:
                fresh.append(np.array(known.new_block_ids[i][0], np.int64))
                request.blocks = np.append(request.blocks, fresh[-1])
            request.tokens = known.all_token_ids.get(id, request.tokens)
            if known.new_token_ids:  # Pipeline stages that do not sample learn the tokens here.
                news = known.new_token_ids[i]
                request.tokens[position : position + len(news)] = news
            # The scheduler may have dropped a sampled token, as when its prefix cache is reset.
            del request.tokens[request.prompt_len + known.num_output_tokens[i] :]

        step, place = [], 0
        for id, count in output.num_scheduled_tokens.items():
            request, position = self._by_id[id], positions[id]
            # vLLM pads a request that starts at its last token with drafts of -1. Any token will do
            # for them, since a draft stands only if it is also drawn.
            drafts = [max(draft, 0) for draft in output.scheduled_spec_decode_tokens.get(id, [])]
            tokens = request.tokens[position : position + count - len(drafts)] + drafts
            step.append(Scheduled(request, place, position, tokens, drafts))
            place += count
        return step, np.concatenate(fresh)

    def blocks_in_use(self) -> Ints:
        """Those of every running or loaded request, whether or not it is in this step."""
        running = (request.blocks for request in self._by_id.values())
        return np.concatenate([_NO_BLOCKS, *running, *self._loaded.values()])

    def batch(self, step: list[Scheduled], place: Ints) -> Batch:
        """`place` says where each of vLLM's blocks lies in the cache."""
        size = self._block_size
        lengths = np.array([work.end for work in step])
        tables = [work.request.blocks[: ceil_div(work.end, size)] for work in step]
        queries = np.array([len(work.tokens) for work in step])
        starts = starts_of(ceil_div(lengths, size))
        return Batch(place[np.concatenate(tables)], starts, lengths, queries, size)
