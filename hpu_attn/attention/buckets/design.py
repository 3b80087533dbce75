"""Decides the set of buckets, from the limits, the profile and the user's flags."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from hpu_attn.attention.buckets import for_decode, for_prompts, for_sharing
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
from hpu_attn.attention.buckets.ranges import check_count, is_spaced_by_hand, ladder
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Buckets
from hpu_attn.attention.planning.step_time import Shape
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings

_Sizes = list[tuple[int, int, int]]  # vllm-gaudi's (batch, query, blocks)
_LEAST_BUDGET_FOR_LIGHT_SHARING = 20
_LEAST_BUDGET_TO_DIVIDE = 10
_USUAL_QUERIES = 4  # a token and three drafts


def design_buckets(limits: Limits, settings: Settings, profile: Profile) -> Buckets:
    listed = read_bucket_file(settings.bucket_file) if settings.bucket_file else []
    if isinstance(listed, Listed):
        return as_listed(limits, settings, profile, listed)
    decode = _decode(limits, settings, profile, [size for size in listed if size[1] == 1])
    prompt = _prompt(limits, settings, profile, [size for size in listed if size[1] > 1])
    by_hand = any(is_spaced_by_hand(settings, phase) for phase in ("DECODE", "PROMPT"))
    if limits.undeclared_drafts and not (listed or by_hand or settings.decode_graphs):
        decode |= _for_undeclared_drafts(limits, settings, profile)
    return _cheapest_first(limits, decode, prompt)


def as_listed(limits: Limits, settings: Settings, profile: Profile, listed: Listed) -> Buckets:
    """These very shapes, cut down to the limits, and those that it takes to cover every step."""
    widths = [shape.queries for shape in listed.decode]
    covering = covering_decodes(limits, settings, profile, [*widths, limits.tokens_per_decode])
    if mismatch := _mismatch(limits, listed, {shape.path for shape in covering}):
        raise InputError(
            f"Bucket file {settings.bucket_file} {mismatch}. Fit it again for this engine's flags."
        )
    decode = {*covering, *(limits.cut_decode(shape) for shape in listed.decode)}
    prompt = {*for_prompts.completed(limits, listed.prompt)}
    _check_budget("DECODE", settings.decode_graphs, len(decode), True)
    _check_budget("PROMPT", settings.prompt_graphs, len(prompt), True)
    return _cheapest_first(limits, decode, prompt)


def covering_decodes(
    limits: Limits, settings: Settings, profile: Profile, widths: Iterable[int]
) -> list[DecodeShape]:
    """The largest bucket of each path that may run, for rows of each of these many queries."""
    largest = [(limits.decode_tokens, limits.num_blocks)]
    families = _families(limits, settings.contiguous, profile)
    shapes = (
        for_decode.fitted(limits, family, largest)[0]
        for queries in sorted(set(widths))
        for family in _of_width(families, queries)
    )
    return [*dict.fromkeys(shapes)]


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

    size, further = limits.block_size, limits.narrower_groups
    return Buckets(sorted(decode, key=cost), sorted(prompt, key=cost), size, further)


def _families(limits: Limits, contiguous: bool | None, profile: Profile) -> list[Family]:
    """What it takes to cover every step on the paths that may run."""
    if contiguous is None:
        return [SLICE, GATHER] if profile.prefers_contiguous else [GATHER]
    if not contiguous:
        return [GATHER]
    return [SLICE, HEAVY_SHARING] if limits.shared_blocks else [SLICE]


def _decode(
    limits: Limits, settings: Settings, profile: Profile, listed: _Sizes
) -> set[DecodeShape]:
    families = _families(limits, settings.contiguous, profile)
    sizes = [(batch, blocks) for batch, _, blocks in listed]
    if not sizes and is_spaced_by_hand(settings, "DECODE"):
        sizes = _decode_grid(limits.in_rows(limits.tokens_per_decode), settings)
    shapes: set[DecodeShape] = set()
    if sizes:
        for family in _of_width(families, limits.tokens_per_decode):
            shapes.update(for_decode.fitted(limits, family, sizes))
    else:
        budget, further = _budgets(limits, settings.decode_graphs, profile.decode_graphs)
        for queries, fifths in _widths(limits, budget).items():
            own = _of_width(families, queries)
            shapes.update(_unshared(limits, own, budget * fifths // 5))
            own = [family for family in own if further and family.sliced_eighths in (0, 8)]
            for family in own:
                share = further * fifths // 5 // len(own)
                scattered = bool(settings.contiguous) and share > 1
                shapes.update(for_sharing.for_decodes(limits, family, share, scattered))
    _check_budget("DECODE", settings.decode_graphs, len(shapes), bool(sizes))
    return shapes


def _budgets(limits: Limits, given: int | None, usual: int) -> tuple[int, int]:
    """The graphs that cover every step, and the further ones that read shared blocks once."""
    if not limits.shared_blocks or (given or usual) < _LEAST_BUDGET_TO_DIVIDE:
        return given or usual, 0
    return (given - given // 5, given // 5) if given else (usual, usual // 4)


def _widths(limits: Limits, budget: int) -> dict[int, int]:
    """The queries in a row, and the fifths of the budget for each. Not every step has drafts."""
    if limits.tokens_per_decode == 1 or budget < _LEAST_BUDGET_TO_DIVIDE:
        return {limits.tokens_per_decode: 5}
    return {limits.tokens_per_decode: 4, 1: 1}


def _of_width(families: list[Family], queries: int) -> list[Family]:
    return [replace(family, queries=queries) for family in families]


def _unshared(limits: Limits, families: list[Family], budget: int) -> set[DecodeShape]:
    budgets: dict[Family, int] = {}
    if families[0] == SLICE and limits.shared_blocks and budget >= _LEAST_BUDGET_FOR_LIGHT_SHARING:
        budgets[LIGHT_SHARING] = budget // 8
        budget -= budget // 8
    if len(families) > 1:  # A gathered step is slower, so its padding of tokens matters less.
        budgets[families[1]] = max(1, budget * 2 // (5 if families[0].queries == 1 else 8))
        budget -= budgets[families[1]]
    budgets[families[0]] = max(1, budget)
    return {x for share in budgets.items() for x in for_decode.cheapest(limits, *share)}


def _prompt(limits: Limits, settings: Settings, profile: Profile, sizes: _Sizes) -> set[Shape]:
    if not sizes and is_spaced_by_hand(settings, "PROMPT"):
        sizes = _prompt_grid(limits, settings)
    if sizes:
        shapes = set(for_prompts.fitted(limits, sizes))
        _check_budget("PROMPT", settings.prompt_graphs, len(shapes), True)
        return shapes
    budget, further = _budgets(limits, settings.prompt_graphs, profile.prompt_graphs)
    sharing = for_sharing.for_prompts(limits, further - further // 2 * limits.undeclared_drafts)
    return {*for_prompts.cheapest(limits, budget), *sharing}


def _for_undeclared_drafts(
    limits: Limits, settings: Settings, profile: Profile
) -> set[DecodeShape]:
    """They take half of the prompts' further graphs, which would otherwise serve such steps."""
    _, further = _budgets(limits, settings.prompt_graphs, profile.prompt_graphs)
    family = replace(_families(limits, settings.contiguous, profile)[0], queries=_USUAL_QUERIES)
    return set(for_decode.doubling(limits, family, further // 2)) if further else set()


def _check_budget(phase: str, budget: int | None, count: int, by_hand: bool) -> None:
    if budget and count > budget:
        cause = "the bucket flags or file give" if by_hand else "the decode paths need"
        raise InputError(f"HPU_ATTN_{phase}_GRAPHS={budget} is too few: {cause} {count}.")


def _decode_grid(limits: Limits, settings: Settings) -> for_decode.Sizes:
    most, top = limits.decode_tokens, limits.num_blocks
    tokens = ladder(settings, "DECODE_BS", low=1, step=32, high=most, top=most)
    blocks = ladder(settings, "DECODE_BLOCK", low=128, step=128, high=top, top=top, growth=1.3)
    check_count(len(tokens) * len(blocks), "The VLLM_DECODE_*_BUCKET_* flags give")
    return list(product(tokens, blocks))


def _prompt_grid(limits: Limits, settings: Settings) -> _Sizes:
    size, longest = limits.block_size, limits.longest_chunk
    context = limits.blocks_per_sequence - 1
    axes = (
        ladder(settings, "PROMPT_BS", low=1, step=1, high=1, top=limits.max_num_seqs),
        ladder(
            settings, "PROMPT_QUERY", low=size, step=size, high=longest, top=longest, growth=1.4
        ),
        ladder(settings, "PROMPT_CTX", low=0, step=2, high=context, top=context),
    )
    check_count(len(axes[0]) * len(axes[1]) * len(axes[2]), "The VLLM_PROMPT_*_BUCKET_* flags give")
    return list(product(*axes))
