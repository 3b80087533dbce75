"""Faults that other backends shipped, each as a small input with an answer worked by hand.

Every key is 0 and each slot's value is its number, so an output is the mean of the slots seen.
"""

import math

import pytest
import torch

from hpu_attn import CacheLayout, KVCache, PagedAttention

BASE = ([[5, 2], [3]], [6, 3])


def numbered_cache(device, num_blocks=8, keys=()):
    cache = KVCache(CacheLayout(num_blocks, 4, 1, 1, torch.float32, device))
    slots = torch.arange(num_blocks * 4)
    key = torch.zeros(len(slots), 1, 1)
    for slot, number in dict(keys).items():
        key[slot] = number
    cache.write(key.to(device), slots.float().view(-1, 1, 1).to(device), slots)
    return cache


@pytest.fixture
def means(kernel, path, device):
    def run(tables, seq_lens, query_lens=None, num_blocks=8, keys=(), **options):
        cache = numbered_cache(device, num_blocks, keys)
        attention = PagedAttention(cache.layout, 1, scale=1, kernel=kernel, **options)
        plan = attention.plan(tables, seq_lens, query_lens)
        assert plan.path == path
        query = torch.ones(sum(query_lens or [1] * len(tables)), 1, 1, device=device)
        return pytest.approx(attention.run(query, cache, plan).flatten().tolist(), abs=1e-4)

    return run


def test_a_decode_gives_the_mean_of_its_values(means):
    assert means(*BASE) == [17.1667, 13]


def test_prefill_sees_its_cached_context(means):
    assert means([[5, 2]], [6], [2]) == [18.8, 17.1667]


def test_a_window_may_begin_on_a_blocks_edge(means):
    assert means([[5, 2, 7]], [12], sliding_window=4) == [29.5]
    assert means([[5, 2, 7]], [12]) == [20.1667]


def test_a_window_may_begin_inside_a_block(means):
    assert means([[5, 2, 7]], [9], sliding_window=8) == [16.5]


def test_a_shared_block_counts_for_each_reader(means):
    assert means([[1, 2], [1, 3]], [6, 6]) == [6.5, 7.8333]


def test_a_large_logit_does_not_starve_a_neighbour(means):
    assert means(*BASE, keys={20: 2000}) == [20, 13]


def test_alibi_favours_recent_keys_in_decode(means):
    assert means(*BASE, alibi_slopes=[math.log(2)]) == [11.9048, 13.4286]


def test_block_zero_is_not_padding(means):
    assert means([[0]], [4]) == [1.5]


def test_a_high_block_id_is_read(means):
    assert means([[1000]], [4], num_blocks=1024) == [4001.5]


def test_the_last_block_of_the_cache_is_read(means):
    assert means([[15]], [4], num_blocks=16) == [61.5]


def test_a_sink_is_one_more_logit_without_a_value(means):
    assert means([[3]], [3], sinks=[0.0]) == [39 / 4]
    assert means([[3]], [3], sinks=[-math.inf]) == [13]
    assert means([[3]], [3], sinks=[1000.0]) == [0]


def test_softcap_comes_before_alibi(means):
    # The logits are ln 2 * tanh(huge) - ln 2 = 0 for slot 12, and 0 for slot 13.
    options = {"logit_softcap": math.log(2), "alibi_slopes": [math.log(2)]}
    assert means([[3]], [2], keys={12: 1e4}, **options) == [12.5]


@pytest.mark.parametrize("queries", [1, 2])
def test_logits_are_not_rounded_to_bfloat16(kernel, path, device, queries):
    def tokens(rows):
        return torch.tensor(rows, dtype=torch.bfloat16, device=device)[:, None]

    cache = KVCache(CacheLayout(8, 4, 1, 2, torch.bfloat16, device))
    cache.write(tokens([[256, 0], [256, 1]]), tokens([[0, 0], [1, 1]]), [0, 1])
    attention = PagedAttention(cache.layout, 1, scale=1, kernel=kernel)
    out = attention.run(tokens([[1, 1]] * queries), cache, attention.plan([[0]], [2], [queries]))
    assert out[-1, 0].tolist() == pytest.approx([0.731, 0.731], abs=2e-3)
