"""Runs a drafter after each step. It never waits for the device.

The host does not know yet how many drafts the step has accepted. So it plans one pass, for the
position of the last new draft if all were. Each draft then runs that plan with a smaller lag.
"""

from collections.abc import Callable
from typing import Generic

import numpy as np
from torch import Tensor
from typing_extensions import NamedTuple

from hpu_attn.attention.planning.batch import Array, Ints, Mask
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.drafting.catch_up import CatchUp
from hpu_attn.engine.drafting.head_writes import HeadWrites
from hpu_attn.engine.drafting.passes import DrafterPasses, step_of_drafter
from hpu_attn.engine.drafting.sampler import DraftSampler
from hpu_attn.engine.drafting.verifier import Verifier
from hpu_attn.engine.heads.lm_head import LmHead
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import Request, ScheduledStep

_NO_ROWS = np.zeros(0, np.int64)


class _Start(NamedTuple, Generic[Array]):
    """What precedes a drafting pass. A lag or a rejection that does not count has padding's row."""

    # By row of the token table. The drafter's lag is the sum of these three.
    lag_rows: Array  # in the model's lags
    rejected_rows: Array  # in the verifier's rejections
    drafts_to_come: Array
    # By request. A head takes its state from the first of these, less the rejections of the second.
    state_indices: Array
    state_rejected_rows: Array


