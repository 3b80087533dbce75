"""Decides the set of buckets, from the limits, the model of time and the user's flags."""

from dataclasses import replace
from functools import lru_cache

from hpu_attn.attention.buckets import covering, ranges
from hpu_attn.attention.buckets.file import read_bucket_file
from hpu_attn.attention.buckets.fitting.fit import default_fit
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.buckets.pooling import encoder_buckets, without_decodes
from hpu_attn.attention.buckets.ranges import Size
from hpu_attn.attention.buckets.target import Target
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape, Shape, Workload
from hpu_attn.attention.planning.step_time import StepTime
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings

_LEAST_BUDGET_TO_DIVIDE = 10
_USUAL_QUERIES = 4  # a token and three drafts
_DRAFTS_SHARE = 8  # One in so many graphs is for drafts that the library was not told of.
_PARTS_SHARE = 5  # Buckets that are given by hand get one in so many prompt graphs beside them.
# With a drafter, each width of rows gets one more graph for so many of the budget.
_EVEN_DECODES_SHARE = 3
_EVEN_PARTS_SHARE = 12


def design_buckets(limits: Limits, settings: Settings, time: StepTime) -> Buckets:
    target = target_of(limits, settings, time)
    if limits.workload is Workload.ENCODING:
        _, prompt_graphs = budgets(target, settings)
        return encoder_buckets(target, prompt_graphs)
    if limits.even_drafts and not settings.bucket_file:
        return _with_even_drafts(target, settings)
    buckets = _decoder_buckets(target, settings)
    return without_decodes(buckets) if limits.workload is Workload.PROMPTS else buckets


