"""Variations of a user's traffic, so that its buckets also serve a slightly different day."""

from collections.abc import Sequence

import numpy as np

from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic
from hpu_attn.attention.planning.batch import Ints

_NEARBY_STEPS = 500


def nearby(traffic: Traffic) -> Traffic:
    random = np.random.default_rng(0)
    decode = [_varied_decodes(traffic.decode[i], random) for i in _drawn(traffic.decode, random)]
    mixed = _drawn(traffic.prompt, random)
    prompt = [_varied(traffic.prompt[i], random, decodes=False) for i in mixed]
    beside = [_varied_decodes(traffic.beside[i], random) for i in mixed]
    return Traffic(decode, prompt, beside, traffic.window)


def _drawn(samples: Sequence[Sample], random: np.random.Generator) -> list[int]:
    if not samples:
        return []
    weights = np.array([sample.weight for sample in samples])
    return list(random.choice(len(samples), _NEARBY_STEPS, p=weights / weights.sum()))


def _varied_decodes(sample: Sample, random: np.random.Generator) -> Sample:
    if len(sample.queries) == 0:
        return sample
    return _with_strays(_varied(sample, random, decodes=True), random)


def _varied(sample: Sample, random: np.random.Generator, decodes: bool) -> Sample:
    """Give a step up to twice or half its sequences and tokens."""
    count_factor, length_factor, prefix_factor = 2 ** random.triangular(-1, 0, 1, size=3)
    count = len(sample.queries)
    is_quiet_hour = random.integers(4) == 0
    wanted = count ** random.random() if is_quiet_hour else count * count_factor
    new_count = max(int(wanted + random.random()), 1)
    sample = sample.select(np.arange(new_count) % count)
    if random.integers(2) == 0:
        prefix_factor = 1
    prefix = sample.common.copy()
    np.maximum.at(prefix, sample.parents, sample.common)  # A parent has its children's prefix too.
    prefix = np.minimum(prefix, sample.contexts)
    suffix = sample.contexts - prefix
    return Sample(
        weight=1,
        contexts=_round_up(prefix * prefix_factor + suffix * length_factor),
        queries=sample.queries if decodes else _round_up(sample.queries * length_factor),
        parents=sample.parents,
        common=_round_up(sample.common * prefix_factor),
    )


def _round_up(numbers: np.ndarray) -> Ints:
    return np.ceil(numbers).astype(np.int64)


def _with_strays(sample: Sample, random: np.random.Generator) -> Sample:
    """In one step of three, some sequences share blocks that the traffic did not foretell.

    A slice cannot serve those alone. Without such samples they would take the largest gather.
    """
    count = len(sample.queries)
    if count == 1 or random.integers(3):
        return sample
    strays = random.integers(1, count, int(count ** random.random()))
    parents = sample.parents.copy()
    parents[strays] = random.integers(strays)
    common = sample.common.copy()
    common[strays] = sample.contexts[strays]
    return sample._replace(parents=parents, common=common)
