"""Fits buckets to traffic, and a little to what else the server may meet."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from hpu_attn.attention.buckets.design import covering_decodes
from hpu_attn.attention.buckets.fitting.decode import Decodes
from hpu_attn.attention.buckets.fitting.prompts import Prompts
from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic
from hpu_attn.attention.buckets.fitting.search import search
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.buckets.traffic import decode_steps, prompt_steps
from hpu_attn.attention.planning.batch import Batch, Ints
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import needed_pairs, prefill_time
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings

# The shares of the time that is minimised: the traffic, variations of it, and steps at every scale.
_AS_GIVEN, _NEARBY, _ANY = 0.75, 0.2, 0.05
_NEARBY_STEPS, _ANY_STEPS = 500, 300
_MOST_HOLES = 0.1  # for each block in use, where blocks are remapped


def holes_in(settings: Settings, share: float) -> float:
    """Holes in the span for each block in use, if `share` of those that remapping allows are."""
    return math.inf if settings.defrag is False else share * _MOST_HOLES


def fit_buckets(
    traffic: Traffic,
    limits: Limits,
    settings: Settings,
    profile: Profile,
    decode_graphs: int,
    prompt_graphs: int,
) -> Listed:
    """The budgets include the buckets that a server adds so that every step is covered."""
    random, traffic = np.random.default_rng(0), traffic.within(limits)

    def cases(decodes: bool) -> tuple[list[Batch], np.ndarray]:
        given = traffic.decode if decodes else traffic.prompt
        groups = (
            (_AS_GIVEN, given),
            (_NEARBY, _nearby(given, random, decodes)),
            (_ANY, _any_decodes(limits, random) if decodes else _any_prompts(limits)),
        )
        batches, weights = [], []
        for share, group in groups:
            samples = [x.within(limits, traffic.window, decodes) for x in group]
            time = sum(x.weight * _rough_time(x) for x in samples)
            weights += [share * x.weight / time for x in samples]
            holes = (holes_in(settings, random.random()) for _ in samples)
            batches += [x.batch(limits, traffic.window, next(holes)) for x in samples]
        return batches, np.array(weights)

    covering = covering_decodes(limits, settings, profile, [limits.tokens_per_decode])
    if decode_graphs < len(covering):
        raise InputError(
            f"{decode_graphs} decode graphs are too few: the decode paths need {len(covering)}."
        )
    if decode_graphs >= 5 * len(covering):  # Not every step has drafts.
        covering = covering_decodes(limits, settings, profile, [1, limits.tokens_per_decode])
    decode = search(Decodes(limits, *cases(True), covering), decode_graphs, covering)
    longest = PrefillShape(1, min(limits.longest_chunk, 512), limits.longest_sequence - 1)
    prompt = search(Prompts(limits, *cases(False)), prompt_graphs, [longest])
    return Listed(limits.block_size, cast(list[DecodeShape], decode[len(covering) :]), prompt)


def _rough_time(sample: Sample) -> float:
    tokens, pairs = sample.queries.sum(), needed_pairs(sample.queries, sample.contexts).sum()
    return float(prefill_time(tokens, sample.contexts.sum() + tokens, pairs))


def _nearby(samples: Sequence[Sample], random: np.random.Generator, decodes: bool) -> list[Sample]:
    if not samples:
        return []
    weights = np.array([x.weight for x in samples])
    drawn = random.choice(len(samples), _NEARBY_STEPS, p=weights / weights.sum())
    varied = [_varied(samples[i], random, decodes) for i in drawn]
    return [_with_strays(sample, random) for sample in varied] if decodes else varied


def _varied(sample: Sample, random: np.random.Generator, decodes: bool) -> Sample:
    """With up to twice or half the sequences and tokens. One step in four is of a quiet hour."""
    count, (more, longer, longer_prefix) = len(sample.queries), 2 ** random.triangular(-1, 0, 1, 3)
    wanted = count * more if random.integers(4) else count ** random.random()
    sample = sample.select(np.arange(max(int(wanted + random.random()), 1)) % count)
    prefix = sample.common.copy()
    np.maximum.at(prefix, sample.parents, sample.common)
    prefix = np.minimum(prefix, sample.contexts)
    longer_prefix = longer_prefix if random.integers(2) else 1
    contexts, queries, common = np.ceil(
        [
            prefix * longer_prefix + (sample.contexts - prefix) * longer,
            sample.queries * (1 if decodes else longer),
            sample.common * longer_prefix,
        ]
    ).astype(np.int64)
    return Sample(1, contexts, queries, sample.parents, common)


def _with_strays(sample: Sample, random: np.random.Generator) -> Sample:
    """In one step of three, some sequences share blocks that the traffic did not foretell.

    A slice cannot serve those alone. Without such samples they would take the largest gather.
    """
    count = len(sample.queries)
    if count == 1 or random.integers(3):
        return sample
    strays = random.integers(1, count, int(count ** random.random()))
    parents, common = sample.parents.copy(), sample.common.copy()
    parents[strays], common[strays] = random.integers(strays), sample.contexts[strays]
    return sample._replace(parents=parents, common=common)


def _any_decodes(limits: Limits, random: np.random.Generator) -> list[Sample]:
    steps = zip(*decode_steps(limits.in_rows(limits.tokens_per_decode), _ANY_STEPS), strict=True)
    size, queries = limits.block_size, limits.tokens_per_decode
    samples = (
        _by_slowdown(np.full(rows, max(blocks // rows * size - queries, 0)), np.full(rows, queries))
        for rows, blocks in steps
    )
    return [_with_strays(sample, random) for sample in samples]


def _any_prompts(limits: Limits) -> list[Sample]:
    return [
        _by_slowdown(contexts, queries) for queries, contexts in prompt_steps(limits, _ANY_STEPS)
    ]


def _by_slowdown(contexts: Ints, queries: Ints) -> Sample:
    """A small step counts as much as a large one."""
    sample = Sample.unshared(1, contexts, queries)
    return sample._replace(weight=1 / _rough_time(sample))
