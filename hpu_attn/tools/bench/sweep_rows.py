"""A row of the sweep, whether it is measured or estimated."""

from hpu_attn.tools.bench.cases import Case
from hpu_attn.tools.bench.results import Row, Timing

RATIOS = (
    "gather/contiguous",
    "sdpa/fused",
    "fused/read",
    "peer/gather",
    "peer/contiguous",
    "peer/drop-in",
)


def sweep_row(case: Case, ms: dict[str, Timing], chosen: str) -> Row:
    """`chosen` is the path that auto took."""
    row = Row.with_ratios(case.described("queries") | {"kv_mb": case.kv_bytes >> 20}, ms, *RATIOS)
    row.figures["auto/best"] = ms["auto"].median / min(ms["gather"].median, ms["contiguous"].median)
    row.figures["auto_slices"] = float(chosen == "contiguous")
    return row
