"""min_p, top_k and top_p against a sort in float64, and the largest logits against a sort."""

from math import inf

import numpy as np
import pytest
import torch

from hpu_attn.engine.sampling import SamplingParams, thresholds
from hpu_attn.engine.sampling.largest import largest
from hpu_attn.engine.sampling.params import FLOAT32_MAX
from tests.engine.sampling.steps import Row, new_sampler, prepare

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ROUNDING = 2e-6  # of the tail's mass, as float32 adds it up

# Each turns normal numbers into logits.
SHAPES = {
    "peaked": lambda normal: normal**3,
    "normal": lambda normal: 3 * normal,
    "flat": lambda normal: 0.02 * normal,
    "flat far from zero": lambda normal: 1e-5 * normal - 20,
    "flat around zero, below one outlier": lambda normal: np.append(1e-30 * normal[1:], 7),
    "of every magnitude": lambda normal: np.sign(normal) * 10 ** (1 - 10 * abs(normal)),
    "few values": lambda normal: normal.round(),
    "all equal": lambda normal: 0 * normal,
    "half masked": lambda normal: np.where(normal > 0, 2 * normal, -inf),
    "nearly all masked": lambda normal: np.where(normal >= np.sort(normal)[-9], normal, -inf),
    "rising": lambda normal: np.sort(normal),
}


def kept_by_sorting(logits, params, slack):
    """Of float32 logits that have been divided by the temperature."""
    scores = logits.double().numpy()
    descending = np.sort(scores)[::-1]
    cutoff = descending[0] + np.log(params.min_p) if params.min_p else -inf
    if 0 < params.top_k < len(scores):
        cutoff = max(cutoff, descending[params.top_k - 1])
    if params.top_p < 1:
        left = descending[descending >= cutoff]
        weights = np.exp(left - left[0])
        tail = weights[::-1].cumsum()[::-1] / weights.sum()
        is_needed = tail > (1 - params.top_p) * (1 + slack)
        cutoff = left[max(is_needed.sum(), 1) - 1]
    return (scores >= cutoff) & (scores > -inf)


def filtered(rows, dtype, every_stage=False):
    """Give the logits as the sampler got them, what its filters left of them, and its tokens."""
    sampler = new_sampler(rows, logprobs_mode="processed_logits", max_logprobs=0)
    logits, inputs, table, variant = prepare(sampler, rows)
    logits = logits.to(dtype)
    variant = sampler.graph_variants[-1] if every_stage else variant
    output = sampler.sample(
        logits, inputs, table, variant._replace(logprobs=True, all_logprobs=True)
    )
    return logits, output.logprobs.all_values, output.tokens


def random_requests(vocab_size, seed, count):
    random = np.random.default_rng(seed)
    rows = []
    for shape in [*SHAPES.values()] * count:
        params = SamplingParams(
            temperature=random.choice([0.1, 0.6, 1, 1.7]),
            top_k=int(random.choice([0, 0, 0, 1, 20, 127, 128, 129, 900, vocab_size - 1])),
            top_p=random.choice([1, 1e-9, 0.5, 0.9, 0.99, 1 - 1e-7, random.random()]),
            min_p=random.choice([0, 0, 0, 0.003, 1]),
            seed=len(rows),
        )
        rows.append(Row(shape(random.normal(size=vocab_size)), params))
    return rows


@pytest.fixture(params=["the CPU's form", "a card's form"])
def form(request, monkeypatch):
    monkeypatch.setattr(thresholds, "has_fused_layers", lambda _: "card" in request.param)
    monkeypatch.setattr(thresholds, "_LOGITS_PER_THREAD", 2**16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("vocab_size", "count"), [(40, 8), (1000, 16), (33_001, 1)])
