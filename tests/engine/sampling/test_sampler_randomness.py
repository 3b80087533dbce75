"""The generator's numbers, and the distribution of the sampled tokens."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_attn.engine.sampling import Sampler, SamplerConfig, SamplingParams, rng
from tests.engine.sampling.steps import on_device


def assert_distributed_as(samples, probabilities):
    """Pearson's statistic must be within 4.5 standard deviations of its mean, on either side."""
    counts = np.bincount(samples.flatten(), minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = probabilities[possible] * samples.size
    freedom = len(expected) - 1
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    assert abs(statistic - freedom) < 4.5 * (2 * freedom) ** 0.5


def uniform(seeds, positions, count):
    seeds, positions = np.broadcast_arrays(seeds, positions)
    keys = torch.tensor(np.array([rng.round_keys(int(seed)) for seed in seeds]))
    return rng.uniform(keys, torch.tensor(positions, dtype=torch.int32)[:, None], count).numpy()


def sample_at(sampler, row, logits, lengths):
    inputs, variant = sampler.prepare(np.full(len(lengths), row), lengths, len(lengths))
    logits = torch.as_tensor(logits, dtype=torch.float32).expand(len(lengths), -1)
    table = torch.zeros(sampler.config.max_requests, 1, dtype=torch.int32)
    return sampler.sample(logits, on_device(inputs), table, variant).tokens.numpy()


def test_numbers_are_uniform_and_independent_of_their_neighbours():
    steps = np.arange(1024)
    numbers = uniform(5, steps, 512)
    assert 0 < numbers.min() < numbers.max() < 1
    low_bits = (numbers * 2**23).astype(int) % 1024
    assert_distributed_as(low_bits, np.full(1024, 1 / 1024))
    for first, second in [
        (numbers[:, ::2], numbers[:, 1::2]),
        (numbers[::2], numbers[1::2]),
        (numbers, uniform(6, steps, 512)),
        (numbers, uniform(5 + 2**32, steps, 512)),
        (numbers, uniform(5, steps + 2**15, 512)),
        (uniform(2 * steps, 9, 512), uniform(2 * steps + 1, 9, 512)),
    ]:
        cells = (first * 32).astype(int) * 32 + (second * 32).astype(int)
        assert_distributed_as(cells, np.full(1024, 1 / 1024))


def test_the_generator_neither_overflows_nor_goes_negative():
    class InInt64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.dtype == torch.int32:
                wide = [x.long() if torch.is_tensor(x) else x for x in args]
                assert result.min() >= 0
                assert torch.equal(result.long(), func(*wide, **(kwargs or {})).long())
            return result

    with InInt64():
        uniform([-1, 0, 2**62], [0, 2**15 - 1, 2**30 - 1], 2**15)


@pytest.mark.parametrize("options", [{}, {"temperature": 2, "top_k": 150}])
def test_tokens_follow_the_softmax(options):
    logits = np.random.default_rng(0).normal(size=300)
    logits[::7] = -np.inf
    weights = np.exp(logits / options.get("temperature", 1))
    weights[np.argsort(-logits)[options.get("top_k", 300) :]] = 0
    sampler = Sampler(SamplerConfig(300, max_requests=1), "cpu")
    sampler.admit(0, SamplingParams(seed=1, **options), 0)
    tokens = sample_at(sampler, 0, logits, np.arange(20_000))
    assert_distributed_as(tokens, weights / weights.sum())


def test_rounding_in_the_logits_seldom_changes_a_seeded_token():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(8192, generator=generator)
    rounded = logits + 0.01 * torch.randn(8192, generator=generator)
    sampler = Sampler(SamplerConfig(8192, max_requests=1), "cpu")
    sampler.admit(0, SamplingParams(seed=1), 0)
    one, other = (sample_at(sampler, 0, x, np.arange(1000)) for x in (logits, rounded))
    # Each of the two levels changes its pick about as often as the logits' error, or less.
    assert (one != other).mean() < 0.02


def test_unseeded_requests_differ_from_each_other_but_not_between_ranks():
    def texts(engine_seed):
        sampler = Sampler(SamplerConfig(300, max_requests=2, seed=engine_seed), "cpu")

        def text(row):
            return tuple(sample_at(sampler, row, np.zeros(300), np.arange(8)))

        preempted = sampler.admit(0, SamplingParams(), 0)
        first = text(0)
        sampler.admit(0, SamplingParams(), 0)
        sampler.admit(1, preempted, 0)
        assert text(1) == first
        return first, text(0)

    assert texts(0) == texts(0)
    assert len({*texts(0), *texts(1)}) == 4
