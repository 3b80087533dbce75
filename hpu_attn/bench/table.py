"""Results as text, in tables that also read as Markdown."""

from hpu_attn.bench.results import Results, Row, Timing


def heading(results: Results) -> str:
    facts = ", ".join(
        f"{name} {value}" for name, value in (results.hardware | results.versions).items()
    )
    return f"{results.label}\n{facts}\nTimes are medians in ms, ± half the interquartile range."


def table(name: str, rows: list[Row]) -> str:
    cells = [
        {key: str(value) for key, value in row.case.items()}
        | {rival: _time(timing) for rival, timing in row.ms.items()}
        | {key: _number(value) for key, value in row.figures.items()}
        for row in rows
    ]
    columns = list(dict.fromkeys(key for row in cells for key in row))
    lines = [columns, *([row.get(key, "") for key in columns] for row in cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    padded = (" | ".join(map(str.rjust, line, widths)) for line in lines)
    return f"\n{name}\n\n" + "\n".join(f"| {line} |" for line in padded)


def _number(value: float) -> str:
    return (
        f"{value:.0f}"
        if abs(value) >= 100 or (value >= 10 and value == int(value))
        else f"{value:.2f}"
        if abs(value) >= 0.1
        else f"{value:.3f}"
    )


def _time(timing: Timing) -> str:
    spread = (timing.high - timing.low) / 2
    return _number(timing.median) + (f" ±{spread / timing.median:.0%}" if spread else "")
