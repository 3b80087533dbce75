"""Decides the set of buckets, from the limits, the profile and the user's flags."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from hpu_attn.attention.buckets import for_decode, for_prompts, for_sharing, ranges
from hpu_attn.attention.buckets.file import read_bucket_file
from hpu_attn.attention.buckets.for_decode import (
    GATHER,
    HEAVY_SHARING,
    LIGHT_SHARING,
    SLICE,
    Family,
)
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.buckets.ranges import Size
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Buckets
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.step_time import Shape
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings

_LEAST_BUDGET_FOR_LIGHT_SHARING = 20
_LEAST_BUDGET_TO_DIVIDE = 10
_USUAL_QUERIES = 4  # a token and three drafts


class _Budget(NamedTuple):
    """How many graphs a phase may have."""

    ordinary: int  # that cover every step
    sharing: int  # that read shared blocks once


def design_buckets(limits: Limits, settings: Settings, profile: Profile) -> Buckets:
    """A bucket file outranks the range flags, and those outrank the profile's budgets."""
    from_file = read_bucket_file(settings.bucket_file) if settings.bucket_file else []
    if isinstance(from_file, Listed):
        return as_listed(limits, settings, profile, from_file)

    decode_sizes = [size for size in from_file if size.query == 1]
    decode_sizes = decode_sizes or ranges.decode_sizes(limits, settings)
    if decode_sizes:
        decode = _decodes_of_sizes(limits, settings, profile, decode_sizes)
    else:
        decode = _decodes_for_budget(limits, settings, profile)
    _check_budget("DECODE", settings.decode_graphs, len(decode), by_hand=bool(decode_sizes))

    prompt_sizes = [size for size in from_file if size.query > 1]
    prompt_sizes = prompt_sizes or ranges.prompt_sizes(limits, settings)
    if prompt_sizes:
        prompt = _prompts_of_sizes(limits, prompt_sizes)
        _check_budget("PROMPT", settings.prompt_graphs, len(prompt), by_hand=True)
    else:
        prompt = _prompts_for_budget(limits, settings, profile)

    if limits.undeclared_drafts and not (decode_sizes or prompt_sizes or settings.decode_graphs):
        decode |= _decodes_for_undeclared_drafts(limits, settings, profile)
    return _cheapest_first(limits, decode, prompt)


def as_listed(limits: Limits, settings: Settings, profile: Profile, listed: Listed) -> Buckets:
    """Take these very shapes, cut down to the limits, and add what it takes to cover every step."""
    widths = {shape.queries for shape in listed.decode} | {limits.tokens_per_decode}
    covering = covering_decodes(limits, settings, profile, widths)
    if mismatch := _mismatch(limits, listed, {shape.path for shape in covering}):
        raise InputError(
            f"Bucket file {settings.bucket_file} {mismatch}. Fit it again for this engine's flags."
        )
    decode = set(covering) | {limits.cut_decode(shape) for shape in listed.decode}
    prompt = set(for_prompts.completed(limits, listed.prompt))
    _check_budget("DECODE", settings.decode_graphs, len(decode), by_hand=True)
    _check_budget("PROMPT", settings.prompt_graphs, len(prompt), by_hand=True)
    return _cheapest_first(limits, decode, prompt)


def covering_decodes(
    limits: Limits, settings: Settings, profile: Profile, widths: Iterable[int]
) -> list[DecodeShape]:
    """The largest bucket of each path that may run. A width is a number of queries in a row."""
    largest = (limits.decode_tokens, limits.num_blocks)
    shapes = []
    for queries in sorted(set(widths)):
        for family in _families(limits, settings, profile, queries):
            shapes.append(for_decode.of_sizes(limits, family, [largest])[0])
    return list(dict.fromkeys(shapes))


def _mismatch(limits: Limits, listed: Listed, paths: set[str]) -> str | None:
    if listed.block_size != limits.block_size:
        return f"is for blocks of {listed.block_size} tokens, not of {limits.block_size}"
    for shape in listed.decode:
        if shape.path not in paths:
            return f"has {shape.path} buckets, which VLLM_CONTIGUOUS_PA or the profile rules out"
        if shape.queries > limits.tokens_per_decode:
            return f"is for {shape.queries - 1} drafts, not for {limits.tokens_per_decode - 1}"
    return None


def _cheapest_first(limits: Limits, decode: set[DecodeShape], prompt: set[Shape]) -> Buckets:
    def cost(shape: Shape) -> tuple[float, str]:
        return limits.time_of(shape), str(shape)

    return Buckets(
        sorted(decode, key=cost),
        sorted(prompt, key=cost),
        limits.block_size,
        limits.narrower_groups,
    )


