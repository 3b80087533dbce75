"""Sizes spaced by vllm-gaudi's strategy and range flags."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import RANGE_PARTS, Settings

MOST_BUCKETS = 4096
_MOST_DEFAULT_STEPS = 16  # on a linear axis. The axes multiply, and each bucket is a graph.
_DEFAULT_PAD_PERCENT = 25


class Size(NamedTuple):
    """A bucket as vllm-gaudi names it."""

    batch: int
    query: int  # 1 in a decode
    blocks: int  # of a prompt: those of its cached context


def decode_sizes(limits: Limits, settings: Settings) -> list[Size]:
    """The sizes that the flags give, or none if no flag spaces the decodes."""
    if not _is_spaced_by_hand(settings, "DECODE"):
        return []
    rows = limits.in_rows(limits.tokens_per_decode).decode_tokens
    cache = limits.num_blocks
    batches = ladder(settings, "DECODE_BS", low=1, step=32, high=rows, top=rows)
    blocks = ladder(settings, "DECODE_BLOCK", low=128, step=128, high=cache, top=cache, growth=1.3)
    return _combinations("DECODE", batches, [1], blocks)


def prompt_sizes(limits: Limits, settings: Settings) -> list[Size]:
    """The sizes that the flags give, or none if no flag spaces the prompts."""
    if not _is_spaced_by_hand(settings, "PROMPT"):
        return []
    size = limits.block_size
    chunk = limits.longest_chunk
    context = limits.blocks_per_sequence - 1
    batches = ladder(settings, "PROMPT_BS", low=1, step=1, high=1, top=limits.max_num_seqs)
    queries = ladder(
        settings, "PROMPT_QUERY", low=size, step=size, high=chunk, top=chunk, growth=1.4
    )
    blocks = ladder(settings, "PROMPT_CTX", low=0, step=2, high=context, top=context)
    return _combinations("PROMPT", batches, queries, blocks)


def ladder(
    settings: Settings, axis: str, *, low: int, step: int, high: int, top: int, growth: float = 2
) -> list[int]:
    """The sizes along `axis`. `low`, `step` and `high` are defaults; no size passes `top`."""
    prefix = f"VLLM_{axis}_BUCKET_"
    flags = settings.bucket_ranges
    given = {part: flags[prefix + part] for part in RANGE_PARTS if prefix + part in flags}
    if given.get("MIN", 0) > given.get("MAX", math.inf):
        raise InputError(f"{prefix}MIN={given['MIN']} is above {prefix}MAX={given['MAX']}.")
    floor = min(low, 1)  # Only a context can be empty.
    high = given.get("MAX", max(high, given.get("MIN", 0)))
    high = min(max(high, floor), top)
    low = min(max(given.get("MIN", low), floor), high)
    strategy = _strategy(settings) or _implied_strategy(given)
    if strategy == "lin":
        step *= max(1, ceil_div(high, step * _MOST_DEFAULT_STEPS))
    spacing = _Spacing(
        strategy=strategy,
        step=given.get("STEP", step),
        growth=growth,
        high=high,
        pad_max=given.get("PAD_MAX") or high,
        pad_percent=given.get("PAD_PERCENT", _DEFAULT_PAD_PERCENT if strategy == "pad" else None),
    )
    sizes = [low]
    while sizes[-1] < high:
        sizes.append(spacing.after(sizes[-1]))
        check_count(len(sizes), f"The {prefix}* flags give")
    return sizes


def check_count(count: int, subject: str) -> None:
    if count > MOST_BUCKETS:
        raise InputError(f"{subject} more than {MOST_BUCKETS} buckets. Use coarser steps.")


@dataclass(frozen=True)
class _Spacing:
    strategy: str
    step: int
    growth: float
    high: int
    pad_max: int
    pad_percent: int | None

    def after(self, size: int) -> int:
        """The next size. A limit on the padding outranks the strategy and the step."""
        wanted = min(self._by_strategy(size), self.high)
        most_padded = size + 1  # among the steps that the next size serves
        allowed = most_padded + self.pad_max
        if self.pad_percent is not None:
            allowed = min(allowed, most_padded * 100 // (100 - self.pad_percent))
        if wanted <= allowed:
            return wanted
        on_a_step = allowed // self.step * self.step
        return on_a_step if on_a_step > size else allowed

    def _by_strategy(self, size: int) -> int:
        if self.strategy == "pad":
            return self.high
        if size < self.step:
            return min(max(2 * size, 1), self.step)
        if self.strategy == "lin":
            return (size // self.step + 1) * self.step
        return ceil_div(math.ceil(size * self.growth), self.step) * self.step


def _is_spaced_by_hand(settings: Settings, phase: str) -> bool:
    has_range = any(name.startswith(f"VLLM_{phase}_") for name in settings.bucket_ranges)
    return has_range or _strategy(settings) is not None


def _strategy(settings: Settings) -> str | None:
    # As in vllm-gaudi, VLLM_EXPONENTIAL_BUCKETING wins.
    if settings.exponential_buckets is None:
        return settings.bucket_strategy
    return "exp" if settings.exponential_buckets else "lin"


def _implied_strategy(given: dict[str, int]) -> str:
    if "PAD_MAX" in given or "PAD_PERCENT" in given:
        return "pad"
    return "lin" if "STEP" in given else "exp"


def _combinations(
    phase: str, batches: list[int], queries: list[int], blocks: list[int]
) -> list[Size]:
    count = len(batches) * len(queries) * len(blocks)
    check_count(count, f"The VLLM_{phase}_*_BUCKET_* flags give")
    return [Size._make(sizes) for sizes in product(batches, queries, blocks)]
