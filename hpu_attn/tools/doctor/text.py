"""The report as tables for a terminal."""

import json
from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from tabulate import tabulate

from hpu_attn.tools.doctor.recipe.contents import Finding
from hpu_attn.tools.doctor.recipe.graphs import GraphCount, Graphs
from hpu_attn.tools.doctor.recipe.review import ServerReview
from hpu_attn.tools.doctor.report import Report


def as_text(report: Report) -> str:
    sections = [section for section in _sections(report) if section]
    failed = sum(not check.ok for check in report.checks)
    count = len(report.checks)
    if count > 1 and failed:
        sections.append(f"{failed} of {count} checks failed.")
    elif count > 1:
        sections.append(f"All {count} checks passed.")
    return "\n\n".join(sections)


def _sections(report: Report) -> Iterator[str]:
    versions = [(name, text or "not installed") for name, text in report.versions.items()]
    yield _table("Versions", versions)
    yield _table("Device", (report.device or {}).items())
    profile = dict(report.profile or {})
    bases = {key: origin["basis"] for key, origin in profile.pop("provenance", {}).items()}
    yield _table("Profile", [(key, value, bases.get(key, "")) for key, value in profile.items()])
    settings = [(flag, row.value, row.source) for flag, row in report.settings.items()]
    yield _table("Settings", settings)
    drop_in = [(key, value) for key, value in (report.drop_in or {}).items() if key != "problems"]
    yield _table("Drop-in", drop_in)
    servers = report.recipe.servers if report.recipe else []
    for server in servers:
        yield from _server_sections(server, is_alone=len(servers) == 1)
    yield _table("Notes", [(note,) for note in report.notes])
    checks = [(check.name, "ok" if check.ok else "FAILED", check.detail) for check in report.checks]
    yield _table("Checks", checks)


def _server_sections(server: ServerReview, is_alone: bool) -> Iterator[str]:
    whose = "" if is_alone else f" ({server.place})"
    yield _table(f"Flags{whose}", map(_flag_row, server.flags))
    if server.model:
        yield _table(f"Model{whose}", [(server.model.verdict, server.model.reason)])
    if server.graphs:
        yield _table(f"Graphs{whose}", [(line,) for line in _graph_lines(server.graphs)])


def _flag_row(finding: Finding) -> tuple[str, str, str]:
    setting = finding.name if finding.value is None else f"{finding.name}={finding.value}"
    return finding.verdict, setting, finding.reason


def _graph_lines(graphs: Graphs) -> Iterator[str]:
    if graphs.with_bucket_flags:
        yield _count_line("With your bucket flags", graphs.with_bucket_flags)
        yield _count_line("Without any", graphs.without_bucket_flags)
    else:
        yield _count_line("With our own buckets", graphs.without_bucket_flags)
    limits = graphs.limits
    yield (
        f"This is for the {graphs.profile} profile, {limits['max_num_seqs']} sequences of "
        f"{limits['max_model_len']} tokens, {limits['max_num_batched_tokens']} tokens a step and "
        f"{limits['num_blocks']} blocks."
    )
    yield "The warm-up is that of a model like Llama 3 8B. For your own, use hpu-attn plan."
    if graphs.assumed:
        flags = " ".join(f"{name} {size}" for name, size in graphs.assumed.items())
        yield f"It assumes {flags}. Give doctor your own."


def _count_line(title: str, count: GraphCount) -> str:
    return (
        f"{title}: {count.total} graphs ({count.decode} decode, {count.prompt} prompt), "
        f"an estimated {count.estimated_warm_up_seconds / 60:.0f} minutes of warm-up."
    )


def _table(title: str, rows: Iterable[Sequence[object]]) -> str:
    """Empty if there are no rows."""
    texts = [[_as_cell(value) for value in row] for row in rows]
    if not texts:
        return ""
    table = tabulate(texts, tablefmt="plain", disable_numparse=True)
    return f"{title}\n{indent(table, '  ')}"


def _as_cell(value: object) -> str:
    if value is None or value == []:
        return "none"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)
