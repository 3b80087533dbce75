from pathlib import Path

import pytest

from hpu_attn.config.errors import InputError
from hpu_attn.tools.bench.results import Results, Row, Timing

FORMAT_1 = Path(__file__).parents[2] / "fixtures/results_format_1.json"
TEXT = FORMAT_1.read_text()
MEDIAN = '"median": 1.3125874997967912'


def load_text(folder, text, encoding="utf-8"):
    (folder / "r.json").write_bytes(text.encode(encoding))
    return Results.load(folder / "r.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert load_text(tmp_path, TEXT.replace("\n", "\r\n"), encoding) == Results.load(FORMAT_1)


def test_a_suite_may_have_any_names(tmp_path):
    results = Results.start("new", estimated=False, cards=[0, 1])
    case = {"lengths": [1, 2], "window": None, "fp8": True}
    results.suites["new suite"] = [Row(case, {"new rival": Timing(2, 1, 3)}, {"per s": 4})]
    results.save(tmp_path / "r.json")
    assert Results.load(tmp_path / "r.json") == results


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (MEDIAN, '"median": "1.3"', r"reference\[0\].ms.fused.median='1.3'.* without quotes"),
        (MEDIAN, '"median": 0', "median=0: expected float > 0"),
        (MEDIAN, '"median": true', "median=True: expected float, got bool"),
        (MEDIAN, '"median": 1e999', "median=inf"),
        (MEDIAN, '"median": ' + "9" * 400, "median=999.*: number out of range"),
        (MEDIAN, '"median": ' + "9" * 5000, "too many digits"),
        (MEDIAN, '"median": 1,3', "not valid JSON.* line 30 .*1,3"),
        (MEDIAN, f'{MEDIAN}, "median": 2', "'median' is given twice"),
        (
            '"estimated": false',
            '"estimated": "false"',
            "estimated='false': expected bool.* takes quotes",
        ),
        ('"figures"', '"figurs"', "lacks the key 'figures'"),
        ("Measured", "Mesur\xe9", "its encoding is not UTF-8"),
        (TEXT, " ", "it is empty"),
        (TEXT, "[]", r"the file holds \[\]: expected object"),
    ],
    ids=lambda text: text[:24],
)
def test_a_fault_is_one_line_with_its_place_and_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"r.json.*{message}") as error:
        load_text(tmp_path, TEXT.replace(old, new, 1), "cp1252")
    assert "\n" not in str(error.value)
