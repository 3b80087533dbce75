"""A head turns the hidden states of a step into its output."""

from collections.abc import Sequence

from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.requests import Request, ScheduledStep
from hpu_attn.engine.step import Grammar, StepOutput, WaitForOutput
from hpu_attn.engine.token_table import TokenRun


class Head:
    """This base class does nothing. It is the head of a pipeline's stages before the last."""

    graphs_name = "sampler shapes"  # in the log of warm-up

    def admit(self, request: Request) -> None:
        """The request has got a row of the token table, at its start or after a preemption."""

    def note_tokens(self, runs: Sequence[TokenRun]) -> None:
        """The host has written these to the token table."""

    def prepare(self, scheduled: ScheduledStep) -> None:
        """The token table is ready for this step, which may have no tokens."""

    def start(self, scheduled: ScheduledStep, grammar: Grammar | None) -> WaitForOutput:
        """Launch the head's work on a step whose forward pass has been launched."""
        return lambda: StepOutput(scheduled.step.request_ids, [])

    def take_drafts(self) -> dict[str, list[int]]:
        """Give, once, the tokens that the head proposes for each request's next step."""
        return {}

    def graphs(self) -> list[Graph]:
        """Give every graph that `start` may run."""
        return []

    def largest_graphs(self) -> list[Graph]:
        """Give the graphs that take the most memory."""
        return []

    def warm_up_downloads(self) -> None:
        """Make each copy to the host that `start` may make, since a card compiles those too."""
