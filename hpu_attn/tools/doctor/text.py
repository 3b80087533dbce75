"""The report as tables for a terminal."""

import json
from typing import Any

from hpu_attn.tools.doctor.report import Report


def as_text(report: Report) -> str:
    profile, recipe = dict(report.profile or {}), report.recipe or {}
    bases = {key: origin["basis"] for key, origin in profile.pop("provenance", {}).items()}
    tables: dict[str, list[tuple[Any, ...]]] = {
        "Versions": [(name, text or "not installed") for name, text in report.versions.items()],
        "Device": list((report.device or {}).items()),
        "Profile": [(key, value, bases.get(key, "")) for key, value in profile.items()],
        "Settings": [(flag, row["value"], row["source"]) for flag, row in report.settings.items()],
        "Drop-in": [item for item in (report.drop_in or {}).items() if item[0] != "problems"],
        "Flags": [_flag(**flag) for flag in recipe.get("flags", ())],
        "Graphs": [(line,) for line in _graphs(**recipe["graphs"])] if recipe.get("graphs") else [],
        "Notes": [(note,) for note in report.notes],
        "Checks": [(c["name"], "ok" if c["ok"] else "FAILED", c["detail"]) for c in report.checks],
    }
    sections = [f"{title}\n{_table(rows)}" for title, rows in tables.items() if rows]
    failed, count = sum(not check["ok"] for check in report.checks), len(report.checks)
    verdict = f"{failed} of {count} checks failed." if failed else f"All {count} checks passed."
    return "\n\n".join([*sections, verdict] if count > 1 else sections)


def _flag(name: str, value: str | None, verdict: str, reason: str, **_: Any) -> tuple[str, ...]:
    return verdict, name if value is None else f"{name}={value}", reason


def _graphs(
    profile: str,
    limits: dict[str, Any],
    assumed: dict[str, int],
    with_bucket_flags: dict[str, int] | None,
    without_bucket_flags: dict[str, int],
) -> list[str]:
    counts = {"With your bucket flags": with_bucket_flags, "Without any": without_bucket_flags}
    if with_bucket_flags is None:
        counts = {"With our own buckets": without_bucket_flags}
    lines = [
        f"{title}: {count['total']} graphs ({count['decode']} decode, {count['prompt']} prompt), "
        f"an estimated {count['estimated_warm_up_seconds'] / 60:.0f} minutes of warm-up."
        for title, count in counts.items()
        if count
    ]
    lines.append(
        f"This is for the {profile} profile, {limits['max_num_seqs']} sequences of "
        f"{limits['max_model_len']} tokens, {limits['max_num_batched_tokens']} tokens a step and "
        f"{limits['num_blocks']} blocks."
    )
    if assumed:
        flags = " ".join(f"{name} {size}" for name, size in assumed.items())
        lines.append(f"It assumes {flags}. Give doctor your own.")
    return lines


def _table(rows: list[tuple[Any, ...]]) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [min(40, max(map(len, column))) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: Any) -> str:
    if value is None or value == []:
        return "none"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)
