"""What `bench --compare` calls a change, and what it says that it could not compare."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.cli.main import main
from hpu_attn.tools.bench.compare import compare_suite
from hpu_attn.tools.bench.results import Results, Row, Timing, Verdict

FORMAT_1 = Path(__file__).parents[2] / "fixtures/results_format_1.json"
RELEASED = Results.load(FORMAT_1)


def row(fused, spread=0.0, **case):
    ms = {"fused": Timing(fused, fused * (1 - spread), fused * (1 + spread))}
    return Row.with_ratios({"batch": 1} | case, ms | {"read": Timing(5, 5, 5)}, "fused/read")


def changed(old, new, drift=0.15):
    return [change.name for change in compare_suite(old, new, drift).changes if change.is_real]


@pytest.fixture
def printed(tmp_path, capsys):
    def compared(old, new, *flags):
        old.save(tmp_path / "old.json")
        new.save(tmp_path / "new.json")
        files = [str(tmp_path / name) for name in ("old.json", "new.json")]
        assert main(["bench", "--compare", *files, *flags]) == 0
        return capsys.readouterr().out

    return compared


@pytest.mark.parametrize(
    ("new", "spread", "expected"),
    [(11, 0, False), (12, 0, True), (8, 0, True), (12, 0.05, False), (20, 0.05, True)],
)
def test_a_change_must_exceed_the_drift_and_both_spreads(new, spread, expected):
    assert changed([row(10, spread)], [row(new, spread)]) == ["fused", "fused/read"] * expected


@given(st.lists(st.tuples(*[st.floats(1, 3)] * 2), min_size=1, max_size=5), st.randoms())
def test_neither_the_rows_order_nor_the_files_matters(times, random):
    old, new = ([row(pair[side], batch=i) for i, pair in enumerate(times)] for side in (0, 1))
    expected = sorted(changed(new, old))
    random.shuffle(new)
    assert sorted(changed(old, new)) == expected
    assert not changed(old, old)


def test_a_released_file_is_compared_with_rows_that_record_more(printed):
    first, *others = (replace(x, case=x.case | {"batch": 2}) for x in RELEASED.suites["reference"])
    slower = replace(first, ms=first.ms | {"fused": Timing(2.62, 2.6, 2.7)})
    text = printed(RELEASED, replace(RELEASED, suites={"reference": [slower, *others]}))
    [line] = [line for line in text.splitlines() if "fused, ms" in line]
    cells = [cell.strip() for cell in line.split("|")[1:7]]
    assert cells == ["float32", "1", "fused, ms", "1.31", "2.62", "+99.6% slower"]
    assert "Only the new file records batch, so these may differ." in text
    assert "memory: only the old file has this suite." in text
    assert "Nothing changed beyond the noise" in printed(RELEASED, RELEASED)


@pytest.mark.parametrize("read", [5, 10])
def test_a_slower_machine_is_told_from_a_slower_kernel(printed, read):
    ms = {"fused": Timing(20, 20, 20), "read": Timing(read, read, read)}
    rows = row(10), Row.with_ratios({"batch": 1}, ms, "fused/read")
    text = printed(*(replace(RELEASED, suites={"s": [x]}) for x in rows))
    assert ("the machine or its load differs" in text) == (read == 10)
    assert ("fused/read" in text) == (read == 5)


def test_what_is_not_alike_is_said(printed):
    verdict = Verdict("m", "fp8", "gather", "A=1", "")
    old = replace(RELEASED, suites={"s": [row(10), row(10, batch=2)]}, verdicts=[verdict])
    lacking = Row({"batch": 1}, {"read": Timing(5, 5, 5)})
    new = replace(
        old,
        label="ESTIMATE",
        estimated=True,
        hardware=old.hardware | {"processor": "Xeon"},
        versions=old.versions | {"torch": "3"},
        suites={"s": [lacking, row(10, batch=4)]},
        verdicts=[replace(verdict, faster="level")],
    )
    text = printed(old, new)
    for sentence in (
        "One file is an estimate and the other a measurement",
        "Only one file is of quick cases",
        "processor AMD EPYC -> Xeon",
        "torch 2.13.0+cpu -> 3",
        "Only the old file has values for fused, fused/read.",
        "Only the old file has the row: batch 2.",
        "Only the new file has the row: batch 4.",
        "The verdict for m, fp8 went from gather (A=1) to level (A=1).",
    ):
        assert sentence in text
    assert "no row in common" in printed(old, replace(old, suites={"s": [row(10, batch=3)]}))


@pytest.mark.parametrize(
    ("suite", "estimated", "flags", "counts"),
    [
        ("sweep", False, [], False),
        ("sweep", False, ["--drift=0.5"], True),
        ("sweep", True, [], True),
        ("placement", False, [], True),
    ],
)
def test_one_percent_counts_only_where_there_is_no_drift(printed, suite, estimated, flags, counts):
    old, new = (
        replace(RELEASED, estimated=estimated, suites={suite: [row(x)]}) for x in (10, 10.1)
    )
    assert ("Nothing changed" not in printed(old, new, *flags)) == counts
