"""Gives a draft head the K and V of every token that the model computes.

They follow from the model's hidden states, which last for one step. So they are written also while
nothing is drafted. That takes only the head's first projections, and no attention.
"""

from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.drafting.models import DraftHead, features_of
from hpu_attn.engine.drafting.passes import DrafterPasses, of_drafter
from hpu_attn.engine.forward import Forward
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.model import Activations
from hpu_attn.engine.options import Options
from hpu_attn.engine.programs import Graphs, padded_size
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.token_table import TokenTable


class _Writing:
    """The head's `write` as a network, from the model's results to the head's."""

    adapters = None
    images = None

    def __init__(self, head: DraftHead, features: Tensor, states: Tensor) -> None:
        self._head = head
        self._features = features
        self._states = states

    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        return {"features": self._features}, {"states": self._states}

    def forward(self, ids: Tensor, positions: Tensor, received: Activations) -> Activations:
        return {"states": self._head.write(ids, positions, received["features"])}


class HeadWrites:
    """Afterwards the head's results hold the state of each of the step's tokens.

    Args:
        lags: those of the model's pass.
        sizes: to which the tokens are padded.
    """

    def __init__(
        self,
        head: DraftHead,
        model_results: Activations,
        passes: DrafterPasses,
        table: TokenTable,
        lags: Lags,
        options: Options,
        limits: Limits,
        sizes: list[int],
        graphs: Graphs,
    ) -> None:
        self._planner = passes.planner
        self._sizes = sizes
        self._graphs = graphs
        features = features_of(model_results)
        self._forward = Forward(
            _Writing(head, features, passes.forward.results["states"]),
            passes.groups,
            table,
            options,
            limits,
            Buckets(),
            passes.planner.idle_inputs,
            lags=lags,
            ids_ahead=1,
        )

    def run(self, scheduled: ScheduledStep) -> None:
        """Call it once the step's sampled tokens are in the table."""
        size = padded_size(int(scheduled.step.num_scheduled_tokens.sum()), self._sizes)
        self._graphs.run(self.graph(size), self._planner.plan_writes(scheduled, size))

    def graphs(self) -> list[Graph]:
        return [self.graph(size) for size in self._sizes]

    def graph(self, size: int) -> Graph:
        graph = self._forward.graph(PassShape(size))
        key = f"K and V of {size} tokens"
        return of_drafter(graph._replace(key=key, is_prompt=False, has_cuts=False))
