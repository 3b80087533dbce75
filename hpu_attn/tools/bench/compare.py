"""What changed between two results, beyond the noise."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from hpu_attn.tools.bench.results import QUICK_MARK, Results, Row
from hpu_attn.tools.bench.table import grid, in_common, listed, number

_COUNTED_SUITES = ("placement", "perplexity")  # They time nothing, so they have no noise.
_CONTROLS = ("read", "sdpa", "arithmetic", "loops", "peer")  # They run none of our attention.
_ROUNDING = 1e-6
_SIZES = ("kv_over_caches", "block_size_in_l2")  # These describe a case, and are no results.
_ByCase = dict[tuple[str, int], Row]


class Change(NamedTuple):
    case: dict[str, Any]
    name: str
    old: float
    new: float
    noise: float  # how far apart the two may lie by chance, as a share of the smaller
    is_time: bool

    @property
    def is_real(self) -> bool:
        return abs(self.new - self.old) > self.noise * min(abs(self.old), abs(self.new))


@dataclass
class SuiteComparison:
    changes: list[Change] = field(default_factory=list)  # of all that both results have
    notes: list[str] = field(default_factory=list)
    common: dict[str, Any] = field(default_factory=dict)


def compare_suite(old: list[Row], new: list[Row], drift: float) -> SuiteComparison:
    """Rows are paired by what both results record of their cases, since releases add to that."""
    old_keys = _case_keys(old)
    new_keys = _case_keys(new)
    keys = [key for key in new_keys if key in old_keys]
    before = _by_case(old, keys)
    after = _by_case(new, keys)
    result = SuiteComparison(common=in_common([row for key, row in after.items() if key in before]))
    differing = [key for key in keys if key not in result.common]
    for case, row in after.items():
        if case in before:
            result.changes += _changes(_case_of(row, differing), before[case], row, drift)
    result.notes += _notes("old", before, after, keys)
    result.notes += _notes("new", after, before, keys)
    return result


def _case_keys(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row.case))


def _case_of(row: Row, keys: list[str]) -> dict[str, Any]:
    return {key: row.case[key] for key in keys if key in row.case}


def _notes(side: str, rows: _ByCase, others: _ByCase, keys: list[str]) -> Iterator[str]:
    """Say what only this side has. `keys` are those of a case that both sides record."""
    paired = [case for case in rows if case in others]
    unchecked = [key for key in _case_keys(rows.values()) if key not in keys]
    if paired and unchecked:
        yield f"Only the {side} file records {', '.join(unchecked)}, so these may differ."
    lone = [
        name for case in paired for name in _names(rows[case]) if name not in _names(others[case])
    ]
    if lone:
        yield f"Only the {side} file has values for {', '.join(dict.fromkeys(lone))}."
    for case, row in rows.items():
        if case not in others:
            yield f"Only the {side} file has the row: {listed(_case_of(row, keys))}."


def comparison(old: Results, new: Results, drift: float) -> str:
    """`drift` is the share by which times move between runs, on top of the spread within each."""
    lines = [f"{side}: {x.label}, {x.created}" for side, x in (("Old", old), ("New", new))]
    lines += _differences(old, new)
    changes: list[Change] = []
    for name in {**old.suites, **new.suites}:
        if name not in old.suites or name not in new.suites:
            side = "old" if name in old.suites else "new"
            lines.append(f"\n{name}: only the {side} file has this suite.")
            continue
        exact = name in _COUNTED_SUITES or (old.estimated and new.estimated)
        suite = compare_suite(old.suites[name], new.suites[name], _ROUNDING if exact else drift)
        lines += _suite_text(name, suite)
        changes += suite.changes
    lines += [*_changed_verdicts(old, new), ""]
    if not (old.estimated or new.estimated):
        lines += _moved_controls(changes, drift)
    return "\n".join([*lines, _summary(changes)])


def _by_case(rows: list[Row], keys: list[str]) -> _ByCase:
    """Rows of one case are numbered, so that none is lost."""
    seen: Counter[str] = Counter()
    found = {}
    for row in rows:
        values = (row.case.get(key) for key in keys)
        # Other tools write 1.0 as 1.
        case = repr([int(x) if isinstance(x, float) and x.is_integer() else x for x in values])
        found[case, seen[case]] = row
        seen[case] += 1
    return found


def _names(row: Row) -> list[str]:
    return [name for name in (*row.ms, *row.figures) if name not in _SIZES]


def _changes(case: dict[str, Any], old: Row, new: Row, drift: float) -> Iterator[Change]:
    def spread(*rivals: str) -> float:
        """From quartile to quartile in each run. A median of a few calls is no surer than that."""
        return sum(2 * row.ms[x].spread for row in (old, new) for x in rivals if x in row.ms)

    for name, timing in new.ms.items():
        if name in old.ms:
            yield Change(case, name, old.ms[name].median, timing.median, drift + spread(name), True)
    for name, value in new.figures.items():
        if name in old.figures and name not in _SIZES:
            rivals = name.replace("/best", "/gather/contiguous").split("/")
            yield Change(case, name, old.figures[name], value, drift + spread(*rivals), False)


def _differences(old: Results, new: Results) -> Iterator[str]:
    if old.estimated != new.estimated:
        yield "One file is an estimate and the other a measurement, so a difference is no change."
    elif old.estimated:
        yield "Both files are estimates, which have no noise, so every difference counts."
    if (QUICK_MARK in old.label) != (QUICK_MARK in new.label):
        yield "Only one file is of quick cases, which are smaller."
    for what, before, after in (
        ("hardware or its set-up differs", old.hardware, new.hardware),
        ("software differs", old.versions, new.versions),
    ):
        facts = [
            f"{key} {before.get(key, 'not recorded')} -> {after.get(key, 'not recorded')}"
            for key in {**before, **after}
            if before.get(key) != after.get(key)
        ]
        if facts:
            yield f"The {what}: {'; '.join(facts)}."


def _suite_text(name: str, suite: SuiteComparison) -> list[str]:
    real = [change for change in suite.changes if change.is_real]
    title = f"\n{name}: {listed(suite.common)}" if suite.common else f"\n{name}"
    lines = [title, f"{len(real)} of {len(suite.changes)} values changed beyond the noise."]
    if real:
        cells = [{key: str(x) for key, x in c.case.items()} | _cells(c) for c in real]
        columns = {key: None for change in real for key in change.case} | _cells(real[0])
        lines += ["", grid(list(columns), cells), ""]
    return lines + suite.notes


def _cells(change: Change) -> dict[str, str]:
    words = ("faster", "slower") if change.is_time else ("lower", "higher")
    share = f"{(change.new - change.old) / abs(change.old):+.1%} " if change.old else ""
    return {
        "what": change.name + ", ms" * change.is_time,
        "old": number(change.old),
        "new": number(change.new),
        "change": share + words[change.new > change.old],
        "noise": f"{change.noise:.0%}",
    }


def _changed_verdicts(old: Results, new: Results) -> Iterator[str]:
    before = {(x.model, x.dtype): x for x in old.verdicts}
    for now in new.verdicts:
        was = before.get((now.model, now.dtype), now)
        if (was.faster, was.setting) != (now.faster, now.setting):
            yield (
                f"The verdict for {now.model}, {now.dtype} went from {was.faster} ({was.setting}) "
                f"to {now.faster} ({now.setting})."
            )


def _moved_controls(changes: list[Change], drift: float) -> Iterator[str]:
    controls = [x.new / x.old for x in changes if x.is_time and x.name in _CONTROLS]
    if controls and max(moved := median(controls), 1 / moved) > 1 + drift:
        yield (
            f"The rivals that are not ours moved too, by {moved - 1:+.0%} in the median. So the "
            "machine or its load differs: go by the ratios, which are taken within a run."
        )


def _summary(changes: list[Change]) -> str:
    if not changes:
        return "The files have no row in common, so nothing was compared."
    real = [change for change in changes if change.is_real]
    times = [change.new > change.old for change in real if change.is_time]
    noise = f"the noise (in the median, {median(change.noise for change in changes):.0%})"
    return (
        f"{len(real)} of {len(changes)} values changed beyond {noise}. Slower times: {sum(times)}, "
        f"faster times: {len(times) - sum(times)}, other figures: {len(real) - len(times)}."
        if real
        else f"Nothing changed beyond {noise}, in {len(changes)} values."
    )
