"""What the engine needs of a layer that keeps something between steps, and of its cache group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.planning.batch import Batch, Chunks, Ints
from hpu_attn.attention.planning.lookahead import LookaheadShape
from hpu_attn.attention.planning.planner import PartPlan
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.device.cuts import CutLayer
from hpu_attn.device.graphs.graph_set import Graph
from hpu_attn.engine.context import ContextEntry
from hpu_attn.engine.inputs import GroupInputs, PassInputs
from hpu_attn.engine.lags import Lags
from hpu_attn.engine.options import Options
from hpu_attn.engine.programs import Graphs
from hpu_attn.ops.recurrent.planning import StateShape

PartShape = Shape | StateShape | LookaheadShape


class LayerSpec(Protocol):
    @property
    def window(self) -> int | None:
        """How many positions a token reads, its own included. None is all before it."""


Spec = TypeVar("Spec", bound=LayerSpec, covariant=True)
OnHost = TypeVar("OnHost", bound=GroupInputs)
OnDevice = TypeVar("OnDevice", bound=GroupInputs)


class CachedLayer(ABC, Generic[Spec]):
    """A model lists such layers, and the engine needs no other word of their kind."""

    kind: ClassVar[type["CacheGroup"]]

    @abstractmethod
    def spec(self, options: Options, limits: Limits) -> Spec: ...


Layers = Mapping[str, CachedLayer]


class GroupLayout(NamedTuple):
    """Layers of one kind that have one block table and one window, and so the same inputs."""

    kind: type["CacheGroup"]
    table: int  # which of a request's block tables
    window: int | None
    layers: tuple[str, ...]


class DrafterSetup(NamedTuple):
    """A drafter's groups lie in the same cache as the model's, but serve passes of their own."""

    layouts: Sequence[GroupLayout]  # with the widest first
    lags: Lags


@dataclass(frozen=True)
class CacheSetup:
    """What every kind is told when it creates its groups."""

    layers: Layers
    tables: Sequence[Sequence[str]]  # the layers of each block table
    widest: GroupLayout  # What this group reads decides a step's shapes.
    options: Options
    limits: Limits
    num_rows: int  # how many requests may have a row of the token table at once
    time: StepTime
    dtype: torch.dtype  # of the model's activations
    saturated: Tensor  # An FP8 cache adds to this the number of values that it clamps.
    rejected: Tensor | None = None  # With speculation, the `Verifier`'s.
    lags: Lags | None = None  # with a drafter
    drafter: DrafterSetup | None = None

    def for_group(self, layout: GroupLayout) -> "CacheSetup":
        """Give a drafter's group the widest group and the lags of the drafter."""
        if self.drafter and layout in self.drafter.layouts:
            return replace(self, widest=self.drafter.layouts[0], lags=self.drafter.lags)
        return self

    @property
    def has_checkpoints(self) -> bool:
        """Whether recurrent layers have block tables of their own, as with prefix caching."""
        return len(self.tables) > 1


class PassPlan(NamedTuple):
    """Which tokens a step's forward pass computes, and how they are laid out."""

    shape: PassShape
    # Each has a shape, and a chunk of a request in each of its rows. Unless the pass is cut, they
    # are those of its shape, and one that the step leaves idle has no rows.
    parts: Sequence[PartPlan]
    batch: Batch  # the widest group's, over which the parts are planned
    step_indices: Ints  # which of the step's tokens each of the pass's is; -1 for padding
    is_bucketed: bool
    rows: Ints  # each request's row of the token table
    image_runs: Chunks | None = None  # of tokens that see each other. A pass with any is cut.


class GroupPart(NamedTuple):
    """One part of a cut pass, as one group runs it."""

    shape: PartShape  # All groups of a kind name the same one, since they share its graph.
    inputs: GroupInputs


class NextTokens(NamedTuple):
    """How a steady decode differs from the one before: request i has one more token, in row i."""

    increments: Ints  # for each row of the pass: 1, or 0 for padding
    growing: Ints  # the rows whose token begins a block
    new_blocks: Ints  # [tables, growing]: those blocks, where they lie in the cache