def _with_even_drafts(target: Target, settings: Settings) -> Buckets:
    """Steps without drafts keep all their buckets, so that a drafter at rest costs no padding.

    Further buckets have rows for all drafts, and for a single one, which suits large batches.
    """

    def with_width(queries: int) -> Target:
        limits = replace(target.limits, tokens_per_decode=queries, even_drafts=queries > 1)
        return replace(target, limits=limits)

    buckets = _decoder_buckets(with_width(1), settings)
    decode = list(buckets.decode)
    decode_parts = list(buckets.decode_parts)
    decode_budget, prompt_budget = budgets(target, settings)
    for queries in sorted({2, target.limits.tokens_per_decode}):
        wide = with_width(queries)
        budget = max(decode_budget // _EVEN_DECODES_SHARE, len(wide.covering_decodes([queries])))
        fit = default_fit(wide, budget)
        decode += fit.decodes(budget, only_widest=True)
        parts_budget = max(prompt_budget // _EVEN_PARTS_SHARE, len(wide.covering_decode_parts()))
        decode_parts += fit.decode_parts(parts_budget)
    return in_order(buckets._replace(decode=decode, decode_parts=decode_parts), target.time)


def _decoder_buckets(target: Target, settings: Settings) -> Buckets:
    """A bucket file outranks the range flags, and those outrank a fit to default traffic."""
    limits = target.limits
    from_file = read_bucket_file(settings.bucket_file) if settings.bucket_file else []
    if isinstance(from_file, Listed):
        return as_listed(target, settings, from_file)

    decode_sizes = [size for size in from_file if size.query == 1]
    decode_sizes = decode_sizes or ranges.decode_sizes(limits, settings)
    prompt_sizes = [size for size in from_file if size.query > 1]
    prompt_sizes = prompt_sizes or ranges.prompt_sizes(limits, settings)
    decode_graphs, prompt_graphs = budgets(target, settings)

    if decode_sizes:
        decode = _decodes_of_sizes(target, decode_sizes)
        _check_budget("DECODE", settings.decode_graphs, len(decode), by_hand=True)
    else:
        needed = len(target.covering_decodes([limits.tokens_per_decode]))
        _check_budget("DECODE", settings.decode_graphs, needed, by_hand=False)
        decode = _default_decodes(target, max(decode_graphs, needed))

    if prompt_sizes:
        prompt = _prompts_of_sizes(limits, prompt_sizes)
        _check_budget("PROMPT", settings.prompt_graphs, len(prompt), by_hand=True)
        others = Buckets(prompt_parts=prompt)
    else:
        others = _default_others(target, prompt_graphs)
    return _completed(target, settings, others._replace(decode=decode))


def target_of(limits: Limits, settings: Settings, time: StepTime) -> Target:
    return Target(limits, time, settings.contiguous, settings.defrag)


def budgets(target: Target, settings: Settings) -> tuple[int, int]:
    """Return the graphs for plain decodes, and for all other steps.

    Where requests can share blocks, a quarter more come on top of the profile's.
    """
    profile = target.time.card.profile

    def budget(from_flag: int | None, from_profile: int) -> int:
        has_more = target.limits.shared_blocks and from_profile >= _LEAST_BUDGET_TO_DIVIDE
        return from_flag or from_profile + has_more * (from_profile // 4)

    return (
        budget(settings.decode_graphs, profile.decode_graphs),
        budget(settings.prompt_graphs, profile.prompt_graphs),
    )


def as_listed(target: Target, settings: Settings, listed: Listed) -> Buckets:
    """Take these very shapes, cut down to the limits, and add what it takes to cover every step."""
    limits = target.limits
    given = listed.buckets
    widths = {shape.queries for shape in given.decode} | {limits.tokens_per_decode}
    covering_decodes = target.covering_decodes(sorted(widths))
    if mismatch := _mismatch(limits, listed, {shape.path for shape in covering_decodes}):
        raise InputError(
            f"Bucket file {settings.bucket_file} {mismatch}. Fit it again for this engine's flags."
        )
    buckets = Buckets(
        decode=list({*covering_decodes, *map(limits.cut_decode, given.decode)}),
        mixed=list({limits.cut_pass(shape) for shape in given.mixed}),
        cut=list({limits.cut_pass(shape) for shape in given.cut}),
        decode_parts=list({limits.cut_decode(shape) for shape in given.decode_parts}),
        prompt_parts=list(set(covering.completed_prompts(limits, given.prompt_parts))),
    )
    _check_budget("DECODE", settings.decode_graphs, buckets.decode_graphs, by_hand=True)
    always_there = len(target.covering_decode_parts()) + 2  # with one pass and one prefill
    if buckets.prompt_graphs > always_there:
        _check_budget("PROMPT", settings.prompt_graphs, buckets.prompt_graphs, by_hand=True)
    return _completed(target, settings, buckets)


def _completed(target: Target, settings: Settings, buckets: Buckets) -> Buckets:
    """Add what a cut pass needs if the buckets lack it."""
    if not target.runs_model:
        parts = Buckets(decode_parts=buckets.decode, prompt_parts=buckets.prompt_parts)
        return in_order(parts, target.time)

    _, budget = budgets(target, settings)
    cut_sizes = [shape.tokens for shape in buckets.cut]
    if not cut_sizes:
        cut_sizes = default_fit(target, budget).cut_sizes(budget)
    decode_parts = buckets.decode_parts
    if not decode_parts:
        decode_parts = default_fit(target, budget).decode_parts(budget // _PARTS_SHARE)
    most_tokens = target.limits.max_num_batched_tokens
    completed = buckets._replace(
        cut=[PassShape(tokens) for tokens in [*cut_sizes, most_tokens]],
        decode_parts=[*decode_parts, *target.covering_decode_parts()],
    )
    return in_order(completed, target.time)


def in_order(buckets: Buckets, time: StepTime) -> Buckets:
    """Put each list's cheapest first, and keep each shape once."""

    def by_time(shape: Shape) -> tuple[float, str]:
        return time.of_part(shape), str(shape)

    def by_pass_time(shape: PassShape) -> tuple[float, str]:
        return time.of_bucket(shape), str(shape)

    return Buckets(
        decode=sorted(set(buckets.decode), key=lambda shape: by_pass_time(PassShape.of(shape))),
        mixed=sorted(set(buckets.mixed), key=by_pass_time),
        cut=sorted(set(buckets.cut), key=lambda shape: shape.tokens),
        decode_parts=sorted(set(buckets.decode_parts), key=by_time),
        prompt_parts=sorted(set(buckets.prompt_parts), key=by_time),
    )


@lru_cache
def _default_others(target: Target, budget: int) -> Buckets:
    return default_fit(target, budget).beside_decodes(budget)


@lru_cache
def _default_decodes(target: Target, budget: int) -> list[DecodeShape]:
    draft_graphs = budget // _DRAFTS_SHARE if target.limits.undeclared_drafts else 0
    with_drafts = replace(target, limits=replace(target.limits, tokens_per_decode=_USUAL_QUERIES))
    if draft_graphs < len(with_drafts.covering_decodes([_USUAL_QUERIES])):
        return default_fit(target, budget).decodes(budget)
    shapes = default_fit(target, budget).decodes(budget - draft_graphs)
    for_drafts = default_fit(with_drafts, draft_graphs).decodes(draft_graphs, only_widest=True)
    return list(dict.fromkeys(shapes + for_drafts))


def _mismatch(limits: Limits, listed: Listed, paths: set[str]) -> str | None:
    if listed.block_size != limits.block_size:
        return f"is for blocks of {listed.block_size} tokens, not of {limits.block_size}"
    buckets = listed.buckets
    in_mixed = [shape.decode for shape in buckets.mixed if shape.decode]
    for shape in [*buckets.decode, *buckets.decode_parts, *in_mixed]:
        if shape.path not in paths:
            return f"has {shape.path} buckets, which VLLM_CONTIGUOUS_PA or the profile rules out"
        if shape.queries > limits.tokens_per_decode:
            return f"is for {shape.queries - 1} drafts, not for {limits.tokens_per_decode - 1}"
    return None


def _check_budget(phase: str, budget: int | None, count: int, by_hand: bool) -> None:
    if budget and count > budget:
        cause = "the bucket flags or file give" if by_hand else "the decode paths need"
        raise InputError(f"HPU_ATTN_{phase}_GRAPHS={budget} is too few: {cause} {count}.")


def _decodes_of_sizes(target: Target, sizes: list[Size]) -> list[DecodeShape]:
    limits = target.limits
    profile = target.time.card.profile
    rows_and_blocks = [(size.batch, size.blocks) for size in sizes]
    shapes: set[DecodeShape] = set()
    for family in covering.families(limits, target.contiguous, profile, limits.tokens_per_decode):
        shapes.update(family.of_sizes(limits, rows_and_blocks))
    return list(shapes)


def _prompts_of_sizes(limits: Limits, sizes: list[Size]) -> list[Shape]:
    shapes = [
        PrefillShape(size.batch, size.query, size.blocks * limits.block_size) for size in sizes
    ]
    return list(set(covering.completed_prompts(limits, shapes)))
