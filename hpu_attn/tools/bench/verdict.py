"""What the sweep says: gather or contiguous, and the setting to use."""

from collections import defaultdict
from statistics import geometric_mean, median

from hpu_attn.tools.bench.crossover import crossover, span_line
from hpu_attn.tools.bench.question import SERVED_SPAN
from hpu_attn.tools.bench.results import Row, Verdict

_FLAGS = {"gather": "false", "contiguous": "true"}
_LEVEL = 1.03  # Times that are closer than this are level.
_NOISY = 0.1  # of half the interquartile range


def verdicts(rows: list[Row]) -> list[Verdict]:
    """One for each model and dtype."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.case["model"], row.case["dtype"]].append(row)
    return [_verdict(*key, own) for key, own in groups.items()]


def _verdict(model: str, dtype: str, rows: list[Row]) -> Verdict:
    """It rests on the cases that an engine meets, since that keeps its span short."""
    served = [row for row in rows if row.case["fragmentation"] <= SERVED_SPAN]
    mean = {path: geometric_mean(row.ms[path].median for row in served) for path in _FLAGS}
    # By the times of the paths that auto took, so that its own noise decides nothing.
    chosen = [row.ms["contiguous" if row.figures["auto_slices"] else "gather"] for row in served]
    wins = {path: sum(_winner(row) == path for row in served) for path in _FLAGS}
    better, worse = sorted(_FLAGS, key=mean.__getitem__)
    clear = mean[worse] > _LEVEL * mean[better] and wins[better] > wins[worse]
    ratios = [row.ms[worse].median / row.ms[better].median for row in served]
    reason = (
        f"With a span of up to {SERVED_SPAN} times the blocks in use, as under vLLM, {worse} takes "
        f"{mean[worse] / mean[better]:.2f} times as long as {better} "
        f"({min(ratios):.2f} to {max(ratios):.2f}). Among these cases {better} is "
        f"clearly faster in {wins[better]} of {len(served)}, and {worse} in {wins[worse]}."
        f"{_tie(rows)} "
    )
    loss = geometric_mean(timing.median for timing in chosen) / mean[better]
    if clear and loss > _LEVEL:
        flag = _FLAGS[better]
        reason += f"With this profile auto is {loss - 1:.0%} slower; hpu-attn calibrate fits one."
    else:
        flag = "auto"
        reason += f"The default, auto, takes {loss:.2f} times as long as {better}."
    if (spread := median(row.ms[path].spread for row in served for path in _FLAGS)) > _NOISY:
        reason += f" The times are noisy (±{spread:.0%}): stop other work, or raise --repeats."
    return Verdict(model, dtype, better if clear else "level", f"VLLM_CONTIGUOUS_PA={flag}", reason)


def _winner(row: Row) -> str | None:
    """The path that is faster, unless their quartiles overlap."""
    better, worse = sorted(_FLAGS, key=lambda path: row.ms[path].median)
    fast = row.ms[better]
    slow = row.ms[worse]
    return better if fast.high < slow.low and _LEVEL * fast.median < slow.median else None


def _tie(rows: list[Row]) -> str:
    line = span_line(rows)
    spans = [row.case["fragmentation"] for row in line]
    tie = crossover(spans, *([row.ms[path].median for row in line] for path in _FLAGS))
    return f" They tie at a span of {tie:.2f}." if spans[0] <= tie <= spans[-1] else ""
