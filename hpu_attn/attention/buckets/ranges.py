"""Sizes spaced by vllm-gaudi's strategy and range flags."""

import math

from hpu_attn.attention.planning.batch import ceil_div
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import RANGE_PARTS, Settings

MOST_BUCKETS = 4096
_MOST_DEFAULT_STEPS = 16  # on a linear axis. The axes multiply, and each bucket is a graph.


def is_spaced_by_hand(settings: Settings, phase: str) -> bool:
    flagged = any(name.startswith(f"VLLM_{phase}_") for name in settings.bucket_ranges)
    return flagged or _strategy(settings) is not None


def _strategy(settings: Settings) -> str | None:
    # As in vllm-gaudi, the older flag wins.
    if settings.exponential_buckets is None:
        return settings.bucket_strategy
    return "exp" if settings.exponential_buckets else "lin"


def ladder(
    settings: Settings, axis: str, *, low: int, step: int, high: int, top: int, growth: float = 2
) -> list[int]:
    """The sizes along `axis`. `low`, `step` and `high` are defaults; no size passes `top`."""
    names = {part: f"VLLM_{axis}_BUCKET_{part}" for part in RANGE_PARTS}
    given = {p: settings.bucket_ranges[n] for p, n in names.items() if n in settings.bucket_ranges}
    if given.get("MIN", 0) > given.get("MAX", math.inf):
        raise InputError(f"{names['MIN']}={given['MIN']} is above {names['MAX']}={given['MAX']}.")
    floor = min(low, 1)  # Only a context can be empty.
    high = min(max(given.get("MAX", max(high, given.get("MIN", 0))), floor), top)
    padded = "PAD_MAX" in given or "PAD_PERCENT" in given
    strategy = _strategy(settings) or ("pad" if padded else "lin" if "STEP" in given else "exp")
    if strategy == "lin":
        step *= max(1, ceil_div(high, step * _MOST_DEFAULT_STEPS))
    step = given.get("STEP", step)
    percent = given.get("PAD_PERCENT", 25 if strategy == "pad" else None)

    def next_size(size: int) -> int:
        if strategy == "pad":
            wanted = high
        elif size < step:
            wanted = min(max(2 * size, 1), step)
        elif strategy == "lin":
            wanted = size // step * step + step
        else:
            wanted = ceil_div(math.ceil(size * growth), step) * step
        # The step that needs size + 1 is the one padded most. A limit on that outranks STEP.
        allowed = size + 1 + (given.get("PAD_MAX") or high)
        if percent is not None:
            allowed = min(allowed, (size + 1) * 100 // (100 - percent))
        if allowed >= min(wanted, high):
            return min(wanted, high)
        return allowed // step * step if allowed // step * step > size else allowed

    sizes = [min(max(given.get("MIN", low), floor), high)]
    while sizes[-1] < high:
        sizes.append(next_size(sizes[-1]))
        check_count(len(sizes), f"The VLLM_{axis}_BUCKET_* flags give")
    return sizes


def check_count(count: int, subject: str) -> None:
    if count > MOST_BUCKETS:
        raise InputError(f"{subject} more than {MOST_BUCKETS} buckets. Use coarser steps.")
