"""Recurrent states through every form of pass, and their checkpoints."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from hpu_attn.attention.cache.layout import FLOATS, FP8
from hpu_attn.attention.cache.specs import CacheSpec
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from hpu_attn.device.registry import device_for
from hpu_attn.engine import state_pages
from hpu_attn.engine.checkpoints import block_size_for
from hpu_attn.engine.groups.recurrent import StateSpec
from hpu_attn.engine.memory import divide_memory
from hpu_attn.engine.model import Ranks
from hpu_attn.engine.options import Options
from hpu_attn.engine.sampling import SamplerConfig
from hpu_attn.engine.step import NewRequest, Step
from hpu_attn.ops.recurrent.states import StateSize
from tests.engine import tiny
from tests.engine.hybrid import CASES, FORMS, TABLES, HybridModel, HybridSteps, hybrid_runner
from tests.engine.mixed_steps import FLAGS, LIMITS
from tests.engine.test_one_pass import PORTABLE, WARMED
from tests.engine.tiny import BLOCK, GREEDY, Scheduler, assert_greedy, random_requests, runner_of

STEPS = 100
HITS = {"hit", "hit after a preemption"}


@pytest.mark.parametrize("way", ["gather", "contiguous", "fused"])
def test_every_token_is_right_in_every_padded_form_of_pass(way):
    model = HybridModel()
    runner = hybrid_runner(model, {} if way == "fused" else PORTABLE, way == "contiguous")
    steps = HybridSteps(runner, model, seed=len(way))
    with patch.object(model, "forward", wraps=model.forward) as forward:
        steps.run(STEPS)
    assert forward.call_count == STEPS
    assert set(steps.cases) >= CASES | FORMS
    counters = runner.report()["counters"]
    assert counters["late_compilations"] == 0
    assert way != "contiguous" or counters["block_copies"] > 0


@pytest.mark.parametrize("contiguous", [False, True])
def test_every_token_is_right_in_exact_passes(contiguous):
    model = HybridModel()
    steps = HybridSteps(hybrid_runner(model, PORTABLE, contiguous, is_bucketed=False), model)
    steps.run(STEPS)
    assert set(steps.cases) >= CASES


def test_graphs_serve_every_mix_without_the_models_code_or_a_compilation():
    model = HybridModel()
    steps = HybridSteps(hybrid_runner(model, WARMED), model)
    with patch.object(model, "forward", side_effect=AssertionError):
        steps.run(STEPS)
    assert set(steps.cases) >= CASES | FORMS


def test_a_capture_in_the_midst_of_serving_leaves_the_states_alone():
    model = HybridModel()
    flags = {"HPU_ATTN_GRAPHS": "true", "VLLM_SKIP_WARMUP": "true"}
    steps = HybridSteps(hybrid_runner(model, flags, prefix_caching=False), model, 1, False)
    steps.run(STEPS)
    assert set(steps.cases) >= CASES - HITS


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_stage_without_attention_serves_its_states(prefix_caching):
    model = HybridModel(attention={})
    runner = hybrid_runner(model, PORTABLE, contiguous=True, prefix_caching=prefix_caching)
    steps = HybridSteps(runner, model, 2, prefix_caching)
    steps.run(STEPS)
    assert set(steps.cases) >= (CASES if prefix_caching else CASES - HITS)


@pytest.mark.parametrize("seed", range(3))
def test_states_are_right_when_outputs_come_a_step_late(seed):
    model = HybridModel()
    runner = runner_of(model, FLAGS)
    requests = random_requests(seed)
    Scheduler(runner, lag=1, seed=seed).run(requests)
    for request in requests:
        assert len(request.output) == request.count
        assert_greedy(model, request)


def first_step(tokens, block_tables, computed=0):
    step = Step(["a"], np.array([computed]), np.array([len(tokens) - computed]))
    step.new = {"a": NewRequest(GREEDY, len(tokens))}
    step.histories = {"a": tokens}
    step.block_tables = {"a": block_tables}
    return step


def test_a_steady_decode_is_not_planned_even_where_it_ends_a_block():
    model = HybridModel()
    flags = FLAGS | PORTABLE | {"VLLM_CONTIGUOUS_PA": "true", "HPU_ATTN_DECODE_GRAPHS": "2"}
    runner = runner_of(model, flags, replace(LIMITS, max_num_seqs=1), tables=TABLES)
    tokens = [1, 2]
    step = first_step(tokens, [[101], [102], [103]])
    with patch.object(runner._planner, "plan", wraps=runner._planner.plan) as plan:
        while len(tokens) < 4 * BLOCK:
            runner.prepare(step)
            runner.forward()
            tokens = tokens + runner.sample()().tokens[0]
            computed = len(tokens) - 1
            step = Step(["a"], np.array([computed]), np.array([1]))
            if computed % BLOCK == 0:
                step.added_blocks = {"a": [[100 + computed + table] for table in range(3)]}
    assert plan.call_count == 2  # the prompt and the first decode
    assert_greedy(model, tiny.Request("a", tokens[:2], 0, output=tokens[2:]))


def test_a_request_that_starts_where_no_state_is_kept_is_an_error():
    runner = hybrid_runner(HybridModel(), is_bucketed=False)
    runner.prepare(first_step([1] * 8, [[1, 2], [3, 4], [5, 6]], computed=7))
    with pytest.raises(RuntimeError, match="starts after 7 tokens, where no recurrent state"):
        runner.forward()


def test_a_device_that_changes_what_it_moves_is_refused_at_start_up():
    def flushing_move(stored, targets, sources):
        moved = stored[sources]
        stored[targets] = torch.where(moved.abs() < 1e-30, 0, moved)

    with (
        patch.object(device_for("cpu").ops, "move_rows", flushing_move),
        pytest.raises(InputError, match="does not return unchanged"),
    ):
        hybrid_runner(HybridModel(), is_bucketed=False)


@pytest.mark.parametrize(
    ("lends_memory", "max_num_seqs", "graph_bytes"),
    [(False, 4, 10_000), (True, 4, 10_000 - 5 * 624), (True, 19, 5_000)],
)
def test_running_states_take_at_most_half_the_share_of_graphs_that_lend_memory(
    lends_memory, max_num_seqs, graph_bytes
):
    """A request's states have 3 x (16 + 36) x 4 = 624 bytes, and a block 4 x 16 x 4 = 256."""
    device = device_for("cpu")
    flags = {"HPU_ATTN_GRAPHS": "true", "VLLM_GRAPH_RESERVED_MEM": "0.1"}
    options = Options.of(device, Settings.from_env(flags), torch.float32)
    limits = replace(LIMITS, max_num_seqs=max_num_seqs)
    sampling = SamplerConfig(tiny.VOCABULARY, max_num_seqs)
    with (
        patch.object(device.memory, "usable", return_value=100_000),
        patch.object(device.graphs, "lends_memory", lends_memory),
    ):
        found = divide_memory(HybridModel(), options, limits, sampling, Ranks(), 1.0)
    assert found == (100_000 - graph_bytes - (max_num_seqs + 1) * 624 - 256, graph_bytes)


@pytest.mark.parametrize("page_words", [7, 32, 1000])
def test_any_bits_return_from_the_pages_and_v_is_small_in_every_type(page_words):
    generator = torch.Generator().manual_seed(page_words)
    shape = (3, state_pages.capacity(page_words))
    words = torch.randint(-(2**31), 2**31, shape, generator=generator).int()
    words[0] = -1  # NaN in every type
    key, value = state_pages.to_pages(words, page_words)
    assert key.shape == value.shape == (3, page_words)
    assert torch.equal(state_pages.from_pages(key, value), words)
    for dtype in (*FLOATS, FP8):
        assert value.view(dtype).float().abs().max() < 2


@pytest.mark.parametrize("asked", [16, 128])
def test_a_block_of_qwen3_5_27b_has_896_tokens(asked):
    # A state has 3,132 KiB, and a token 4 KiB of which 13/14 count. So it takes 844 tokens.
    state = StateSpec(StateSize(16, 48, 128, 128, 4), torch.bfloat16, torch.float32)
    assert block_size_for(CacheSpec(asked, 4, 256, torch.bfloat16), [state]) == 896
