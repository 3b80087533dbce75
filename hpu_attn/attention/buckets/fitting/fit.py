"""Fits buckets to traffic, and a little to what else the server may meet."""

from collections.abc import Iterator, Sequence

import numpy as np

from hpu_attn.attention.buckets.design import covering_decodes
from hpu_attn.attention.buckets.fitting.decode import Decodes
from hpu_attn.attention.buckets.fitting.prompts import Prompts
from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic, holes_in
from hpu_attn.attention.buckets.fitting.search import search
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.buckets.traffic import decode_steps, prompt_steps
from hpu_attn.attention.planning.batch import Batch, Ints
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import needed_pairs, prefill_time
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings

# The shares of the time that is minimised.
_AS_GIVEN = 0.75  # the traffic
_NEARBY = 0.2  # variations of it
_ANY = 0.05  # steps at every scale
_NEARBY_STEPS = 500
_ANY_STEPS = 300


def fit_buckets(
    traffic: Traffic,
    limits: Limits,
    settings: Settings,
    profile: Profile,
    decode_graphs: int,
    prompt_graphs: int,
) -> Listed:
    """The budgets include the buckets that a server adds so that every step is covered."""
    covering = covering_decodes(limits, settings, profile, [limits.tokens_per_decode])
    if decode_graphs < len(covering):
        raise InputError(
            f"{decode_graphs} decode graphs are too few: the decode paths need {len(covering)}."
        )
    if decode_graphs >= 5 * len(covering):  # Not every step has drafts.
        covering = covering_decodes(limits, settings, profile, [1, limits.tokens_per_decode])
    random = np.random.default_rng(0)
    traffic = traffic.within(limits)

    batches, weights = _weighted_steps(traffic, limits, settings, random, decodes=True)
    decode = search(Decodes(limits, batches, weights, covering), decode_graphs, covering)

    batches, weights = _weighted_steps(traffic, limits, settings, random, decodes=False)
    longest = PrefillShape(1, min(limits.longest_chunk, 512), limits.longest_sequence - 1)
    prompt = search(Prompts(limits, batches, weights), prompt_graphs, [longest])
    return Listed(limits.block_size, decode[len(covering) :], prompt)


def _weighted_steps(
    traffic: Traffic, limits: Limits, settings: Settings, random: np.random.Generator, decodes: bool
) -> tuple[Iterator[Batch], np.ndarray]:
    """The steps of one phase that the fit serves, and their weights.

    A batch is built when it is asked for, since all of them may not fit in memory at once.
    """
    given = traffic.decode if decodes else traffic.prompt
    nearby = _nearby(given, random, decodes)
    at_every_scale = _any_decodes(limits, random) if decodes else _any_prompts(limits)
    samples: list[Sample] = []
    weights = []
    for share, group in ((_AS_GIVEN, given), (_NEARBY, nearby), (_ANY, at_every_scale)):
        group = [sample.within(limits, traffic.window, decodes) for sample in group]
        time = sum(sample.weight * _rough_time(sample) for sample in group)
        weights += [share * sample.weight / time for sample in group]
        samples += group
    holes = [holes_in(settings, random.random()) for _ in samples]
    batches = (sample.batch(limits, traffic.window, holes[i]) for i, sample in enumerate(samples))
    return batches, np.array(weights)


def _rough_time(sample: Sample) -> float:
    tokens = sample.queries.sum()
    pairs = needed_pairs(sample.queries, sample.contexts).sum()
    return float(prefill_time(tokens, sample.contexts.sum() + tokens, pairs))


def _nearby(samples: Sequence[Sample], random: np.random.Generator, decodes: bool) -> list[Sample]:
    if not samples:
        return []
    weights = np.array([sample.weight for sample in samples])
    drawn = random.choice(len(samples), _NEARBY_STEPS, p=weights / weights.sum())
    varied = [_varied(samples[i], random, decodes) for i in drawn]
    if decodes:
        return [_with_strays(sample, random) for sample in varied]
    return varied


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


def _any_decodes(limits: Limits, random: np.random.Generator) -> list[Sample]:
    queries = limits.tokens_per_decode
    steps = decode_steps(limits.in_rows(queries), _ANY_STEPS)
    samples = []
    for rows, blocks in zip(steps.tokens, steps.blocks, strict=True):
        context = max(blocks // rows * limits.block_size - queries, 0)
        sample = _weighted_by_slowdown(np.full(rows, context), np.full(rows, queries))
        samples.append(_with_strays(sample, random))
    return samples


def _any_prompts(limits: Limits) -> list[Sample]:
    steps = prompt_steps(limits, _ANY_STEPS)
    return [_weighted_by_slowdown(step.contexts, step.queries) for step in steps]


def _weighted_by_slowdown(contexts: Ints, queries: Ints) -> Sample:
    """With this weight, a small step counts as much as a large one."""
    sample = Sample.unshared(1, contexts, queries)
    return sample._replace(weight=1 / _rough_time(sample))
