"""The forward passes of a drafter, which has cache groups and buckets of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpu_attn.attention.buckets.drafts import drafter_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.cost.card_time import CardTime
from hpu_attn.device.graphs.graph_set import Graph, PartRun
from hpu_attn.engine.caches import Caches
from hpu_attn.engine.drafting.models import Drafter, DraftHead, drafter_layers, queries_of
from hpu_attn.engine.forward import Forward
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.model_size import size_with_layers
from hpu_attn.engine.options import Options
from hpu_attn.engine.passes import PlannedStep, StepPlanner
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.step import Step
from hpu_attn.engine.token_table import TokenTable


@dataclass(frozen=True)
class _DrafterKey:
    """Tells a drafter's graph from the model's of the same shape."""

    key: object

    def __str__(self) -> str:
        return f"drafter's {self.key}"


class DrafterPasses:
    """They always gather, so that few buckets serve them."""

    def __init__(
        self,
        drafter: Drafter,
        caches: Caches,
        table: TokenTable,
        lags: Lags,
        options: Options,
        limits: Limits,
        graphs: Graphs,
    ) -> None:
        is_head = isinstance(drafter, DraftHead)
        self.queries = queries_of(drafter)
        self.limits = replace(limits, tokens_per_decode=self.queries)
        self.lags = lags
        self.groups = caches.drafter_groups
        self._graphs = graphs
        layouts = [group.layout for group in self.groups]
        size = size_with_layers(drafter.size, drafter_layers(drafter), layouts, options, limits)
        card = CardTime(options.profile, size, is_lazy=options.device.runtime.lazy)
        self.time = StepTime(card, limits.block_size)
        self.buckets = None
        if options.bucketing:
            self.buckets = drafter_buckets(self.limits, options.settings, self.time, not is_head)
        gathering = replace(options, settings=replace(options.settings, contiguous=False))
        self.planner = StepPlanner(
            caches, self.groups, table, gathering, self.limits, self.buckets, self.time
        )
        self.forward = Forward(
            drafter,
            self.groups,
            table,
            options,
            self.limits,
            self.buckets or Buckets(),
            self.planner.idle_inputs,
            lags=lags,
            ids_ahead=int(is_head),
        )

    def run(self, planned: PlannedStep) -> None:
        parts = []
        for part in planned.cut_parts:
            parts.append(PartRun(of_drafter(self.forward.part_graph(part.shape)), part.inputs))
        self._graphs.run(of_drafter(self.forward.graph(planned.shape)), planned.inputs, parts)

    def decode_graphs(self) -> list[Graph]:
        return [of_drafter(graph) for graph in self.forward.decode_graphs()]

    def mixed_graphs(self) -> list[Graph]:
        return [of_drafter(graph) for graph in self.forward.mixed_graphs()]


def of_drafter(graph: Graph) -> Graph:
    """Its size says nothing of the size of the model's graphs, so it names no tokens."""
    return graph._replace(key=_DrafterKey(graph.key), tokens=0)


def step_of_drafter(
    scheduled: ScheduledStep, chosen: Sequence[int] | Ints, starts: Ints, counts: Ints
) -> ScheduledStep:
    """Make the step in which the `chosen` requests compute `counts` tokens from their `starts`."""
    requests = [scheduled.requests[i] for i in chosen]
    nothing = np.zeros(len(requests), np.int64)
    return ScheduledStep(
        step=Step([request.id for request in requests], starts, counts),
        requests=requests,
        rows=scheduled.rows[chosen],
        num_drafts=nothing,
        most_lags=nothing,
        num_samples=nothing,
        scoring=[],
        only_decodes=False,
    )
