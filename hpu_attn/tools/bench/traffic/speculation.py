"""Prices the same requests with a drafter and without, while the engine chooses its drafts."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.drafts import drafter_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, Mask
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B, AttentionSize, ModelSize, Weights
from hpu_attn.engine.drafting.catch_up import CatchUp
from hpu_attn.engine.drafting.choice import DraftChoice
from hpu_attn.engine.drafting.prices import (
    VERIFYING_GRAPHS,
    DrafterPricer,
    DraftPrices,
    PassPricer,
)
from hpu_attn.engine.heads.row_sizes import draft_row_sizes, row_sizes
from hpu_attn.engine.programs import padded_size
from hpu_attn.engine.requests import ScheduledStep, Update
from hpu_attn.engine.step import StepOutput
from hpu_attn.tools.bench.results import Row
from hpu_attn.tools.bench.traffic.loops import LIMITS
from hpu_attn.tools.bench.traffic.ours import PricingServer
from hpu_attn.vllm_plugin.probes.closed_loop import (
    ClosedLoop,
    LoopStep,
    batch_of,
    one_token_each,
    serve,
)

ACCEPTANCE = 0.7  # the chance of each draft whose predecessors were accepted
MOST_DRAFTS = 3
CLIENTS = (1, 4, 16, 64, 256)
_LEAST_REQUESTS = 16
_STEPS = 768  # The time counts for about so many steps, as they would be without drafts.


class DrafterSize(NamedTuple):
    size: ModelSize
    writing: Weights | None = None  # what a head runs for each of the model's tokens


def _weights(*shapes: tuple[int, int], layers: int = 1) -> Weights:
    """Give matrices in bfloat16."""
    parameters = layers * sum(rows * columns for rows, columns in shapes)
    return Weights(parameters, 2 * parameters, activation_bytes=2 * layers * sum(map(sum, shapes)))


_EAGLE3_INPUTS = ((4096, 3 * 4096), (6144, 2 * 4096))
DRAFTERS = {
    # It has the model's width and a vocabulary of 32,000, as the published one has.
    "EAGLE-3": DrafterSize(
        ModelSize(
            attention=(replace(LLAMA_3_8B.attention[0], layers=1),),
            layers=1,
            linears=_weights(*_EAGLE3_INPUTS, (4096, 4096), (2 * 14336, 4096), (4096, 14336)),
            lm_head=_weights((32000, 4096)),
        ),
        writing=_weights(*_EAGLE3_INPUTS),
    ),
    "Llama 3.2 1B": DrafterSize(
        ModelSize(
            attention=(AttentionSize(16, 32, 8, head_size=64, value_size=64, token_bytes=2048),),
            layers=16,
            linears=_weights((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192), layers=16),
            lm_head=_weights((128256, 2048)),
        )
    ),
}


def gains(name: str, loop: ClosedLoop, profile: Profile) -> list[Row]:
    """Give a row for each drafter, with a figure for each number of clients."""
    case = {"card": profile.name, "traffic": name}
    rows = {drafter: Row(case | {"drafter": drafter}, figures={}) for drafter in DRAFTERS}
    for clients in CLIENTS:
        sized = replace(loop, clients=clients)
        without = seconds_per_request(sized, profile, None)
        for drafter, size in DRAFTERS.items():
            rows[drafter].figures[str(clients)] = without / seconds_per_request(
                sized, profile, size
            )
    return list(rows.values())


def seconds_per_request(loop: ClosedLoop, profile: Profile, drafter: DrafterSize | None) -> float:
    """Fit a line to the times at which the same requests end, once each client has had one."""
    server = _Drafting(profile, drafter) if drafter else _Plain(profile, LIMITS)
    lifetime = (loop.output.least + loop.output.most) / 2
    counted = max(_LEAST_REQUESTS, 2 * loop.clients, round(loop.clients * _STEPS / lifetime))
    ends: list[float] = []
    for finished in serve(loop, server.limits, server.run):
        ends += [server.seconds] * (finished - len(ends))
        if finished >= loop.clients + counted:
            break
    steady = ends[loop.clients : loop.clients + counted]
    return float(np.polyfit(np.arange(counted), steady, 1)[0])


class _Plain:
    def __init__(self, profile: Profile, limits: Limits) -> None:
        self.limits = limits
        self.seconds = 0.0
        self._time = StepTime(CardTime(profile, LLAMA_3_8B), limits.block_size)
        self._buckets = design_buckets(limits, Settings(), self._time)
        self._server = PricingServer(limits, self._buckets, self._time)

    def run(self, update: Update, step: LoopStep) -> StepOutput:
        self.seconds += self._server.run(step).seconds
        return one_token_each(update, step)


class _Drafting(_Plain):
    def __init__(self, profile: Profile, drafter: DrafterSize) -> None:
        size = drafter.size
        self._cache_share = _token_bytes(size) / _token_bytes(LLAMA_3_8B)
        limits = replace(LIMITS, tokens_per_decode=1 + MOST_DRAFTS, even_drafts=True)
        super().__init__(profile, limits)
        self._catch_up = None if drafter.writing else CatchUp(0, limits)
        self._writing = CardTime(profile, replace(size, linears=drafter.writing or Weights()))
        self._drafter = _pricer_of(drafter, profile, limits)
        model = PassPricer(self._time, None, self._buckets, row_sizes(self._buckets, limits))
        self._choice = DraftChoice(DraftPrices(model, self._drafter, limits), MOST_DRAFTS)
        self._num_proposed = np.zeros(limits.max_num_seqs, np.int64)
        self._random = np.random.default_rng(0)

    def run(self, update: Update, step: LoopStep) -> StepOutput:
        scheduled = update.scheduled
        priced = self._server.run(step)
        self.seconds += priced.seconds + priced.move_seconds * self._cache_share
        if scheduled.step.drafts:
            self.seconds += VERIFYING_GRAPHS * self._time.card.launch

        self._num_proposed[[request.row for request in update.admitted]] = 0
        drafted = np.minimum(scheduled.num_drafts, self._num_proposed[scheduled.rows])
        accepted = np.minimum(self._random.geometric(1 - ACCEPTANCE, len(drafted)) - 1, drafted)
        samples = scheduled.num_samples > 0
        self._propose(scheduled, step.batch, samples & self._bring_up_to_date(update))

        batch = partial(self._server.placed, step.batch)
        self._choice.note_step(scheduled, batch)
        tokens = [[0] * count for count in (samples * (1 + accepted)).tolist()]
        count = self._choice.choose(drafted[samples], accepted[samples])
        return StepOutput(scheduled.step.request_ids, tokens, drafts_wanted=count)

    def _bring_up_to_date(self, update: Update) -> Mask:
        scheduled = update.scheduled
        is_ready = np.ones(len(scheduled.rows), bool)
        if self._catch_up is None:
            sizes = [shape.tokens for shape in self._buckets.cut]
            tokens = padded_size(int(scheduled.step.num_scheduled_tokens.sum()), sizes)
            self.seconds += float(self._writing.outside_attention(tokens))
            return is_ready
        for request in update.admitted:
            self._catch_up.admit(request)
        self._catch_up.forget_fresh_blocks(scheduled.step)
        if scheduled.step.drafts_wanted:
            has_drafted = self._num_proposed[scheduled.rows] > 0
            missing, is_ready = self._catch_up.plan(scheduled, has_drafted)
            if missing:
                passes = self._drafter.passes
                plan = passes.planner.plan(batch_of(missing, LIMITS.block_size), missing.is_decode)
                self.seconds += passes.of_pass(plan, int(missing.step.num_scheduled_tokens.sum()))
        return is_ready

    def _propose(self, scheduled: ScheduledStep, batch: Batch, is_drafting: Mask) -> None:
        count = scheduled.step.drafts_wanted
        self._num_proposed[scheduled.rows] = count * is_drafting
        if count and is_drafting.any():
            self.seconds += count * self._drafter.of_draft(batch, is_drafting)


def _pricer_of(drafter: DrafterSize, profile: Profile, limits: Limits) -> DrafterPricer:
    is_model = drafter.writing is None
    queries = 1 + is_model
    time = StepTime(CardTime(profile, drafter.size), limits.block_size)
    own_limits = replace(limits, tokens_per_decode=queries)
    buckets = drafter_buckets(own_limits, Settings(), time, prompts=is_model)
    passes = PassPricer(time, False, buckets, draft_row_sizes(limits))
    return DrafterPricer(passes, queries, catches_up=is_model)


def _token_bytes(size: ModelSize) -> int:
    return sum(group.layers * group.token_bytes for group in size.attention)
