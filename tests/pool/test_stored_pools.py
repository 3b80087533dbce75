"""A folder and a Redis as release 0.1.0 left them, with version 1 of the keys, index and labels.

Each holds the four blocks of the tokens 0 to 3, and every number of block i is i. Never regenerate
the fixtures: they stand for what users have stored.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from hpu_attn.pool.entry import decode
from hpu_attn.pool.inventory import Inventory
from tests.pool.pooled import SPACE, Client, entry_files, keys_of, opened, put
from tests.redis_server import RedisServer

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = range(4)
FIRST_STAMP = 1_700_000_000_000_000


@pytest.fixture
def folder(tmp_path):
    copy = shutil.copytree(FIXTURES / "pool_format_1", tmp_path / "pool")
    for file in entry_files(copy):
        os.utime(file, (0, 0))  # So only the index can tell the order.
    return copy


@pytest.fixture
def redis_url(tmp_path):
    stored = json.loads((FIXTURES / "pool_in_redis_format_1.json").read_text())
    with RedisServer(tmp_path) as server:
        client = server.client()
        for key, value in stored["strings_in_hex"].items():
            client.set(key, bytes.fromhex(value))
        for key, scores in stored["sorted_sets"].items():
            client.zadd(key, scores)
        for key, fields in stored["hashes"].items():
            client.hset(key, mapping=fields)
        yield server.url


@pytest.mark.parametrize("kind", ["folder", "redis_url"])
def test_a_stored_pool_hits_with_its_numbers_order_and_label(request, kind):
    with opened(request.getfixturevalue(kind)) as store:
        assert Client(store, 1).hits(TOKENS) == 4
        keys = keys_of(TOKENS)
        for number, entry in enumerate(store.get(keys)):
            block = torch.empty(1, 2, 1, 1, 2)
            decode(keys[number], entry, block)
            assert block.unique().tolist() == [number]
        assert store.promote({}) == FIRST_STAMP
        [holding] = Inventory(store.backend).verify(removes=False)
    assert (holding.space, holding.label.model) == (SPACE.name, "owner/model")
    assert (holding.entries, holding.faults) == (4, {})


def test_a_stored_index_evicts_the_tail_first(folder):
    entry_bytes = entry_files(folder)[0].stat().st_size
    with opened(f"file://{folder}?max_size={4 * entry_bytes}") as store:
        assert store.usage().size_bytes == 4 * entry_bytes
        assert put(store, {"new": b"1"}) == 1
        assert Client(store, 1).hits(TOKENS) == 3