def test_the_filters_keep_the_tokens_that_a_sort_keeps(vocab_size, count, dtype, form):
    rows = random_requests(vocab_size, DTYPES.index(dtype), count)
    logits, left, _ = filtered(rows, dtype)
    for row, given, result in zip(rows, logits, left, strict=True):
        scaled = given.float() / torch.tensor(row.params.temperature, dtype=torch.float32)
        kept = (result > -inf).numpy()
        assert torch.equal(result[kept], scaled[kept])
        assert (kept_by_sorting(scaled, row.params, ROUNDING) <= kept).all()
        assert (kept <= kept_by_sorting(scaled, row.params, -ROUNDING)).all()


def test_top_p_counts_a_tail_that_a_softmax_rounds_away():
    """Beside 16 likely tokens, each of the others adds less than half of a last bit."""
    tail = np.linspace(-18, -17, 128_240)
    row = Row([*[0] * 16, *tail], SamplingParams(top_p=1 - 2e-4))
    logits, left, _ = filtered([row], torch.float32)
    assert (left > -inf).sum() == kept_by_sorting(logits[0], row.params, 0).sum() > 16


def test_bfloat16_logits_keep_the_same_tokens_in_the_variant_that_searches_float32():
    rows = random_requests(1000, 5, 8)
    _, left, tokens = filtered(rows, torch.bfloat16)
    _, left_by_float32, tokens_by_float32 = filtered(rows, torch.bfloat16, every_stage=True)
    assert torch.equal(left, left_by_float32)
    assert torch.equal(tokens, tokens_by_float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("middle", [-3e38, -1e30, -2, -1, -1e-38, 0, 1e-38, 1, 2, 1e30])
def test_a_wide_top_k_tells_neighbouring_numbers_apart(middle, dtype):
    numbers = [torch.tensor(middle, dtype=dtype)]
    for _ in range(3):
        numbers.insert(0, numbers[0].nextafter(torch.tensor(-inf, dtype=dtype)))
        numbers.append(numbers[-1].nextafter(torch.tensor(inf, dtype=dtype)))
    logits = [*(float(number) for number in numbers), *[1e33] * 200]
    rows = [Row(logits, SamplingParams(top_k=top_k)) for top_k in range(200, 207)]
    _, left, _ = filtered(rows, dtype)
    assert (left > -inf).sum(1).tolist() == [*range(200, 207)]


def test_a_row_without_filters_keeps_even_the_lowest_logit():
    logits = [-FLOAT32_MAX, 0.0, 1.0]
    _, left, _ = filtered([Row(logits, SamplingParams())], torch.float32, every_stage=True)
    assert left[0].tolist() == logits


@pytest.mark.parametrize(("top_p", "expected"), [(0.49, 1), (0.51, 1000)])
def test_top_p_counts_all_the_ties_that_a_narrow_top_k_keeps(top_p, expected):
    logits = [np.log(999), *[0] * 999]
    _, left, _ = filtered([Row(logits, SamplingParams(top_k=2, top_p=top_p))], torch.float32)
    assert (left > -inf).sum() == expected


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.bfloat16, [1676, 3557, 3634, 1476, 4999, 1381, 3713, 1399, 3971, 4309, 4999]),
        (torch.float32, [1676, 3557, 3634, 1476, 4999, 1381, 3713, 1399, 3971, 4309, 4999]),
    ],
)
def test_seeds_give_the_tokens_of_a_sampler_that_sorts(dtype, expected):
    """These were recorded from such a sampler. A seed must keep its text in every release."""
    assert filtered(random_requests(5000, 9, 1), dtype)[2].tolist() == expected


@pytest.mark.parametrize("count", [1, 20, 128])
@pytest.mark.parametrize("width", [128, 700, 4111, 32_768, 40_007])
def test_the_largest_values_are_a_sorts_and_name_distinct_columns(width, count):
    normal = np.random.default_rng(width).normal(size=width)
    values = torch.tensor(np.array([shape(normal) for shape in SHAPES.values()], np.float32))
    found = largest(values, count)
    assert torch.equal(found.values, values.sort(descending=True).values[:, :count])
    assert torch.equal(values.gather(1, found.indices.long()), found.values)
    assert all(len(set(row)) == count for row in found.indices.tolist())
