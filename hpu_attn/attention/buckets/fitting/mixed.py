"""What each whole graph, and each size of a cut pass, would cost the steps that hold prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_attn.attention.buckets.covering import bounding_sizes
from hpu_attn.attention.buckets.fitting import prompts
from hpu_attn.attention.buckets.fitting.decode import Decodes, DecodeSizes
from hpu_attn.attention.buckets.fitting.needs import Needs
from hpu_attn.attention.buckets.fitting.search import Problem, Sizes
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning import padding
from hpu_attn.attention.planning.batch import Ints
from hpu_attn.attention.planning.packing import PromptSizes
from hpu_attn.attention.planning.shapes import PassShape, Shape
from hpu_attn.attention.planning.step_time import StepTime

# Attention's own graphs are few, so a cut pass is taken to spend so much more than it needs there.
_PADDING_OF_PARTS = 1.4


class MixedSizes(NamedTuple):
    """The fields of some `PassShape`s. A part that one lacks has no rows."""

    tokens: Ints
    decode: DecodeSizes
    prompt: PromptSizes

    @classmethod
    def of(cls, sizes: Sizes) -> "MixedSizes":
        tokens, decode, prompt = np.split(sizes.T, [1, 1 + len(DecodeSizes._fields)])
        return cls(tokens[0], DecodeSizes(*decode), PromptSizes(*prompt))

    def as_sizes(self) -> Sizes:
        return np.vstack([self.tokens, self.decode, self.prompt]).T

    def shapes(self) -> list[PassShape]:
        shapes = []
        decodes = self.decode.shapes()
        prompt_shapes = prompts.shapes_of(self.prompt)
        for i, tokens in enumerate(self.tokens.tolist()):
            parts: list[Shape] = [decodes[i], prompt_shapes[i]]
            shapes.append(PassShape(tokens, tuple(part for part in parts if part.rows)))
        return shapes


class CutSizes(Problem):
    """The search for the sizes of cut passes, where the budget is too small for the bound."""

    def __init__(
        self, tokens: Ints, most: int, time: StepTime, weights: np.ndarray, step_times: np.ndarray
    ) -> None:
        self._tokens = tokens
        self._most = most
        self._time = time
        self.weights = weights
        self.step_times = step_times
        self.least_times = self._price(tokens)
        self.other_times = np.full(len(tokens), self._price(np.array(most)))

    def exact(self) -> Sizes:
        return self._tokens[:, None]

    def usable(self, sizes: Sizes) -> Sizes:
        return sizes.clip(max=self._most)

    def times(self, sizes: Sizes) -> np.ndarray:
        return np.where(sizes[:, 0] >= self._tokens[:, None], self._price(sizes[:, 0]), np.inf)

    def _price(self, tokens: Ints) -> np.ndarray:
        """Of two sizes that take the same time, the smaller is preferred."""
        tie_breaker = self.step_times.min() * 0.01 * tokens / self._most
        return np.asarray(self._time.card.outside_attention(tokens) + tie_breaker)


class WholeSteps(Problem):
    """The search for whole graphs. A step that none holds is cut."""

    def __init__(
        self,
        decodes: Decodes,
        chunks: Needs,
        limits: Limits,
        time: StepTime,
        weights: np.ndarray,
        cut_sizes: Sequence[int],
    ) -> None:
        self._decodes = decodes
        self._chunks = chunks
        self._limits = limits
        self._time = time
        self._token_sizes = np.array(bounding_sizes(limits, time.card.profile.tile_tokens))
        self._tokens = (decodes.needs.tokens + chunks.tokens).clip(max=cut_sizes[-1])
        cut_size = np.array(cut_sizes)[np.searchsorted(cut_sizes, self._tokens)]
        self._most_tokens = padding.most_tokens(self._tokens, cut_size)

        card = time.card
        attention = decodes.least_times() + prompts.least_times(chunks, time)
        parts = np.sign(decodes.needs.tokens) + np.sign(chunks.tokens)
        self.weights = weights
        self.least_times = card.outside_attention(self._tokens) + attention
        self.step_times = self.least_times
        self.other_times = card.outside_attention(cut_size) + card.cuts(parts)
        self.other_times += _PADDING_OF_PARTS * attention

    def exact(self) -> Sizes:
        sizes = []
        for decode in self._decodes.exact():
            for prompt in prompts.exact_sizes(self._chunks):
                sizes.append(MixedSizes(self._tokens, decode, prompt).as_sizes())
        return np.vstack(sizes)

    def usable(self, sizes: Sizes) -> Sizes:
        buckets = MixedSizes.of(sizes)
        places = self._token_sizes.searchsorted(buckets.tokens)
        tokens = self._token_sizes[places.clip(max=len(self._token_sizes) - 1)]
        decode = self._decodes.within_limits(buckets.decode)
        # No part needs room for more tokens than the pass has.
        prompt = buckets.prompt._replace(
            rows=np.minimum(buckets.prompt.rows, tokens),
            queries=np.minimum(buckets.prompt.queries, tokens),
        )
        prompt, prompt_is_small = prompts.within_limits(prompt, self._limits)
        decode = DecodeSizes(*np.array(decode) * (buckets.decode.rows > 0))
        usable = MixedSizes(tokens, decode, prompt).as_sizes()
        return usable[prompt_is_small]

    def times(self, sizes: Sizes) -> np.ndarray:
        buckets = MixedSizes.of(sizes)
        times = self._time.card.outside_attention(buckets.tokens)
        times = times + self._time.decode(*buckets.decode) + buckets.prompt.times(self._time)
        fits = buckets.tokens >= self._tokens[:, None]
        fits &= buckets.tokens <= self._most_tokens[:, None]
        fits &= self._decodes.fit(buckets.decode) | (self._decodes.needs.tokens == 0)[:, None]
        fits &= prompts.fit_whole(self._chunks, buckets.prompt)
        return np.where(fits, times, np.inf)
