import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from hpu_attn.comm.all_reduce import all_reduce_norm, all_reduce_norm_fp8, summed
from hpu_attn.device.graph_backend import capture_on_cpu
from tests.scenes import FLOATS

HIDDEN, EPS, FP8 = 48, 1e-5, torch.float8_e4m3fn


def check_patterns(rank, world, dtype, tokens):
    group = dist.group.WORLD
    partial, residual, total, added, added_too, normed = torch.zeros(6, tokens, HIDDEN, dtype=dtype)
    weight, scale = torch.zeros(HIDDEN, dtype=dtype), torch.ones(1)
    quantised = torch.zeros(tokens, HIDDEN, dtype=FP8)

    def program():
        total.copy_(summed(partial, group))
        inputs = partial, residual, weight, EPS, group
        results = *all_reduce_norm(*inputs), *all_reduce_norm_fp8(*inputs, scale=scale, fp8_max=240)
        for output, result in zip((normed, added, quantised, added_too), results, strict=True):
            assert result.dtype == output.dtype
            output.copy_(result)

    replay = capture_on_cpu(program)
    for turn, run in enumerate([program, replay, replay]):
        torch.manual_seed(turn)  # Every rank draws every rank's input.
        # Small multiples of 8 sum exactly in each type, and their squares overflow float16.
        partials = (torch.randint(-30, 30, (world, tokens, HIDDEN)) * 8).to(dtype)
        partial.copy_(partials[rank])
        residual.copy_(torch.randint(-30, 30, residual.shape) * 8)
        weight.normal_()
        scale.fill_(0.01 / (turn + 1))
        for output in (total, added, added_too, normed, quantised):
            output.fill_(torch.nan)
        run()
        hidden = partials.double().sum(0) + residual
        norm = hidden / (hidden.square().mean(-1, keepdim=True) + EPS).sqrt() * weight
        assert torch.equal(total.double(), partials.double().sum(0))
        assert torch.equal(added.double(), hidden)
        assert torch.equal(added_too.double(), hidden)
        torch.testing.assert_close(normed, norm.to(dtype))
        torch.testing.assert_close(
            quantised.double(), (norm / scale).clamp(-240, 240), rtol=0.063, atol=2e-3
        )


def run_rank(rank, world, meeting):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting, timedelta(seconds=120), world, rank)
    for dtype, tokens in itertools.product(FLOATS, [1, 7, 130]):
        check_patterns(rank, world, dtype, tokens)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("world", [2, 4])
def test_the_patterns_replay_across_real_processes(tmp_path, world):
    mp.spawn(run_rank, (world, (tmp_path / "meeting").as_uri()), world)


def test_an_unfit_input_is_refused_before_any_rank_waits():
    x = torch.ones(2, 4)
    with pytest.raises(ValueError, match=r"residual is \[2, 4\] of torch.float16"):
        all_reduce_norm(x, x.half(), x[0], EPS, None)
    with pytest.raises(ValueError, match=r"weight has shape \[2\]"):
        all_reduce_norm(x, x, x[:, 0], EPS, None)
