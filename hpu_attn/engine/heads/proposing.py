"""The head that samples, and then has a drafter propose the next step's drafts on the device."""

from collections.abc import Callable
from functools import partial

import numpy as np

from hpu_attn.attention.planning.batch import Batch
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.drafting.choice import DraftChoice
from hpu_attn.engine.drafting.proposer import Proposer
from hpu_attn.engine.drafting.verifier import Verifier
from hpu_attn.engine.heads.lm_head import LmHead
from hpu_attn.engine.heads.sampling import SamplingHead
from hpu_attn.engine.requests import Request, ScheduledStep
from hpu_attn.engine.step import Grammar, StepOutput, WaitForOutput


class ProposingHead(SamplingHead):
    """Its output says how many drafts would pay. The scheduler then tells that to every rank.

    Args:
        batch_of: gives a step's sequences as the model's widest cache group sees them.
    """

    def __init__(
        self,
        lm_head: LmHead,
        verifier: Verifier,
        proposer: Proposer,
        choice: DraftChoice,
        batch_of: Callable[[ScheduledStep], Batch],
    ) -> None:
        super().__init__(lm_head, verifier)
        self.proposer = proposer
        self._choice = choice
        self._batch_of = batch_of
        self._wait_for_drafts: Callable[[], dict[str, list[int]]] = dict

    def admit(self, request: Request) -> None:
        super().admit(request)
        self.proposer.admit(request)

    def prepare(self, scheduled: ScheduledStep) -> None:
        super().prepare(scheduled)
        self.proposer.prepare(scheduled)

    def start(self, scheduled: ScheduledStep, grammar: Grammar | None) -> WaitForOutput:
        wait_for_tokens = super().start(scheduled, grammar)
        # The scheduler may have made room for drafts that a request was never given.
        drafted = np.minimum(scheduled.num_drafts, self.proposer.num_proposed[scheduled.rows])
        self._wait_for_drafts = self.proposer.propose(scheduled)
        self._choice.note_step(scheduled, partial(self._batch_of, scheduled))

        def wait() -> StepOutput:
            output = wait_for_tokens()
            counts = np.array([len(tokens) for tokens in output.tokens], np.int64)
            accepted = np.minimum(counts - 1, drafted)
            output.drafts_wanted = self._choice.choose(drafted[counts > 0], accepted[counts > 0])
            return output

        return wait

    def take_drafts(self) -> dict[str, list[int]]:
        wait = self._wait_for_drafts
        self._wait_for_drafts = dict
        return wait()

    def graphs(self) -> list[Graph]:
        return super().graphs() + self.proposer.graphs()

    def largest_graphs(self) -> list[Graph]:
        return super().largest_graphs() + self.proposer.largest_graphs()

    def warm_up_downloads(self) -> None:
        super().warm_up_downloads()
        self.proposer.warm_up_downloads()
