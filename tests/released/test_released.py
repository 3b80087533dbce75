"""The two promises: released programs keep working, and released files keep opening."""

import hashlib
from pathlib import Path

import pytest

from tests.released import first, second

# The tests of each format open these. A new version of a format gets a new file.
FIXTURES = {
    "fixtures/profile_format_1.yaml": "5115bfec2e02be1ee463b05d612e9969",
    "fixtures/results_format_1.json": "a500a30586268de807a41236e1c28231",
    "pool/format1.kv": "21fd291298d93eff20ec6f0c8aa4440e",
}


@pytest.mark.parametrize("part", [*first.WITHOUT_A_MODEL, *second.WITHOUT_A_MODEL])
def test_a_program_for_a_release_still_runs(part):
    part()


@pytest.mark.parametrize("name", FIXTURES)
def test_a_released_formats_fixture_is_as_it_was_released(name):
    content = (Path(__file__).parents[1] / name).read_bytes()
    assert hashlib.sha256(content).hexdigest().startswith(FIXTURES[name])
