"""Decides the set of buckets, from the limits, the profile and the user's flags."""

from itertools import product

from hpu_attn.errors import InputError
from hpu_attn.planning.buckets import for_decode, for_prompts
from hpu_attn.planning.buckets.file import read_bucket_file
from hpu_attn.planning.buckets.for_decode import GATHER, HEAVY_SHARING, LIGHT_SHARING, SLICE, Family
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.planning.buckets.ranges import check_count, is_spaced_by_hand, ladder
from hpu_attn.planning.decode import DecodeShape
from hpu_attn.planning.planner import Buckets
from hpu_attn.planning.step_time import Shape, time_of
from hpu_attn.profiles import Profile
from hpu_attn.settings import Settings

_Listed = list[tuple[int, int, int]]  # vllm-gaudi's (batch, query, blocks)
_LEAST_BUDGET_FOR_LIGHT_SHARING = 20


def design_buckets(limits: Limits, settings: Settings, profile: Profile) -> Buckets:
    listed = read_bucket_file(settings.bucket_file) if settings.bucket_file else []
    decode = _decode(limits, settings, profile, [size for size in listed if size[1] == 1])
    prompt = _prompt(limits, settings, profile, [size for size in listed if size[1] > 1])

    def cost(shape: Shape) -> tuple[float, str]:
        return time_of(shape, limits.block_size), str(shape)

    return Buckets(sorted(decode, key=cost), sorted(prompt, key=cost), limits.block_size)


def _families(limits: Limits, contiguous: bool | None, profile: Profile) -> list[Family]:
    """What it takes to cover every step on the paths that may run."""
    if contiguous is None:
        return [SLICE, GATHER] if profile.prefers_contiguous else [GATHER]
    if not contiguous:
        return [GATHER]
    return [SLICE, HEAVY_SHARING] if limits.shared_blocks else [SLICE]


def _decode(
    limits: Limits, settings: Settings, profile: Profile, listed: _Listed
) -> set[DecodeShape]:
    families = _families(limits, settings.contiguous, profile)
    sizes = [(batch, blocks) for batch, _, blocks in listed]
    if not sizes and is_spaced_by_hand(settings, "DECODE"):
        sizes = _decode_grid(limits, settings)
    if sizes:
        shapes = {x for family in families for x in for_decode.fitted(limits, family, sizes)}
    else:
        budget = settings.decode_graphs or profile.decode_graphs
        budgets: dict[Family, int] = {}
        if SLICE in families and limits.shared_blocks and budget >= _LEAST_BUDGET_FOR_LIGHT_SHARING:
            budgets[LIGHT_SHARING] = budget // 8
            budget -= budget // 8
        if len(families) > 1:  # A gathered step is slower, so its padding of tokens matters less.
            budgets[families[1]] = max(1, budget * 2 // 5)
            budget -= budgets[families[1]]
        budgets[families[0]] = max(1, budget)
        shapes = {x for share in budgets.items() for x in for_decode.cheapest(limits, *share)}
    _check_budget("DECODE", settings.decode_graphs, len(shapes), bool(sizes))
    return shapes


def _prompt(limits: Limits, settings: Settings, profile: Profile, sizes: _Listed) -> set[Shape]:
    if not sizes and is_spaced_by_hand(settings, "PROMPT"):
        sizes = _prompt_grid(limits, settings)
    if not sizes:
        return set(for_prompts.cheapest(limits, settings.prompt_graphs or profile.prompt_graphs))
    shapes = set(for_prompts.fitted(limits, sizes))
    _check_budget("PROMPT", settings.prompt_graphs, len(shapes), True)
    return shapes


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


def _prompt_grid(limits: Limits, settings: Settings) -> _Listed:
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