def _families(limits: Limits, settings: Settings, profile: Profile, queries: int) -> list[Family]:
    """The families that it takes to cover every step on the paths that may run, main one first."""
    if settings.contiguous:
        families = [SLICE, HEAVY_SHARING] if limits.shared_blocks else [SLICE]
    elif settings.contiguous is None and profile.prefers_contiguous:
        families = [SLICE, GATHER]
    else:
        families = [GATHER]
    return [replace(family, queries=queries) for family in families]


def _budget(limits: Limits, from_flag: int | None, from_profile: int) -> _Budget:
    """Graphs for shared blocks are part of a flag's budget, and come on top of the profile's."""
    total = from_flag or from_profile
    if not limits.shared_blocks or total < _LEAST_BUDGET_TO_DIVIDE:
        return _Budget(ordinary=total, sharing=0)
    if from_flag:
        return _Budget(ordinary=total - total // 5, sharing=total // 5)
    return _Budget(ordinary=total, sharing=total // 4)


def _check_budget(phase: str, budget: int | None, count: int, by_hand: bool) -> None:
    if budget and count > budget:
        cause = "the bucket flags or file give" if by_hand else "the decode paths need"
        raise InputError(f"HPU_ATTN_{phase}_GRAPHS={budget} is too few: {cause} {count}.")


def _decodes_of_sizes(
    limits: Limits, settings: Settings, profile: Profile, sizes: list[Size]
) -> set[DecodeShape]:
    rows_and_blocks = [(size.batch, size.blocks) for size in sizes]
    shapes: set[DecodeShape] = set()
    for family in _families(limits, settings, profile, limits.tokens_per_decode):
        shapes.update(for_decode.of_sizes(limits, family, rows_and_blocks))
    return shapes


def _decodes_for_budget(limits: Limits, settings: Settings, profile: Profile) -> set[DecodeShape]:
    budget = _budget(limits, settings.decode_graphs, profile.decode_graphs)
    fifths_by_width = {limits.tokens_per_decode: 5}
    if limits.tokens_per_decode > 1 and budget.ordinary >= _LEAST_BUDGET_TO_DIVIDE:
        fifths_by_width = {limits.tokens_per_decode: 4, 1: 1}  # Not every step has drafts.
    shapes: set[DecodeShape] = set()
    for queries, fifths in fifths_by_width.items():
        families = _families(limits, settings, profile, queries)
        for family, graphs in _divide(limits, families, budget.ordinary * fifths // 5).items():
            shapes.update(for_decode.cheapest(limits, family, graphs))
        if not budget.sharing:
            continue
        unmixed = [family for family in families if family.sliced_eighths in (0, 8)]
        graphs = budget.sharing * fifths // 5 // len(unmixed)
        scattered = bool(settings.contiguous) and graphs > 1
        for family in unmixed:
            shapes.update(for_sharing.for_decodes(limits, family, graphs, scattered))
    return shapes


def _divide(limits: Limits, families: list[Family], budget: int) -> dict[Family, int]:
    """Divide a budget of graphs among families. The main one gets what the others leave."""
    main = families[0]
    graphs: dict[Family, int] = {}
    if main == SLICE and limits.shared_blocks and budget >= _LEAST_BUDGET_FOR_LIGHT_SHARING:
        graphs[LIGHT_SHARING] = budget // 8
        budget -= graphs[LIGHT_SHARING]
    if len(families) > 1:  # A gathered step is slower, so its padding of tokens matters less.
        gathering = families[1]
        share = budget * 2 // 5 if main.queries == 1 else budget // 4
        graphs[gathering] = max(1, share)
        budget -= graphs[gathering]
    graphs[main] = max(1, budget)
    return graphs


def _prompts_of_sizes(limits: Limits, sizes: list[Size]) -> set[Shape]:
    shapes = [
        PrefillShape(size.batch, size.query, size.blocks * limits.block_size) for size in sizes
    ]
    return set(for_prompts.completed(limits, shapes))


def _prompts_for_budget(limits: Limits, settings: Settings, profile: Profile) -> set[Shape]:
    budget = _budget(limits, settings.prompt_graphs, profile.prompt_graphs)
    sharing_graphs = budget.sharing
    if limits.undeclared_drafts:
        sharing_graphs -= budget.sharing // 2
    shapes = set(for_prompts.cheapest(limits, budget.ordinary))
    shapes.update(for_sharing.for_prompts(limits, sharing_graphs))
    return shapes


def _decodes_for_undeclared_drafts(
    limits: Limits, settings: Settings, profile: Profile
) -> set[DecodeShape]:
    """They take half of the prompts' graphs for shared blocks, which also serve such steps."""
    budget = _budget(limits, settings.prompt_graphs, profile.prompt_graphs)
    if not budget.sharing:
        return set()
    family = _families(limits, settings, profile, _USUAL_QUERIES)[0]
    return set(for_decode.doubling(limits, family, budget.sharing // 2))