class CacheGroup(ABC, Generic[OnHost, OnDevice]):
    """A subclass is a kind of group. It owns its layers' caches and plans what they read.

    A kind whose work follows from the number of tokens alone needs only the abstract methods. One
    whose work follows the requests' lengths also has `cut_layers`, `part_types` and the methods
    for parts. They serve a pass that is cut, whose own graph knows nothing of the parts.
    """

    # A kind that reads no blocks has its layers in one group, whatever tables they are in.
    reads_blocks: ClassVar[bool] = True
    part_types: ClassVar[tuple[type, ...]] = ()  # the classes of its parts' shapes
    cut_layers: Sequence[CutLayer] = ()

    def __init__(self, layout: GroupLayout, caches: Mapping[str, KVCache]) -> None:
        self.layout = layout
        self.caches = caches  # of its blocks, by layer
        self.entry: ContextEntry[Any] = ContextEntry()  # Its layers read `for_layers` here.

    @classmethod
    @abstractmethod
    def create(cls, layouts: Sequence[GroupLayout], setup: CacheSetup) -> Sequence["CacheGroup"]:
        """Make all groups of this kind, which may share memory, and attach their layers."""

    @abstractmethod
    def plan(self, batch: Batch, forward_pass: PassPlan) -> OnHost:
        """Give the inputs for a step's pass. `batch` has this group's blocks.

        With buckets, the inputs' shapes must follow from that of the pass.
        """

    @abstractmethod
    def idle_inputs(self, shape: PassShape) -> OnHost:
        """Give the inputs of a bucket in which every token is padding, for warm-up."""

    def holds(self, batch: Batch, shape: PassShape) -> bool:
        """Whether its inputs for this whole graph hold the step. If not, another pass serves it."""
        return True

    def advance(self, inputs: OnHost, next_tokens: NextTokens) -> OnHost | None:
        """Derive a steady decode's inputs from the last one's. None has the step planned anew."""
        return None

    def settle(self, graphs: Graphs) -> None:
        """Keep what the pass has left open until its drafts were judged.

        K and V need nothing, since the next step writes over those of rejected drafts.
        """

    def graphs(self) -> list[Graph]:
        """Give every graph that `settle` may run, with the largest first."""
        return []

    def for_layers(self, inputs: OnDevice, whole: PassInputs[Tensor]) -> object:
        """Compute, on the device and once in a pass, what the layers find in their entry."""
        return inputs

    def part_shapes(self, buckets: Buckets) -> Sequence[PartShape]:
        """Give the shapes of all parts that it may run at a cut, for warm-up."""
        return ()

    def plan_parts(self, batch: Batch, forward_pass: PassPlan) -> Sequence[GroupPart]:
        """Give the parts of a cut pass, in order. Their inputs' shapes must follow from theirs."""
        return ()

    def idle_part(self, shape: Any) -> GroupInputs:
        """Give the inputs of such a part in which every token is padding, for warm-up."""
        return ()

    def part_for_layers(self, inputs: Any) -> object:
        """Compute, on the device and once in a step, what each cut layer's `run_part` is given."""
        return inputs


def specs_of(
    layers: Mapping[str, CachedLayer[Spec]], options: Options, limits: Limits
) -> dict[str, Spec]:
    return {name: layer.spec(options, limits) for name, layer in layers.items()}


def group_layouts(
    layers: Layers, tables: Sequence[Sequence[str]], options: Options, limits: Limits
) -> list[GroupLayout]:
    """`tables` lists the layers of each block table. The group of the widest window comes first."""
    specs = specs_of(layers, options, limits)
    members: dict[tuple[type[CacheGroup], int, int | None], list[str]] = {}
    for table, names in enumerate(tables):
        for name in names:
            if name in layers and layers[name].kind.reads_blocks:
                key = (layers[name].kind, table, specs[name].window)
                members.setdefault(key, []).append(name)
    for name, layer in layers.items():
        if not layer.kind.reads_blocks:
            members.setdefault((layer.kind, 0, specs[name].window), []).append(name)
    layouts = [
        GroupLayout(kind, table, window, tuple(names))
        for (kind, table, window), names in members.items()
    ]
    return sorted(layouts, key=_reach, reverse=True)


def _reach(layout: GroupLayout) -> float:
    if not layout.kind.reads_blocks:
        return 0
    return layout.window or math.inf
