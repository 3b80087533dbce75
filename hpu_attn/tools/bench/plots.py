"""Pictures of the sweep, and of shared prefixes."""

import textwrap
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from hpu_attn.config.errors import InputError
from hpu_attn.tools.bench.crossover import crossover, span_line
from hpu_attn.tools.bench.results import Results, Row
from hpu_attn.tools.bench.table import BEYOND_CACHES, in_common, listed

_COLOURS = {
    "gather": "C0",
    "contiguous": "C1",
    "auto": "C2",
    "fused": "C3",
    "sdpa": "C7",
    "peer": "C4",
}


def check_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise InputError("Plots need matplotlib. Install it with: pip install matplotlib")


def draw(results: Results, folder: Path) -> list[Path]:
    held = [name for name in _DRAWN if results.suites.get(name)]
    if not held:
        raise InputError(
            "Plots are drawn from the sweep suite or the prefixes suite, which these results lack."
        )
    for name in held:
        _check_rows(name, results.suites[name])
    return [file for name in held for file in _DRAWN[name].draw(results, folder)]


def _check_rows(suite: str, rows: list[Row]) -> None:
    """Loaded results may have been edited."""
    needs = _DRAWN[suite]
    for i, row in enumerate(rows):
        lacking = [key for key in needs.names if not isinstance(row.case.get(key), str)]
        lacking += [key for key in needs.numbers if not isinstance(row.case.get(key), int | float)]
        lacking += [key for key in (*needs.rivals, *rows[0].ms) if key not in row.ms]
        if lacking:
            raise InputError(
                f"Row {i} of the {suite} suite has no {lacking[0]!r} that can be drawn."
            )


def _draw_prefixes(results: Results, folder: Path) -> list[Path]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    lines = defaultdict(list)
    for row in results.suites["prefixes"]:
        lines[row.case["dtype"]].append(row)
    axes = figure.subplots()
    for colour, (dtype, rows) in enumerate(lines.items()):
        for rival, style in (("per reader", ".--"), ("once", ".-")):
            points = [row.case["shared"] for row in rows], [row.ms[rival].median for row in rows]
            axes.plot(*points, style, color=f"C{colour}", label=f"{dtype}, read {rival}")
    axes.set(xlabel="shared fraction of each context", ylabel="ms", ylim=(0, None))
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    axes.set_title(_case_title(results.suites["prefixes"], 80), fontsize=9, parse_math=False)
    _label(figure, results)
    figure.savefig(folder / "prefixes.png", dpi=90)
    return [folder / "prefixes.png"]


def _draw_sweep(results: Results, folder: Path) -> list[Path]:
    from matplotlib.figure import Figure

    panels = defaultdict(list)
    for row in results.suites["sweep"]:
        panels[row.case["dtype"], row.case["model"]].append(row)
    dtypes, models = (list(dict.fromkeys(names)) for names in zip(*panels, strict=True))
    files = []
    for name, select, draw_panel in (
        ("fragmentation", span_line, _fragmentation),
        ("bandwidth", _compact, _bandwidth),
    ):
        figure = Figure(
            figsize=(max(7, 4 * len(models)), 3.2 * len(dtypes) + 1), layout="constrained"
        )
        grid = figure.subplots(len(dtypes), len(models), squeeze=False)
        for (dtype, model), rows in panels.items():
            axes = grid[dtypes.index(dtype), models.index(model)]
            if shown := select(rows):
                width = int(11 * figure.get_figwidth() / len(models))
                axes.set_title(_case_title(shown, width), fontsize=9, parse_math=False)
                draw_panel(axes, shown, "estimated " if results.estimated else "")
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
        _label(figure, results)
        files.append(folder / f"{name}.png")
        figure.savefig(files[-1], dpi=90)
    return files


def _label(figure: Any, results: Results) -> None:
    text = textwrap.fill(results.label, int(10 * figure.get_figwidth()))
    figure.suptitle(text, fontsize=11, parse_math=False)


def _case_title(rows: list[Row], width: int) -> str:
    """What the rows that are drawn have in common."""
    common = in_common(rows)
    names = ", ".join(str(common[key]) for key in ("model", "dtype", "kernel") if key in common)
    sizes = {key: x for key, x in common.items() if key in ("batch", "context", "heads")}
    return "\n".join(textwrap.fill(line, width) for line in (names, listed(sizes)) if line)


def _compact(rows: list[Row]) -> list[Row]:
    compact = [row for row in rows if row.case["fragmentation"] == 1 and not row.case["shared"]]
    return sorted(compact, key=lambda row: (row.case["batch"], row.case["context"]))


def _fragmentation(axes: Any, rows: list[Row], estimated: str) -> None:
    spans = [row.case["fragmentation"] for row in rows]
    times = {
        rival: [row.ms[rival].median for row in rows] for rival in _COLOURS if rival in rows[0].ms
    }
    for rival, medians in times.items():
        axes.plot(
            spans, medians, ":" if rival == "auto" else ".-", color=_COLOURS[rival], label=rival
        )
        low, high = ([getattr(row.ms[rival], end) for row in rows] for end in ("low", "high"))
        axes.fill_between(spans, low, high, color=_COLOURS[rival], alpha=0.15, linewidth=0)
    meeting = crossover(spans, times["gather"], times["contiguous"])
    inside = spans[0] <= meeting <= spans[-1]
    if inside:
        axes.axvline(meeting, color="black", linestyle="--", linewidth=0.8)
    note = f" crossover at {meeting:.2f}" if inside else " no crossover in this range"
    axes.text(
        meeting if inside else spans[0],
        0.93,
        note,
        transform=axes.get_xaxis_transform(),
        fontsize=9,
    )
    axes.set(xlabel="span / blocks in use", ylabel=f"{estimated}ms", ylim=(0, None))


def _bandwidth(axes: Any, rows: list[Row], estimated: str) -> None:
    rivals = [rival for rival in _COLOURS if rival in rows[0].ms and rival != "auto"]
    width = 0.8 / len(rivals)
    for i, rival in enumerate(rivals):
        shares = [100 * row.ms["read"].median / row.ms[rival].median for row in rows]
        places = [at - 0.4 + (i + 0.5) * width for at in range(len(rows))]
        axes.bar(places, shares, width, color=_COLOURS[rival], label=rival)
    marks = [
        "*" * (row.figures.get("kv_over_caches", BEYOND_CACHES) < BEYOND_CACHES) for row in rows
    ]
    ticks = [f"{r.case['batch']}\n{r.case['context']}{x}" for r, x in zip(rows, marks, strict=True)]
    axes.set_xticks(range(len(rows)), ticks, fontsize=8)
    axes.set_xlabel(
        "batch and context" + " (*: the read is of CPU caches)" * any(marks), fontsize=9
    )
    axes.set(ylabel=f"{estimated}% of a read's speed", ylim=(0, max(105, axes.get_ylim()[1])))


class _Drawn(NamedTuple):
    draw: Callable[[Results, Path], list[Path]]
    names: tuple[str, ...]  # what each row's case must have as text
    numbers: tuple[str, ...]
    rivals: tuple[str, ...]


_DRAWN = {
    "sweep": _Drawn(
        _draw_sweep,
        ("dtype", "model"),
        ("batch", "context", "shared", "fragmentation"),
        ("gather", "contiguous", "read"),
    ),
    "prefixes": _Drawn(_draw_prefixes, ("dtype",), ("shared",), ("once", "per reader")),
}
