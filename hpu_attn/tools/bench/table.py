"""Results as text, in tables that also read as Markdown."""

import textwrap
from typing import Any

from tabulate import tabulate

from hpu_attn.tools.bench.results import Results, Row, Timing

BEYOND_CACHES = 2  # From so many times their size, the CPU's caches add little to a read.
_LEGENDS = {
    "kv_over_caches": "kv_over_caches is the KV's size over that of the CPU's last-level caches. "
    f"Below {BEYOND_CACHES}, the read is partly of those caches, and so is not memory's limit.",
    "block_size_in_l2": "in L2 is the fused kernel on the same step, but with every table naming "
    "the same few blocks, which fill half of an L2 cache at most.",
    "peer_fused_softmax": "peer_fused_softmax is 1 where the peer ran with its fused softmax on, "
    "which takes a Gaudi 3, release 1.22 and bfloat16.",
    "peer_installed": "No peer ran, since neither vllm-gaudi nor vllm-hpu-extension can be "
    "imported here. Install one to have its decode timed.",
    "gather_bytes": "gather_bytes and contiguous_bytes are the cost meter's count, "
    "for each byte of K and V that the requests read.",
}


def heading(results: Results) -> str:
    how = (
        "Times are estimates in ms, for one layer."
        if results.estimated
        else "Times are medians in ms, ± half the interquartile range."
    )
    return f"{results.label}\n{listed(results.hardware | results.versions)}\n{how}"


def listed(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def in_common(rows: list[Row]) -> dict[str, Any]:
    """What all these rows' cases agree on."""
    common = dict(rows[0].case) if rows else {}
    for row in rows:
        common = {key: value for key, value in common.items() if (key, value) in row.case.items()}
    return common


def suite_table(name: str, rows: list[Row]) -> str:
    """Its title comes from the rows, and so describes what was run."""
    common = in_common(rows)
    differing = []
    for row in rows:
        case = {key: value for key, value in row.case.items() if key not in common}
        differing.append(Row(case, row.ms, row.figures))
    title = f"{name}: {listed(common)}" if common else name
    legends = [text for key, text in _LEGENDS.items() if any(key in row.figures for row in rows)]
    if any(key.endswith(" estimate") for row in rows for key in row.figures):
        legends.append("An estimate is in ms, from the model of time and the profile named above.")
    return "\n\n".join([table(title, differing), *legends])


def table(title: str, rows: list[Row]) -> str:
    cells = [
        {key: str(value) for key, value in row.case.items()}
        | {rival: _time(timing) for rival, timing in row.ms.items()}
        | {key: number(value) for key, value in row.figures.items()}
        for row in rows
    ]
    columns = [key for part in ("case", "ms", "figures") for r in rows for key in getattr(r, part)]
    return f"\n{title}\n\n{grid(list(dict.fromkeys(columns)), cells)}"


def grid(columns: list[str], cells: list[dict[str, str]]) -> str:
    rows = [[row.get(key, "") for key in columns] for row in cells]
    return tabulate(rows, columns, "github", stralign="right", disable_numparse=True)


def conclusion(results: Results) -> str:
    """The verdicts. The last line is a setting."""
    lines = [f"\nVerdict. {results.label}."]
    if results.hardware.get("device") == "cpu":
        lines.append(
            "It is for HPU_ATTN_KERNEL=portable. The CPU's default kernel is fused, "
            "which reads blocks in place on either path."
        )
    for verdict in results.verdicts:
        reason = textwrap.fill(verdict.reason, 100)
        faster = (
            "neither is clearly faster"
            if verdict.faster == "level"
            else f"{verdict.faster} is faster"
        )
        lines += [f"\n{verdict.model}, {verdict.dtype}: {faster}.", reason]
        lines.append(f"Use {verdict.setting}")
    return "\n".join(lines)


def number(value: float) -> str:
    if abs(value) >= 100 or (value >= 10 and value == int(value)):
        return f"{value:.0f}"
    return f"{value:.2f}" if abs(value) >= 0.1 or not value else f"{value:.2g}"


def _time(timing: Timing) -> str:
    median = f"{timing.median:#.3g}" if timing.median < 1 else number(timing.median)
    return median + (f" ±{timing.spread:.0%}" if timing.spread else "")
