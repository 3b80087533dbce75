"""The number of drafts follows the acceptance and the load, for Llama 3 8B on a Gaudi 2."""

import numpy as np
import pytest

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import Batch
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.profiles import load_profile
from hpu_attn.cost.card_time import CardTime
from hpu_attn.cost.model_size import LLAMA_3_8B, ModelSize, Weights
from hpu_attn.engine.drafting.choice import Acceptance, DraftChoice
from hpu_attn.engine.drafting.prices import DrafterPricer, DraftPrices, PassPricer
from hpu_attn.engine.requests import ScheduledStep
from hpu_attn.engine.step import Step

LIMITS = Limits(512, 4096, 2048, 4096, 128, tokens_per_decode=4)
HEAD = ModelSize(LLAMA_3_8B.attention, 1, Weights(2**28, 2**29), Weights(2**27, 2**28))


def new_choice():
    def pricer(size):
        return PassPricer(StepTime(CardTime(load_profile("gaudi2"), size), 128), None, None, [])

    return DraftChoice(
        DraftPrices(pricer(LLAMA_3_8B), DrafterPricer(pricer(HEAD), 1, False), LIMITS), 3
    )


def counts_chosen(choice, requests, rate, steps):
    """Run so many steps of short sequences, each with the count that the one before has chosen."""
    random = np.random.default_rng(0)
    counts = [3]
    for _ in range(steps):
        drafted = np.full(requests, counts[-1])
        batch = Batch.compact(np.full(requests, 100), 1 + drafted, 128)
        step = Step([], batch.context_lens, batch.query_lens)
        scheduled = ScheduledStep(step, [], drafted, drafted, 0 * drafted, 1 + drafted, [], False)
        choice.note_step(scheduled, lambda batch=batch: batch)
        accepted = np.minimum(random.geometric(1 - rate, requests) - 1, drafted)
        counts.append(choice.choose(drafted, accepted))
    return counts[1:]


def test_drafts_after_a_rejected_one_have_had_no_trial():
    acceptance = Acceptance()
    for _ in range(500):
        acceptance.note(drafted=np.array([3, 3]), accepted=np.array([0, 3]))
    assert acceptance.tokens_by_count(2) == pytest.approx([1, 1.75, 1.75 + 0.75**2], abs=0.01)


def test_one_stream_gets_every_draft_and_a_batch_that_fills_the_matrix_engine_none():
    choice = new_choice()
    assert set(counts_chosen(choice, requests=1, rate=0.7, steps=50)) == {3}
    assert set(counts_chosen(choice, requests=512, rate=0.7, steps=5)) == {0}
    assert set(counts_chosen(choice, requests=1, rate=0.7, steps=5)) == {3}


def test_useless_drafts_stop_but_are_tried_now_and_then_and_return_once_they_pay():
    choice = new_choice()
    counts = counts_chosen(choice, requests=1, rate=0.001, steps=2000)
    assert 0 < np.count_nonzero(counts[500:]) < 0.15 * 1500
    assert counts_chosen(choice, requests=1, rate=0.9, steps=600)[-1] == 3
