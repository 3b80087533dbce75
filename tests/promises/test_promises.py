"""The two promises: a program that follows the manual works, and stored files keep opening."""

import hashlib
from pathlib import Path

import pytest

from tests.promises import manual_program

TESTS = Path(__file__).parents[1]
# The tests of each format open these samples. A new version of a format gets a new one.
DIGESTS = {
    "fixtures/buckets_format_1.json": "637a2a9d53e50cadd006740921bf760f",
    "fixtures/buckets_format_2.json": "228a86cb9147a981cc3511995926b9e2",
    "fixtures/pool_entry_format_2.kv": "905ab000b8e4f80b886fccca4e9db63d",
    "fixtures/pool_format_1": "ae2c1ded67aef74bde3f07e6b828e2cd",
    "fixtures/pool_in_redis_format_1.json": "d4dcaae4e6aaf921eda779ee21e5511c",
    "fixtures/profile_format_1.yaml": "5115bfec2e02be1ee463b05d612e9969",
    "fixtures/profile_format_2.yaml": "04aa3313f6844a22859eaa6a29376983",
    "fixtures/profile_format_3.yaml": "aaf97ca94182b315ff18c73df82da4e2",
    "fixtures/recording_format_1.jsonl": "cdd87188d19a3efcad1a73ea82151586",
    "fixtures/recording_format_2.jsonl": "9ebc100ad135448402b75465e8c7ac20",
    "fixtures/recording_format_3.jsonl": "7d74376b19dae4dd487422dc66b128fb",
    "fixtures/results_format_1.json": "a500a30586268de807a41236e1c28231",
    "pool/format1.kv": "21fd291298d93eff20ec6f0c8aa4440e",
    "pool/keys.json": "316905ccfdd68f61a00dcc1ff9c338a6",
}


@pytest.mark.parametrize("part", manual_program.WITHOUT_A_MODEL)
def test_a_program_that_follows_the_manual_runs(part):
    part()


@pytest.mark.parametrize("name", DIGESTS)
def test_a_stored_formats_sample_is_unchanged(name):
    sample = TESTS / name
    paths = sorted(sample.rglob("*")) if sample.is_dir() else [sample]
    content = b"".join(path.read_bytes() for path in paths if path.is_file())
    assert hashlib.sha256(content).hexdigest().startswith(DIGESTS[name])


def test_every_sample_has_a_digest():
    samples = {f"fixtures/{path.name}" for path in TESTS.glob("fixtures/*_format_*")}
    assert samples == {name for name in DIGESTS if name.startswith("fixtures/")}
