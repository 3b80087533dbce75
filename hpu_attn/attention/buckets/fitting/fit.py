"""Fits buckets to traffic: to the user's, and a little to what else the server may meet."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets import covering, extremes
from hpu_attn.attention.buckets.fitting import prompts
from hpu_attn.attention.buckets.fitting.decode import (
    DecodeParts,
    Decodes,
    DecodeSizes,
    WholeDecodes,
)
from hpu_attn.attention.buckets.fitting.default_traffic import default_traffic
from hpu_attn.attention.buckets.fitting.mixed import CutSizes, MixedSizes, WholeSteps
from hpu_attn.attention.buckets.fitting.needs import Needs
from hpu_attn.attention.buckets.fitting.samples import Sample, Traffic, holes_in
from hpu_attn.attention.buckets.fitting.search import search
from hpu_attn.attention.buckets.fitting.variations import nearby
from hpu_attn.attention.buckets.target import Target
from hpu_attn.attention.planning import padding
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.packing import PromptSizes
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape
from hpu_attn.config.errors import InputError

# The shares of the time that is minimised, if the user gives traffic.
_AS_GIVEN = 0.75
_NEARBY = 0.2  # variations of it
_ANY = 0.05  # default traffic
_LOADS_BESIDE_GIVEN = 300
_LOADS_FOR_EACH_GRAPH = 36
_LEAST_LOADS = 200
_MOST_LOADS = 3000

# How the graphs beside the plain decodes' and the cut passes are divided. The rest are whole.
_DECODE_PARTS_SHARE = 0.16
_PROMPT_PARTS_SHARE = 0.34
_WEIGHT_IF_WHOLE = 0.2  # A step that a whole graph holds counts little for the parts.


class _Share(NamedTuple):
    """Some traffic, and its share of what is minimised."""

    traffic: Traffic
    share: float
    by_time: bool  # whether a step counts by its time. Otherwise its slowdown counts.


class _Steps(NamedTuple):
    """Each list has an item for each step."""

    decode: list[Sample]
    prompt: list[Sample]
    weights: np.ndarray


@lru_cache(maxsize=4)
def default_fit(target: Target, graphs: int) -> "Fit":
    """Few `graphs`, or a small cache, need fewer samples."""
    count = _LOADS_FOR_EACH_GRAPH * min(graphs, target.limits.num_blocks // 16)
    count = min(max(count, _LEAST_LOADS), _MOST_LOADS)
    traffic = default_traffic(target.limits, count, window=target.time.widest.size.window)
    return Fit(target, [_Share(traffic, 1.0, by_time=False)])


def fit_to(traffic: Traffic, target: Target) -> "Fit":
    limits = target.limits
    traffic = traffic.within(limits)
    at_every_scale = default_traffic(limits, _LOADS_BESIDE_GIVEN, window=traffic.window)
    shares = [
        _Share(traffic, _AS_GIVEN, by_time=True),
        _Share(nearby(traffic).within(limits), _NEARBY, by_time=True),
        _Share(at_every_scale, _ANY, by_time=False),
    ]
    return Fit(target, shares)


class Fit:
    """Each method spends a budget of graphs, which includes those that cover every step."""

    def __init__(self, target: Target, shares: Sequence[_Share]) -> None:
        self._target = target
        self._limits = target.limits
        self._time = target.time
        self._window = shares[0].traffic.window
        self._shares = shares

    def buckets(self, decode_graphs: int, prompt_graphs: int) -> Buckets:
        decode = self.decodes(decode_graphs)
        return self.beside_decodes(prompt_graphs)._replace(decode=decode)

    def decodes(self, budget: int, only_widest: bool = False) -> list[DecodeShape]:
        """Find the graphs for steps that only decode."""
        required = self._target.covering_decodes([self._limits.tokens_per_decode])
        if budget < len(required):
            raise InputError(
                f"{budget} decode graphs are too few: the decode paths need {len(required)}."
            )
        if budget >= 5 * len(required) and not only_widest:  # Not every step has drafts.
            required = self._target.covering_decodes([1, self._limits.tokens_per_decode])
        steps = self._plain
        decodes = self._decodes(steps.decode, required)
        required = self._within_half(budget, required, self._extremes(required[0]))
        kind = WholeDecodes if self._target.runs_model else DecodeParts
        problem = kind(decodes, self._time, steps.weights, self._step_times(steps), required)
        found = DecodeSizes(*search(problem, budget - len(required)).T).shapes()
        return list(dict.fromkeys(required + found))

    def beside_decodes(self, budget: int) -> Buckets:
        """Find the graphs for all other steps. Those that cover every step are always there."""
        if not self._target.runs_model:
            return Buckets(prompt_parts=self._prompt_parts(self._mixed.weights, budget))
        cut_sizes = self.cut_sizes(budget)
        left = budget - len(cut_sizes)
        decode_parts = max(int(left * _DECODE_PARTS_SHARE), len(self._covering_parts))
        prompt_parts = max(int(left * _PROMPT_PARTS_SHARE), 1)

        steps = self._mixed
        whole = WholeSteps(
            self._decodes(steps.decode, self._paths),
            self._needs(steps.prompt),
            self._limits,
            self._time,
            steps.weights,
            cut_sizes,
        )
        sizes = search(whole, left - decode_parts - prompt_parts)
        is_whole = whole.times(sizes).min(axis=1, initial=np.inf) < whole.other_times
        weights = np.where(is_whole, _WEIGHT_IF_WHOLE, 1) * steps.weights
        return Buckets(
            mixed=MixedSizes.of(sizes).shapes(),
            cut=[PassShape(tokens) for tokens in cut_sizes],
            decode_parts=self.decode_parts(decode_parts, weights),
            prompt_parts=self._prompt_parts(weights, prompt_parts),
        )

    def cut_sizes(self, budget: int) -> list[int]:
        """Keep the bound on padding if that takes at most half of the `budget`."""
        sizes = self._target.bounding_sizes()
        if 2 * len(sizes) <= budget:
            return sizes
        steps = self._mixed
        most = self._limits.max_num_batched_tokens
        tokens = self._needs(steps.decode).tokens + self._needs(steps.prompt).tokens
        tokens = tokens.clip(max=most)
        problem = CutSizes(tokens, most, self._time, steps.weights, self._step_times(steps))
        return sorted({*search(problem, budget // 3 - 1)[:, 0].tolist(), most})

    def decode_parts(self, budget: int, weights: np.ndarray | None = None) -> list[DecodeShape]:
        """Find attention's graphs for the decodes of steps that are cut."""
        steps = self._mixed
        required = self._covering_parts
        if self._limits.shared_blocks:
            longest_prefix = extremes.for_longest_prefix(self._paths[0], self._limits)
            required = self._within_half(budget, required, [[longest_prefix]])
        decodes = self._decodes(steps.decode, self._paths)
        weights = steps.weights if weights is None else weights
        problem = DecodeParts(decodes, self._time, weights, self._step_times(steps), required)
        found = DecodeSizes(*search(problem, budget - len(required)).T).shapes()
        return list(dict.fromkeys(required + found))

    def _prompt_parts(self, weights: np.ndarray, budget: int) -> list[Shape]:
        steps = self._mixed
        required = covering.covering_prompt(self._limits)
        has_prompt = np.flatnonzero([len(sample.queries) for sample in steps.prompt])
        problem = prompts.PromptParts(
            [steps.prompt[i] for i in has_prompt],
            self._window,
            self._limits,
            self._time,
            weights[has_prompt],
            self._step_times(steps)[has_prompt],
            required,
        )
        found = prompts.shapes_of(PromptSizes(*search(problem, budget - 1).T))
        return list(dict.fromkeys([required, *found]))

    def _within_half(
        self, budget: int, required: list[DecodeShape], groups: Iterable[list[DecodeShape]]
    ) -> list[DecodeShape]:
        """Add each group to `required` if that leaves half of the `budget` to the traffic."""
        for group in groups:
            extended = list(dict.fromkeys([*required, *map(self._limits.cut_decode, group)]))
            if 2 * len(extended) <= budget:
                required = extended
        return required

    def _extremes(self, largest: DecodeShape) -> Iterator[list[DecodeShape]]:
        """Yield groups of buckets for rare decodes, the most needed first."""
        limits = self._limits
        yield [extremes.for_lone_request(largest)]
        if limits.shared_blocks:
            yield [extremes.for_longest_prefix(self._paths[0], limits)]
        if not self._target.runs_model:
            return
        yield extremes.for_large_batches(largest, limits, self._time)
        if limits.shared_blocks:
            yield extremes.for_few_on_a_prefix(largest, limits)
        yield extremes.for_small_batches(largest, limits, self._time)

    @cached_property
    def _paths(self) -> list[DecodeShape]:
        """A bucket of each path that may run, with room for all drafts."""
        return self._target.covering_decodes([self._limits.tokens_per_decode])

    @cached_property
    def _covering_parts(self) -> list[DecodeShape]:
        return self._target.covering_decode_parts()

    @cached_property
    def _plain(self) -> _Steps:
        """The steps that only decode."""
        groups = []
        for traffic, _, _ in self._shares:
            no_prompts = [Sample.empty()] * len(traffic.decode)
            weights = np.array([sample.weight for sample in traffic.decode], float)
            groups.append(_Steps(list(traffic.decode), no_prompts, weights))
        return self._joined(groups)

    @cached_property
    def _mixed(self) -> _Steps:
        """The steps with prompts, and those whose drafts are too ragged for a plain decode."""
        groups = []
        for traffic, _, _ in self._shares:
            decode = list(traffic.beside)
            prompt = list(traffic.prompt)
            weights = [sample.weight for sample in prompt]
            needs = self._needs(traffic.decode)
            in_rows = needs.sequences * needs.longest_chunk
            for i in np.flatnonzero(in_rows > padding.most_tokens(needs.tokens, 0)):
                decode.append(traffic.decode[i])
                prompt.append(Sample.empty())
                weights.append(traffic.decode[i].weight)
            groups.append(_Steps(decode, prompt, np.array(weights, float)))
        return self._joined(groups)

    def _joined(self, groups: Sequence[_Steps]) -> _Steps:
        """Scale each traffic's weights to its share."""
        decode = []
        prompt = []
        weights = []
        for steps, (_, share, by_time) in zip(groups, self._shares, strict=True):
            unscaled = steps.weights * self._step_times(steps) if by_time else steps.weights
            decode += steps.decode
            prompt += steps.prompt
            weights.append(share * unscaled / unscaled.sum())
        return _Steps(decode, prompt, np.concatenate(weights))

    def _step_times(self, steps: _Steps) -> np.ndarray:
        """The time of each step in one whole graph without padding."""
        decodes = self._decodes(steps.decode, self._paths)
        chunks = self._needs(steps.prompt)
        outside = self._time.card.outside_attention(decodes.needs.tokens + chunks.tokens)
        return np.asarray(outside + decodes.least_times() + prompts.least_times(chunks, self._time))

    def _decodes(self, samples: Sequence[Sample], covering: Sequence[DecodeShape]) -> Decodes:
        shares = np.random.default_rng(0).random(len(samples))
        holes = holes_in(self._target.defrag, shares)
        return Decodes(self._needs(samples), holes, self._limits, self._time, covering)

    def _needs(self, samples: Sequence[Sample]) -> Needs:
        return Needs.of(samples, self._limits.block_size, self._window)
