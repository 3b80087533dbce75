"""The engine serves a new kind of layer without a change to any of its files."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.test_runner import WAYS
from tests.engine.tiny import (
    FULL_LAYERS,
    WIDTH,
    Scheduler,
    TinyModel,
    assert_greedy,
    random_requests,
    runner_of,
)
from tests.engine.token_shift import TokenShift


class ShiftingModel(TinyModel):
    """It adds the previous token's hidden state, which takes weight enough to change its tokens."""

    def __init__(self, attention_layers):
        super().__init__(layers=attention_layers)
        self.layers["shift"] = TokenShift(WIDTH)

    def forward(self, ids, positions, received):
        hidden = super().forward(ids, positions, received)["hidden_states"]
        return {"hidden_states": hidden + 2 * self.layers["shift"].shift(hidden, positions)}

    def expected_hidden(self, tokens):
        hidden = super().expected_hidden(tokens)
        return hidden + 2 * torch.cat([torch.zeros(1, WIDTH), hidden[:-1]])


@cache
def shifting(way, has_attention):
    model = ShiftingModel(FULL_LAYERS if has_attention else {})
    return runner_of(model, WAYS[way] | {"VLLM_CONTIGUOUS_PA": "true"}), model


@pytest.mark.parametrize(
    ("way", "has_attention"), [*((way, True) for way in WAYS), ("padded", False)]
)
@settings(max_examples=6)
@given(seed=st.integers(0, 999), lag=st.integers(0, 1))
def test_recurrent_state_survives_chunks_preemption_and_block_moves(way, has_attention, seed, lag):
    runner, model = shifting(way, has_attention)
    requests = random_requests(seed)
    Scheduler(runner, lag, seed).run(requests)
    for request in requests:
        assert len(request.output) == request.count
        assert_greedy(model, request)
    assert way == "exact" or runner.report()["counters"]["block_copies"] > 0
