from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.attention.buckets.fitting.recording import read_recording
from hpu_attn.config.errors import InputError
from hpu_attn.config.profiles import SHIPPED, load_profile

FORMAT_1 = Path(__file__).parents[1] / "fixtures/profile_format_1.yaml"
TEXT = FORMAT_1.read_text()
TIME_FIGURES = {
    *("matrix_tflops", "fp8_tflops", "attention_tflops", "tile_tokens", "launch_us"),
    *("collective_us", "link_gb_s", "experts_us", "fp8_experts_us", "expert_passes"),
}


def load_text(folder, text, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes(text.encode(encoding))
    return load_profile(folder / "mine.yaml")


def test_a_profile_of_format_1_opens_whole():
    profile = load_profile(FORMAT_1)
    assert (profile.name, profile.memory_gb, profile.bandwidth_gb_s) == ("gaudi3", 128, 3700)
    assert (profile.fp8_max, profile.block_size, profile.seconds_per_graph) == (448, 128, 5)
    assert (profile.decode_graphs, profile.prompt_graphs, profile.hysteresis) == (80, 50, 0.03)
    assert (profile.gathered_block_cost, profile.sliced_block_cost) == (1.3, 1.0)
    assert profile.provenance["memory_gb"].basis == "published"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_profile_of_any_format_keeps_every_key_when_it_is_saved(version):
    file = FORMAT_1.with_name(f"profile_format_{version}.yaml")
    stored = yaml.safe_load(file.read_text())
    saved = yaml.safe_load(load_profile(file).to_yaml())
    assert {key: saved[key] for key in stored} == stored | {"format_version": 3}
    assert saved.keys() - stored.keys() == (set() if version == 3 else TIME_FIGURES)


@pytest.mark.parametrize(
    ("changes", "nearest"),
    [
        ({}, "gaudi3"),
        ({"name: gaudi3": "name: Gaudi2"}, "gaudi2"),
        ({"name: gaudi3": "name: mine"}, "gaudi3"),
        ({"name: gaudi3": "name: mine", "3700": "2450"}, "gaudi2"),
        ({"name: gaudi3": "name: mine", "3700": "800"}, "gaudi1"),
        ({"name: gaudi3": "name: mine", "gb:\n  value: 128": "gb:\n  value: null"}, "cpu"),
    ],
)
def test_an_older_profile_takes_the_nearest_shipped_ones_times_as_estimates(
    tmp_path, changes, nearest
):
    text = TEXT
    for old, new in changes.items():
        text = text.replace(old, new)
    profile = load_text(tmp_path, text)
    for key in TIME_FIGURES:
        assert getattr(profile, key) == getattr(load_profile(nearest), key)
        assert profile.provenance[key].basis == "estimated"
        assert f"the {nearest} profile's" in profile.provenance[key].source


def test_a_figure_that_was_added_to_an_older_profile_is_kept(tmp_path):
    text = TEXT + "launch_us: {value: 20, basis: measured, source: mine}\n"
    assert load_text(tmp_path, text).launch_us == 20


@pytest.mark.parametrize("version", [1, 2])
def test_the_profile_in_an_older_recording_is_migrated_too(tmp_path, version):
    recording = FORMAT_1.with_name("recording_format_2.jsonl").read_text()
    inner = '"profile":{"format_version":'
    (tmp_path / "steps").write_text(recording.replace(f"{inner}2", f"{inner}{version}"))
    profile = read_recording(str(tmp_path / "steps")).server.profile
    assert (profile.gathered_block_cost, profile.matrix_tflops) == (0.94, 432)
    assert profile.provenance["matrix_tflops"].basis == "estimated"


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_profile_survives_saving(tmp_path, name):
    profile = load_profile(name)
    again = load_text(tmp_path, profile.to_yaml())
    assert (again.name, again, again.provenance) == (name, profile, profile.provenance)


@pytest.mark.parametrize("name", ["gaudi1", "gaudi2", "gaudi3"])
def test_no_gaudi_figure_claims_to_be_measured(name):
    assert "measured" not in {origin.basis for origin in load_profile(name).provenance.values()}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8-sig"),
        (TEXT, "utf-16"),
        (TEXT.replace("\n", "\r\n"), "utf-8-sig"),
        (TEXT.replace("gaudi3", "GAUDI3").replace("published", "Published"), "utf-8"),
        (TEXT.replace("3700", "3.7E3").replace("0.03", "3e-2"), "utf-8"),
    ],
    ids=["bom", "utf-16", "crlf", "case", "exponents"],
)
def test_other_editors_habits_change_nothing(tmp_path, text, encoding):
    assert load_text(tmp_path, text, encoding) == load_profile(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("block_size:", "blocksize:", "unknown key 'blocksize'. Did you mean 'block_size'"),
        ("value: 80", "valeu: 80", "decode_graphs has the unknown key 'valeu'"),
        ("value: 80", "value: many", "decode_graphs.value='many'"),
        ("value: 80", "value: yes", "decode_graphs.value=True"),
        ("value: 1.3", "value: 1,3", "gathered_block_cost.value='1,3'"),
        ("value: 1.3", "value: -1.3", "gathered_block_cost.value=-1.3: expected float > 0"),
        ("value: 1.3", "value: .nan", "gathered_block_cost.value=nan"),
        ("basis: published", "basis: rumour", "memory_gb.basis='rumour'"),
        (
            "value: 80",
            'value: "96"',
            "decode_graphs.value='96': expected .* got str.* without quotes",
        ),
        ("value: 80", "value: 1:20", "decode_graphs.value='1:20': expected .* got str"),
        ("value: 1.3", "value: 1:30.5", "gathered_block_cost.value='1:30.5': expected .* got str"),
        ("value: 80", f"value: {2**31}", "decode_graphs.value=2147483648: expected int <="),
        ("value: 1.3", "value: " + "9" * 400, "on line 32 is no valid int"),
        ("format_version: 1", "format_version: '1'", "format_version='1': expected .* got str"),
        ("name: gaudi3", "name: 2025-13-01", "'2025-13-01' on line 2 is no valid timestamp"),
        ("name: gaudi3", "name: &self [*self]", "nests more than 16 levels"),
        ("name: gaudi3\n", "", "lacks the key 'name'"),
        ("name: gaudi3\n", "name: a\nname: b\n", "'name' is given again on line 3"),
        ("format_version: 1", "format_version: 4\nnew: 1", "format_version=4 is newer"),
        ("format_version: 1", "format_version: 3", "the file lacks the key 'matrix_tflops'"),
        ("name: gaudi3", "name:", "name is empty"),
        ("name: gaudi3", "name: ' '", "name is empty"),
        ("name: gaudi3", "name: 2024", "name=2024: expected str, got int. Put it in quotes"),
        ("name: gaudi3", "name: a\n7: b", "the file has a key that is not text"),
        ("value: 1.3", "value: .inf", "gathered_block_cost.value=inf must be a finite"),
        ("name: gaudi3", "name: a\nshared_block_cost: {valeu: 1}", "cost has .*mean 'value'"),
        ("name: gaudi3", "name: a\ncalibration: {b: [1]}", r"calibration.b=\[1\] must be text"),
        ("name: gaudi3", "name: a\ncalibration: [1]", r"calibration=\[1\]: expected object"),
        (
            "name: gaudi3",
            "name: a\nshared_query_cost: {value: -1, basis: measured, source: b}",
            "shared_query_cost.value=-1: expected float >= 0",
        ),
        ("value: 80", "value:\xa080", "Line 20 has a no-break space"),
        ("name: gaudi3", "name: [", "not valid YAML"),
        ("name: gaudi3", "name: !!python/name:os.getcwd", "not valid YAML"),
        (TEXT, "", "the file is empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_names_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"mine.yaml.*{message}") as error:
        load_text(tmp_path, TEXT.replace(old, new))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "number"), [("050", 50), ("080", 80), ("+050", 50), ("1_000", 1000), ("0x20", 32)]
)
def test_a_number_is_read_as_a_person_reads_it(tmp_path, text, number):
    changed = TEXT.replace("value: 50", f"value: {text}").replace("3700", text)
    profile = load_text(tmp_path, changed)
    assert (profile.prompt_graphs, profile.bandwidth_gb_s) == (number, number)


def test_another_encoding_is_named_as_the_cause(tmp_path):
    with pytest.raises(InputError, match=r"mine\.yaml: its encoding is not UTF-8"):
        load_text(tmp_path, TEXT.replace("Intel's", "Intel\u2019s"), "cp1252")


def test_aliases_and_merges_work(tmp_path):
    text = TEXT.replace("memory_gb:", "memory_gb: &spec").replace(
        "3700\n  basis: published", "3700\n  <<: *spec"
    )
    assert load_text(tmp_path, text).provenance == load_profile(FORMAT_1).provenance


PIECES = [*"0179.:_-+eEx,'[]{}&* ", "!!int ", "!!float ", "!!bool ", "!!map ", "!!timestamp "]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join))
def test_any_value_is_refused_in_one_line_or_read_in_decimal(tmp_path, text):
    try:
        number, message = load_text(tmp_path, TEXT.replace("3700", text)).bandwidth_gb_s, ""
    except InputError as error:
        number, message = None, str(error)
    assert "\n" not in message
    if number and not set(text) & set("!&x"):
        assert number == float(text.replace("_", ""))
