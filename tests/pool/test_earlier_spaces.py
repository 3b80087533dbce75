"""Entries under the first release's keys hit, and a pool that has none is not asked for them."""

import os
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from hpu_attn.pool.earlier_spaces import EarlierSpaces
from hpu_attn.pool.entry import encode
from hpu_attn.pool.labels import label_of
from hpu_attn.pool.lookup import Lookups
from tests.pool.pooled import SPACE, opened, put
from tests.redis_server import RedisServer, eventually, redis_cluster

EARLIER = [replace(SPACE, model="by its repository"), replace(SPACE, model="by its files")]
HASHES = [f"{number:064x}" for number in range(50)]


class Folder:
    def __init__(self, path):
        self.url = path

    @contextmanager
    def counting(self, operations):
        """Each look at an entry's file is one."""
        with patch("os.stat", wraps=os.stat) as stat, patch("os.utime", wraps=os.utime) as utime:
            yield
        calls = stat.call_args_list + utime.call_args_list
        operations += [call for call in calls if str(call.args[0]).endswith(".kv")]


class Servers:
    def __init__(self, servers):
        self.url = servers[0].url
        self.clients = [server.client() for server in servers]

    @contextmanager
    def counting(self, operations):
        """Each key that a server has looked for is one."""
        for client in self.clients:
            client.config_resetstat()
        with patch("hpu_attn.pool.redis_store.RedisStore.promote", return_value=0):
            yield
        for info in (client.info("stats") for client in self.clients):
            operations += [None] * (info["keyspace_hits"] + info["keyspace_misses"])


@pytest.fixture(params=["folder", "redis", "cluster"])
def pool(request, tmp_path):
    if request.param == "folder":
        yield Folder(tmp_path)
    elif request.param == "redis":
        with RedisServer(tmp_path) as server:
            yield Servers([server])
    else:
        with redis_cluster(tmp_path, 2) as servers:
            yield Servers(servers)


def fill(store, space, hashes):
    keys = [space.keys_of_block(hash)[0] for hash in hashes]
    put(store, {key: encode(key, torch.ones(1, 2, 1, 1, 2)) for key in keys})


def look_up(pool, store, spaces_left):
    """The answer for HASHES, and the operations that it takes once the search has ended."""
    operations = []
    with closing(Lookups(store, [SPACE], EARLIER, "owner/model")) as lookups:
        eventually(lambda: len(lookups.spaces) == spaces_left)
        with pool.counting(operations):
            answer, _ = lookups.ask(HASHES)
            held = answer.result().blocks
            lookups.close()
    return held, len(operations)


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_pool_without_such_entries_takes_one_operation_for_each_block(pool, has_labels):
    with opened(pool.url) as store:
        fill(store, SPACE, HASHES[:20])
        if has_labels:  # Release 0.1.0 labels the earlier spaces, whether they hold entries or not.
            store.label({space.name: label_of(space, "owner/model") for space in (SPACE, *EARLIER)})
        assert look_up(pool, store, spaces_left=1) == ([SPACE] * 20 + [None] * 30, 50)
        with patch.object(store, "entry_keys") as walk:
            assert look_up(pool, store, spaces_left=1)[1] == 50
        walk.assert_not_called()


def test_an_earlier_space_hits_until_its_last_entry_is_gone(pool):
    with opened(pool.url) as store:
        fill(store, EARLIER[1], HASHES[:10])
        fill(store, SPACE, HASHES[10:20])
        for _ in range(2):
            held, operations = look_up(pool, store, spaces_left=2)
            assert held == [EARLIER[1]] * 10 + [SPACE] * 10 + [None] * 30
            assert operations == 100
        earlier = EarlierSpaces(store, EARLIER, "owner/model")
        assert earlier.to_ask == [EARLIER[1]]
        store.backend.remove(list(store.backend.listing()))
        earlier.search()
        assert earlier.to_ask == []


def test_the_earlier_spaces_are_asked_until_a_search_has_ended(tmp_path):
    with opened(tmp_path) as store:
        fill(store, SPACE, HASHES[:2])
        earlier = EarlierSpaces(store, EARLIER, "owner/model")
        earlier.close()
        earlier.search()
        assert earlier.to_ask == EarlierSpaces(store, EARLIER, "owner/model").to_ask == EARLIER


@pytest.mark.parametrize(("denied", "spaces_left"), [("hgetall", 2), ("hset", 2), ("scan", 3)])
def test_earlier_entries_hit_for_a_redis_user_who_lacks_a_command(tmp_path, denied, spaces_left):
    with RedisServer(tmp_path) as server:
        server.client().execute_command("ACL", "SETUSER", "default", f"-{denied}")
        with opened(server.url) as store:
            fill(store, EARLIER[0], HASHES)
            held, operations = look_up(Servers([server]), store, spaces_left)
    assert held == [EARLIER[0]] * 50
    assert operations == 50 * spaces_left
