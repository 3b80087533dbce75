from pathlib import Path

import pytest

from hpu_attn.profiles import SHIPPED, load_profile

FORMAT_1 = Path(__file__).parent / "fixtures/profile_format_1.yaml"
TEXT = FORMAT_1.read_text()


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
        ("value: 1.3", "value: -1.3", "gathered_block_cost.value=-1.3 must be above 0"),
        ("value: 1.3", "value: .nan", "gathered_block_cost.value=nan"),
        ("basis: published", "basis: rumour", "memory_gb.basis='rumour'"),
        ("name: gaudi3\n", "", "lacks the key 'name'"),
        ("name: gaudi3\n", "name: a\nname: b\n", "'name' is given again on line 3"),
        ("format_version: 1", "format_version: 2\nnew: 1", "format_version=2 is newer"),
        ("name: gaudi3", "name: [", "not valid YAML"),
        ("name: gaudi3", "name: !!python/name:os.getcwd", "not valid YAML"),
        (TEXT, "", "must be a mapping"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_names_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"mine.yaml.*{message}") as error:
        load_text(tmp_path, TEXT.replace(old, new))
    assert "\n" not in str(error.value)
