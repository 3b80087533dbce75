"""What a step would take with each number of drafts, by the model of time. It is in seconds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch, Mask
from hpu_attn.attention.planning.planner import Planner, StepPlan
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.engine.programs import padded_size

VERIFYING_GRAPHS = 2  # `Verifier` runs these in a step with drafts.
GRAPHS_BESIDE_A_DRAFT = 2  # its start and its storing


class PassPricer:
    """Plans one model's passes as the engine does, and prices them.

    Args:
        head_sizes: to which the rows of its LM head are padded.
    """

    def __init__(
        self,
        time: StepTime,
        contiguous: bool | None,
        buckets: Buckets | None,
        head_sizes: Sequence[int],
    ) -> None:
        self.time = time
        self.planner = Planner(time, contiguous, buckets)
        self.exact_planner = Planner(time, contiguous)
        self._head_sizes = head_sizes

    def of_pass(self, plan: StepPlan, tokens: int) -> float:
        parts = [part.shape for part in plan.parts]
        if plan.bucket:
            return self.time.of_pass(plan.bucket, parts)
        return float(self.time.card.outside_attention(tokens) + sum(map(self.time.of_part, parts)))

    def of_lm_head(self, rows: int) -> float:
        return float(self.time.card.lm_head(padded_size(rows, self._head_sizes)))

    def of_decodes(self, plan: StepPlan) -> float:
        """Their attention alone."""
        return sum(self.time.of_part(part.shape) for part in plan.decode)


class DrafterPricer(NamedTuple):
    passes: PassPricer
    queries: int  # of each request in a drafting pass
    catches_up: bool  # whether it computes prompts only while it drafts

    def of_draft(self, batch: Batch, drafting: Mask) -> float:
        """One pass with its sampling. The other sequences of the batch take no part."""
        batch = batch.select(drafting)
        queries = np.minimum(batch.seq_lens, self.queries)
        batch = replace(batch, query_lens=queries)
        plan = self.passes.planner.plan(batch, np.ones(len(queries), bool))
        launches = GRAPHS_BESIDE_A_DRAFT * self.passes.time.card.launch
        pass_time = self.passes.of_pass(plan, int(queries.sum()))
        return pass_time + self.passes.of_lm_head(len(queries)) + launches


class DraftPrices:
    def __init__(self, model: PassPricer, drafter: DrafterPricer, limits: Limits) -> None:
        self._model = model
        self._drafter = drafter
        self._limits = limits
        card = model.time.card
        most = limits.max_num_batched_tokens
        # What one more token adds to a full pass, outside attention.
        self._token = float(card.outside_attention(2 * most) - card.outside_attention(most)) / most
        self._least_pass = float(card.outside_attention(1))
        self._beside_tokens = float(card.outside_attention(most)) - most * self._token

    def of_prompts(self, batch: Batch, is_decode: Mask) -> float:
        """What the step's prompts take only if there are drafts, as they do in a draft model."""
        if not self._drafter.catches_up:
            return 0.0
        prompts = batch.select(~is_decode)
        passes = self._drafter.passes
        plan = passes.planner.plan(prompts, np.zeros(len(prompts.seq_lens), bool))
        return passes.of_pass(plan, int(prompts.query_lens.sum()))

    def by_count(self, batch: Batch, is_decode: Mask) -> np.ndarray:
        """Give the time of the step if each decode had 0 drafts, or 1, and so on.

        What its prompts would take in any case is left out, since no number of drafts saves that.
        A number for which the step has no room takes forever.
        """
        limits = self._limits
        decodes = int(np.count_nonzero(is_decode))
        room = limits.max_num_batched_tokens - (len(is_decode) - decodes)
        most_queries = min(limits.tokens_per_decode, room // decodes)
        seconds = np.full(limits.tokens_per_decode, math.inf)
        seconds[0] = self._verifying(batch, is_decode, 0)
        if most_queries < 2:
            return seconds
        draft = self._drafter.of_draft(batch, is_decode)
        launches = VERIFYING_GRAPHS * self._model.time.card.launch
        for count in range(1, most_queries):
            seconds[count] = self._verifying(batch, is_decode, count) + launches + count * draft
        return seconds

    def _verifying(self, batch: Batch, is_decode: Mask, count: int) -> float:
        query_lens = np.minimum(batch.seq_lens, 1 + count)
        decode_tokens = int(query_lens[is_decode].sum())
        # The prompts give way to drafts in turn, but each keeps a token.
        wanted = batch.query_lens[~is_decode] - 1
        room = self._limits.max_num_batched_tokens - decode_tokens - len(wanted)
        query_lens[~is_decode] = 1 + np.diff(wanted.cumsum().clip(max=room), prepend=0)
        tokens = int(query_lens.sum())

        model = self._model
        with_drafts = replace(batch, query_lens=query_lens)
        plan = model.planner.plan(with_drafts, is_decode)
        attention = model.of_decodes(plan)
        is_full = batch.query_lens.sum() == self._limits.max_num_batched_tokens
        if not plan.prompt:
            outside = model.of_pass(plan, tokens) - attention
        elif is_full:
            outside = decode_tokens * self._token  # The prompts decide how many steps there are.
        else:
            outside = self._beside_prompts(plan, tokens) - (tokens - decode_tokens) * self._token
        if is_full and count == 0 and plan.bucket:
            # Here drafts would leave fewer requests decoding, and those would be padded more. So
            # they have to beat a step without any padding.
            decodes = with_drafts.select(is_decode)
            exact = model.exact_planner.plan(decodes, is_decode[is_decode])
            attention = min(attention, model.of_decodes(exact))
        return outside + attention + model.of_lm_head(decode_tokens)

    def _beside_prompts(self, plan: StepPlan, tokens: int) -> float:
        """Prompts come in any length, so one step's padding says nothing of the next one's."""
        seconds = max(self._least_pass, self._beside_tokens + tokens * self._token)
        if plan.bucket and plan.bucket.is_cut:
            seconds += float(self._model.time.card.cuts(len(plan.decode) + 1))
        return seconds
