"""Decides the set of buckets, from the limits, the profile and the user's flags.

The planner pads a step to the first bucket that holds it, and splits one that none holds. So a set
covers every step once each path has a bucket for the longest single sequence.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from hpu_attn.errors import InputError
from hpu_attn.planning.batch import Ints, ceil_div
from hpu_attn.planning.buckets.file import read_bucket_file
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.planning.buckets.optimiser import candidates, least_padding
from hpu_attn.planning.buckets.ranges import check_count, is_spaced_by_hand, ladder
from hpu_attn.planning.shapes import Shape
from hpu_attn.profiles import Profile
from hpu_attn.settings import Settings

Sizes = list[tuple[int, int]]  # (tokens, blocks)


@dataclass(frozen=True)
class Family:
    """Buckets that give the same share of their blocks to the span."""

    sliced_eighths: int = 0
    prompt: bool = False

    @property
    def spans_the_cache(self) -> bool:
        return self.sliced_eighths >= 7

    def shape(self, tokens: int, blocks: int) -> Shape:
        span = ceil_div(blocks * self.sliced_eighths, 8)
        return Shape(self.prompt, tokens, span, blocks - span)

    def most_tokens(self, limits: Limits) -> int:
        return limits.prompt_tokens if self.prompt else limits.decode_tokens

    def most_blocks(self, limits: Limits, tokens: int) -> int:
        if self.prompt:
            return limits.prompt_blocks
        return limits.num_blocks if self.spans_the_cache else limits.decode_blocks(tokens)


def decode_families(limits: Limits, contiguous: bool | None) -> list[Family]:
    """Where blocks can be shared, a contiguous bucket keeps an eighth for their further readers.

    That lane is not wasted without sharing, as it takes the blocks above the span. Heavier sharing
    goes to the gather path or, if that is forbidden, to buckets with the shares reversed.
    """
    gather, sliced = Family(), Family(7 if limits.shared_blocks else 8)
    if contiguous is None:
        return [sliced, gather]
    if not contiguous:
        return [gather]
    return [sliced, Family(1)] if limits.shared_blocks else [sliced]


def design_buckets(limits: Limits, settings: Settings, profile: Profile) -> list[Shape]:
    """Every bucket, cheapest first."""
    listed = read_bucket_file(settings.bucket_file) if settings.bucket_file else []
    decode = [(batch, blocks) for batch, query, blocks in listed if query == 1]
    prompt = _packed(limits, (bucket for bucket in listed if bucket[1] > 1))
    if not decode and is_spaced_by_hand(settings, "DECODE"):
        decode = _decode_grid(limits, settings)
    if not prompt and is_spaced_by_hand(settings, "PROMPT"):
        prompt = _prompt_grid(limits, settings)
    families = decode_families(limits, settings.contiguous)
    shapes = _phase(limits, families, decode, settings.decode_graphs, profile.decode_graphs)
    shapes |= _phase(
        limits, [Family(prompt=True)], prompt, settings.prompt_graphs, profile.prompt_graphs
    )
    return sorted(shapes, key=lambda shape: (limits.work(shape), -shape.span, shape))


def _phase(
    limits: Limits, families: list[Family], by_hand: Sizes, budget: int | None, default: int
) -> set[Shape]:
    phase = "PROMPT" if families[0].prompt else "DECODE"
    shapes = set()
    for i, family in enumerate(families):
        share = max(1, ((budget or default) + len(families) - 1 - i) // len(families))
        sizes = _fitted(limits, family, by_hand) if by_hand else _optimal(limits, family, share)
        shapes |= {family.shape(*size) for size in sizes}
    if budget and len(shapes) > budget:
        cause = "the bucket flags or file give" if by_hand else "the decode paths need"
        raise InputError(f"HPU_ATTN_{phase}_GRAPHS={budget} is too few: {cause} {len(shapes)}.")
    return shapes


@lru_cache
def _optimal(limits: Limits, family: Family, budget: int) -> Sizes:
    tokens = candidates(family.most_tokens(limits), 32 if family.prompt else 16)
    top = family.most_blocks(limits, int(tokens[-1]))
    usual = top if family.prompt else limits.decode_blocks(limits.decode_tokens)
    blocks = np.union1d(candidates(usual, 32), [limits.blocks_per_sequence, top])
    if family.prompt:
        blocks = np.union1d(blocks, ceil_div(tokens, limits.block_size))

    def work(tokens: Ints, blocks: Ints) -> np.ndarray:
        return np.asarray(limits.work(Shape(family.prompt, tokens, 0, blocks)))  # type: ignore[arg-type]

    likelihood = _likelihood(limits, family, tokens, blocks, usual)
    return _fitted(limits, family, least_padding(tokens, blocks, likelihood, work, budget))


def _likelihood(
    limits: Limits, family: Family, tokens: Ints, blocks: Ints, usual: int
) -> np.ndarray:
    """How often steps round up to each candidate, for traffic that we know nothing of."""

    def evenly(least: int, most: int) -> np.ndarray:
        least = min(least, most)
        return np.diff(np.clip(blocks, least - 1, most), prepend=least - 1) / (most - least + 1)

    rows = []
    for fewest, most in zip((np.append(0, tokens[:-1]) + 1).tolist(), tokens.tolist(), strict=True):
        if family.prompt:  # Half have no cached context, and short ones are the more common.
            own = ceil_div(most, limits.block_size)
            row = (evenly(own, own) + evenly(own, usual)) / most**0.5
        else:
            row = evenly(fewest, limits.decode_blocks(most))
            if family.spans_the_cache:  # Other requests' blocks can lengthen the span.
                row = row + evenly(fewest, usual)
        rows.append(row * (most - fewest + 1))
    likelihood = np.array(rows)
    likelihood[-1, -1] += 1e-6  # A span may reach the end of the cache, however few use it.
    return likelihood


def _fitted(limits: Limits, family: Family, sizes: Sizes) -> Sizes:
    """Cut the sizes down to what can occur, and add one for the longest sequence if none is."""
    fitted = []
    for tokens, blocks in sizes:
        tokens = min(tokens, family.most_tokens(limits))
        fitted.append((tokens, min(max(blocks, 1), family.most_blocks(limits, tokens))))
    needed = family.most_blocks(limits, 1) if family.spans_the_cache else limits.blocks_per_sequence
    if max(blocks for _, blocks in fitted) < needed:
        fitted.append((max(fitted)[0], needed))
    return fitted


def _packed(limits: Limits, buckets: Iterable[tuple[int, int, int]]) -> Sizes:
    """vllm-gaudi's (batch, query, context blocks) as the size of those prompts side by side."""
    size = limits.block_size
    return [(n * query, n * (ceil_div(query, size) + context)) for n, query, context in buckets]


def _decode_grid(limits: Limits, settings: Settings) -> Sizes:
    most, top = limits.decode_tokens, limits.num_blocks
    tokens = ladder(settings, "DECODE_BS", low=1, step=32, high=most, top=most)
    blocks = ladder(settings, "DECODE_BLOCK", low=128, step=128, high=top, top=top, growth=1.3)
    check_count(len(tokens) * len(blocks), "The VLLM_DECODE_*_BUCKET_* flags give")
    return list(product(tokens, blocks))


def _prompt_grid(limits: Limits, settings: Settings) -> Sizes:
    size, longest = limits.block_size, min(limits.prompt_tokens, limits.max_model_len)
    context = limits.blocks_per_sequence - 1
    axes = (
        ladder(settings, "PROMPT_BS", low=1, step=1, high=1, top=limits.max_num_seqs),
        ladder(
            settings, "PROMPT_QUERY", low=size, step=size, high=longest, top=longest, growth=1.4
        ),
        ladder(settings, "PROMPT_CTX", low=0, step=2, high=context, top=context),
    )
    check_count(len(axes[0]) * len(axes[1]) * len(axes[2]), "The VLLM_PROMPT_*_BUCKET_* flags give")
    return _packed(limits, product(*axes))