class Proposer:
    """`upkeep` gives the drafter the K and V of the tokens that it has not drafted itself."""

    def __init__(
        self,
        passes: DrafterPasses,
        upkeep: HeadWrites | CatchUp,
        sampler: DraftSampler,
        verifier: Verifier,
        lm_head: LmHead,
        graphs: Graphs,
    ) -> None:
        self.passes = passes
        self._upkeep = upkeep
        self._sampler = sampler
        self._verifier = verifier
        self._graphs = graphs
        self._download = lm_head.device.runtime.download
        self._write_rows = lm_head.device.graphs.write_rows
        self._padding_row = lm_head.table.rows
        # By row: how many drafts its request was given in its last step.
        self.num_proposed = np.zeros(lm_head.table.rows, np.int64)
        self._starting = Graph("start of a draft", self._start, self._idle_start)

    def admit(self, request: Request) -> None:
        self.num_proposed[request.row] = 0
        if isinstance(self._upkeep, CatchUp):
            self._upkeep.admit(request)

    def prepare(self, scheduled: ScheduledStep) -> None:
        if isinstance(self._upkeep, CatchUp):
            self._upkeep.forget_fresh_blocks(scheduled.step)

    def propose(self, scheduled: ScheduledStep) -> Callable[[], dict[str, list[int]]]:
        """Draft for the next step. The result waits for the device, and gives the drafts."""
        count = scheduled.step.drafts_wanted
        is_ready = self._bring_up_to_date(scheduled)
        self.num_proposed[scheduled.rows] = 0
        chosen = self._may_draft(scheduled, is_ready) if count else _NO_ROWS
        if len(chosen) == 0:
            return dict
        rows = scheduled.rows[chosen]
        self.num_proposed[rows] = count
        self._draft(scheduled, chosen, count)
        download = self._download([self._sampler.proposals])

        def wait() -> dict[str, list[int]]:
            drafts = download()[0].reshape(self._padding_row + 1, -1)[rows, :count].tolist()
            return {scheduled.requests[i].id: new for i, new in zip(chosen, drafts, strict=True)}

        return wait

    def graphs(self) -> list[Graph]:
        """Give all but those of the drafter's passes."""
        writes = self._upkeep.graphs() if isinstance(self._upkeep, HeadWrites) else []
        return [self._starting, *self._sampler.graphs(), *writes]

    def largest_graphs(self) -> list[Graph]:
        if isinstance(self._upkeep, HeadWrites):
            return [self._upkeep.graph(self.passes.limits.max_num_batched_tokens)]
        return []

    def warm_up_downloads(self) -> None:
        self._download([self._sampler.proposals])()

    def _bring_up_to_date(self, scheduled: ScheduledStep) -> Mask:
        """Give the requests of which the drafter then lacks nothing."""
        if isinstance(self._upkeep, HeadWrites):
            self._upkeep.run(scheduled)
            return np.ones(len(scheduled.rows), bool)
        if not scheduled.step.drafts_wanted:
            return np.zeros(len(scheduled.rows), bool)
        missing, is_ready = self._upkeep.plan(scheduled, self.num_proposed[scheduled.rows] > 0)
        if missing:
            self._graphs.run(self._starting, self._idle_start())  # These tokens have no lag.
            self.passes.run(self.passes.planner.plan(missing))
        return is_ready

    def _may_draft(self, scheduled: ScheduledStep, is_ready: Mask) -> Ints:
        """A request needs a token to go on from, and room for all its drafts."""
        limits = self.passes.limits
        blocks = np.array([request.block_table.shape[1] for request in scheduled.requests])
        room = np.minimum(blocks * limits.block_size, limits.max_model_len)
        has_room = scheduled.step.seq_lens + scheduled.step.drafts_wanted <= room
        chosen = (is_ready & has_room & (scheduled.num_samples > 0)).nonzero()[0]
        return chosen[: limits.max_num_batched_tokens // self.passes.queries]

    def _draft(self, scheduled: ScheduledStep, chosen: Ints, count: int) -> None:
        queries = np.full(len(chosen), self.passes.queries)
        lengths = scheduled.step.seq_lens[chosen] + count  # before the last draft
        last = step_of_drafter(scheduled, chosen, starts=lengths - 2, counts=queries)
        most_lags = (scheduled.most_lags + scheduled.num_drafts)[chosen] + count - 1
        planned = self.passes.planner.plan(
            last._replace(num_drafts=queries - 1, most_lags=most_lags)
        )
        sampling = self._sampler.plan(queries.cumsum() - 1, last.rows, lengths)
        for draft in range(count):
            self._graphs.run(self._starting, self._start_inputs(scheduled, chosen, draft))
            self.passes.run(planned)
            self._sampler.run(sampling, draft)

    def _start_inputs(
        self, scheduled: ScheduledStep, chosen: Ints, draft: int
    ) -> _Start[np.ndarray]:
        rows = scheduled.rows[chosen]
        rejected_rows = np.where(scheduled.num_drafts[chosen] > 0, rows, self._padding_row)
        inputs = self._idle_start()
        inputs.lag_rows[rows] = rows
        inputs.rejected_rows[rows] = rejected_rows
        inputs.drafts_to_come[rows] = scheduled.step.drafts_wanted - 1 - draft
        if draft == 0:  # The state is that of the model's last accepted token.
            last_tokens = scheduled.step.num_scheduled_tokens.cumsum() - 1
            inputs.state_indices[: len(rows)] = last_tokens[chosen]
            inputs.state_rejected_rows[: len(rows)] = rejected_rows
        else:
            inputs.state_indices[: len(rows)] = np.arange(len(rows))
        return inputs

    def _idle_start(self) -> _Start[np.ndarray]:
        rows = self._padding_row + 1
        requests = min(self._padding_row, self.passes.limits.max_num_batched_tokens)
        return _Start(
            lag_rows=np.full(rows, self._padding_row),
            rejected_rows=np.full(rows, self._padding_row),
            drafts_to_come=np.zeros(rows, np.int64),
            state_indices=np.zeros(requests, np.int64),
            state_rejected_rows=np.full(requests, self._padding_row),
        )

    def _start(self, inputs: _Start[Tensor]) -> None:
        rejected = self._verifier.rejected
        lags = self._verifier.lags.of_rows(inputs.lag_rows) + inputs.drafts_to_come
        self.passes.lags.by_row.copy_(lags + rejected.index_select(0, inputs.rejected_rows))
        indices = inputs.state_indices - rejected.index_select(0, inputs.state_rejected_rows)
        forward = self.passes.forward
        for name, buffer in forward.received.items():
            self._write_rows(buffer, forward.results[name].index_select(0, indices))
