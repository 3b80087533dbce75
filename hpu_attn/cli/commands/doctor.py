"""Describe this installation, and check attention on its device."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from hpu_attn.cli import arguments
from hpu_attn.doctor.report import Report, examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a report to attach to a bug")
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):
        report = examine(lambda: arguments.chosen_device(args), by_argument=bool(args.device))
    if args.json:
        print(json.dumps({"ok": report.ok, **asdict(report)}, indent=2))
    else:
        print(_as_text(report))
    return 0 if report.ok else 1


def _as_text(report: Report) -> str:
    profile = dict(report.profile or {})
    bases = {key: origin["basis"] for key, origin in profile.pop("provenance", {}).items()}
    tables: dict[str, list[tuple[Any, ...]]] = {
        "Versions": [(name, text or "not installed") for name, text in report.versions.items()],
        "Device": list((report.device or {}).items()),
        "Profile": [(key, value, bases.get(key, "")) for key, value in profile.items()],
        "Settings": [(flag, row["value"], row["source"]) for flag, row in report.settings.items()],
        "Drop-in": [item for item in (report.drop_in or {}).items() if item[0] != "problems"],
        "Notes": [(note,) for note in report.notes],
        "Checks": [(c["name"], "ok" if c["ok"] else "FAILED", c["detail"]) for c in report.checks],
    }
    sections = [f"{title}\n{_table(rows)}" for title, rows in tables.items() if rows]
    failed, count = sum(not check["ok"] for check in report.checks), len(report.checks)
    verdict = f"{failed} of {count} checks failed." if failed else f"All {count} checks passed."
    return "\n\n".join([*sections, verdict])


def _table(rows: list[tuple[Any, ...]]) -> str:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [min(32, max(map(len, column))) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: Any) -> str:
    if value is None or value == []:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
