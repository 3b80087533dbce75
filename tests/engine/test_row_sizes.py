"""How far the LM head and the sampler are padded."""

from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.shapes import Buckets
from hpu_attn.engine.heads import lm_head
from hpu_attn.engine.heads.row_sizes import row_sizes
from tests.engine.tiny import GREEDY, Request, Scheduler, assert_greedy, new_runner


def sizes_for(max_num_seqs, decode_graphs):
    buckets = Buckets(decode=[DecodeShape(1, 0, 1, 1)] * decode_graphs)
    return row_sizes(buckets, Limits(max_num_seqs, 4096, 8192, 5600, 128))


@pytest.mark.parametrize(
    ("max_num_seqs", "decode_graphs", "expected"),
    [
        (256, 100, [4, 16, 32, 64, 96, 128, 192, 256]),
        (256, 40, [4, 16, 64, 256]),
        (256, 4, [256]),
        (32, 100, [4, 8, 12, 16, 24, 32]),
        (3, 100, [3]),
    ],
)
def test_the_sizes_follow_the_limits_and_the_budget(max_num_seqs, decode_graphs, expected):
    assert sizes_for(max_num_seqs, decode_graphs) == expected


def test_any_limit_gets_at_most_8_sizes_which_pad_no_step_more_than_four_times():
    for max_num_seqs in range(1, 2049):
        sizes = sizes_for(max_num_seqs, 100)
        assert len(sizes) <= 8
        assert sizes[-1] == max_num_seqs
        assert all(smaller < larger <= 4 * smaller for smaller, larger in pairwise(sizes))
        assert sizes[0] <= 4


def test_a_prompts_end_and_its_logprobs_take_the_least_sizes_that_hold_them():
    with patch.object(lm_head, "row_sizes", lambda _, limits: [2, 3, limits.decode_tokens]):
        runner, model = new_runner({"VLLM_ENABLE_BUCKETING": "true", "VLLM_SKIP_WARMUP": "true"})
    request = Request("0", [3, 4, 5, 6], 2, replace(GREEDY, prompt_logprobs=0))
    with patch.object(model, "logits", wraps=model.logits) as logits:
        Scheduler(runner, lag=0, seed=0, upsets=0).run([request])
    assert {len(call.args[0]) for call in logits.call_args_list} == {2, 3}
    assert_greedy(model, request)
    expected = model.expected_logprobs(request.prompt)[np.arange(3), request.prompt[1:]]
    assert request.prompt_logprobs.values[:, 0] == pytest.approx(expected.numpy(), abs=1e-4)
