"""The part of our scheduler that deals with drafts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from hpu_attn.vllm_plugin.translation.speculation import has_drafter
from hpu_attn.vllm_plugin.versions.pool import state_tables
from hpu_attn.vllm_plugin.versions.steps import mask_stride
from hpu_attn.vllm_plugin.versions.wrapping import add, overrides, replace


@overrides(adds=["_use_count", "_has_room_for_drafts"])
class DraftScheduler(Scheduler):
    """The engine's output says how many drafts would pay, and every rank hears of it from here.

    A user's `num_speculative_tokens_per_batch_size` is followed instead.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._has_drafter = has_drafter(self.vllm_config)
        self._has_checkpoints = bool(state_tables(self.kv_cache_config))
        self._chooses_count = self._has_drafter and self.dynamic_sd_lookup is None
        self._count = self.num_spec_tokens
        if self._has_drafter:
            self._use_count(self.num_spec_tokens)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self.num_spec_tokens:
            for request in self.running:
                if request.spec_token_ids and not self._has_room_for_drafts(request):
                    request.spec_token_ids = []
        return super().schedule(*args, **kwargs)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if self._has_drafter:
            requests = (self.requests[id] for id in scheduler_output.num_scheduled_tokens)
            add(scheduler_output, "unsettled_drafts", _drafts_in_flight(requests))
        super()._update_after_schedule(scheduler_output)

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        """After a draft that the grammar has not seen, vLLM allows every token, and we none.

        The device then does not accept that draft.
        """
        output = super().get_grammar_bitmask(scheduler_output)
        drafts_by_id = scheduler_output.scheduled_spec_decode_tokens
        if not (output and drafts_by_id):
            return output
        # vLLM writes into these rows again, and not into those of a request with fewer drafts.
        bitmask = np.array(output.grammar_bitmask)
        stride = mask_stride(output)
        first_row = 0
        for id in output.structured_output_request_ids:
            drafts = drafts_by_id.get(id, [])
            if -1 in drafts:
                bitmask[first_row + drafts.index(-1) + 1 : first_row + len(drafts) + 1] = 0
            first_row += stride or 1 + len(drafts)
        return GrammarOutput(output.structured_output_request_ids, bitmask)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        count = getattr(model_runner_output, "drafts_wanted", None)
        if self._chooses_count and count not in (None, self._count):
            self._use_count(count)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _use_count(self, count: Any) -> None:
        self._count = count
        if self._chooses_count:
            replace(self, "dynamic_sd_lookup", [count] * (self.max_num_running_reqs + 1))
        # The drafter writes K and V beyond the step's tokens. Tables of checkpoints get no blocks
        # ahead, and all tables must be equally long.
        replace(self, "num_lookahead_tokens", 0 if self._has_checkpoints else count)

    def _has_room_for_drafts(self, request: Request) -> bool:
        """Where there is none, a drafter has proposed nothing."""
        start = request.num_computed_tokens
        count = len(request.spec_token_ids)
        if self._has_drafter and start + count > self.max_model_len:
            return False
        # A checkpoint needs the state at the very end of a block. So the step that ends one has no
        # drafts, and neither has the step before it, which would leave its position open.
        within_block = start % self.block_size
        return not self._has_checkpoints or 0 < within_block < self.block_size - count - 2


def _drafts_in_flight(requests: Iterable[Request]) -> dict[str, int]:
    """A request has a placeholder for each of them, and one for the token that follows."""
    return {
        request.request_id: request.num_output_placeholders - 1
        for request in requests
        if request.num_output_placeholders > 1
    }
