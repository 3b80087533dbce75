"""Puts together the head of an engine that has a drafter."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.engine.drafting.catch_up import CatchUp
from hpu_attn.engine.drafting.choice import DraftChoice
from hpu_attn.engine.drafting.head_writes import HeadWrites
from hpu_attn.engine.drafting.models import Drafter, DraftHead
from hpu_attn.engine.drafting.passes import DrafterPasses
from hpu_attn.engine.drafting.prices import DrafterPricer, DraftPrices, PassPricer
from hpu_attn.engine.drafting.proposer import Proposer
from hpu_attn.engine.drafting.sampler import DraftSampler
from hpu_attn.engine.drafting.verifier import Verifier
from hpu_attn.engine.heads.lm_head import LmHead
from hpu_attn.engine.heads.proposing import ProposingHead
from hpu_attn.engine.heads.row_sizes import draft_row_sizes
from hpu_attn.engine.model import Activations
from hpu_attn.engine.options import Options
from hpu_attn.engine.programs import Graphs
from hpu_attn.engine.requests import ScheduledStep


@dataclass(frozen=True)
class Served:
    """What the drafter's side needs to know of the model that it drafts for."""

    results: Activations  # of its pass
    lm_head: LmHead
    verifier: Verifier
    time: StepTime
    buckets: Buckets | None
    batch_of: Callable[[ScheduledStep], Batch]


def proposing_head(
    drafter: Drafter,
    passes: DrafterPasses,
    served: Served,
    options: Options,
    limits: Limits,
    graphs: Graphs,
) -> ProposingHead:
    lm_head = served.lm_head
    most_drafts = limits.tokens_per_decode - 1
    sizes = draft_row_sizes(limits) if served.buckets else []
    hidden_states = passes.forward.results["hidden_states"]

    def logits(step_indices: Tensor) -> Tensor:
        return drafter.logits(hidden_states.index_select(0, step_indices))

    sampler = DraftSampler(logits, lm_head, passes.lags, most_drafts, sizes, graphs)
    upkeep = _upkeep(drafter, passes, served, options, limits, graphs)
    proposer = Proposer(passes, upkeep, sampler, served.verifier, lm_head, graphs)

    of_model = PassPricer(served.time, options.settings.contiguous, served.buckets, lm_head.sizes)
    of_passes = PassPricer(passes.time, False, passes.buckets, sizes)
    of_drafter = DrafterPricer(of_passes, passes.queries, isinstance(upkeep, CatchUp))
    choice = DraftChoice(DraftPrices(of_model, of_drafter, limits), most_drafts)
    return ProposingHead(lm_head, served.verifier, proposer, choice, served.batch_of)


def _upkeep(
    drafter: Drafter,
    passes: DrafterPasses,
    served: Served,
    options: Options,
    limits: Limits,
    graphs: Graphs,
) -> HeadWrites | CatchUp:
    if not isinstance(drafter, DraftHead):
        [block_table] = {group.layout.table for group in passes.groups}
        return CatchUp(block_table, limits)
    sizes = [shape.tokens for shape in served.buckets.cut] if served.buckets else []
    table = served.lm_head.table
    lags = served.verifier.lags
    return HeadWrites(drafter, served.results, passes, table, lags, options, limits, sizes, graphs)
