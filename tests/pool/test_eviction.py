"""A full store gives up the tails of its least recently used prefixes."""

import os
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hpu_attn.pool.directory import DirectoryStore
from hpu_attn.pool.stamps import Clock
from hpu_attn.pool.store import StoreError
from tests.pool.pooled import Client, entry_files, keys_of, opened, put, put_without_an_index
from tests.redis_server import RedisServer, redis_cluster

LARGE = 60_000  # bytes, so that entries outweigh what a server needs for itself


def size_of(folder):
    return sum(file.stat().st_size for file in entry_files(folder))


@contextmanager
def servers_of(folder, nodes):
    if nodes == 1:
        with RedisServer(folder) as server:
            yield [server]
    else:
        with redis_cluster(folder, nodes) as servers:
            yield servers


def with_room(servers, entries, policy="allkeys-lru"):
    for client in (server.client() for server in servers):
        room = entries * 2**16 // len(servers)
        client.config_set("maxmemory", int((client.info()["used_memory"] + room) / 0.9))
        client.config_set("maxmemory-policy", policy)


def conversations(count, seed=0):
    """Prompts that share prefixes of every length."""
    generator, prompts = random.Random(seed), [[]]
    for _ in range(count):
        earlier = generator.choice(prompts)[: generator.randrange(40)]
        prompts.append(earlier + generator.choices(range(10**6), k=generator.randint(1, 30)))
    return prompts[1:]


@pytest.mark.parametrize("chunk", [1, 4, 16])
def test_a_folder_takes_the_tail_though_the_clock_stands_still(tmp_path, chunk):
    client, a, b = Client(DirectoryStore(tmp_path, 2000), 100, chunk), range(16), range(50, 56)
    with patch("time.time_ns", return_value=10**18):
        client.request(a)
        client.request(b)
    assert (client.hits(a), client.hits(b)) == (16 - client.evicted, 6)
    assert client.evicted in (3, 4)  # down to 90%, from the write that passed the cap


@settings(max_examples=15, phases=[Phase.generate])
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), max_size=12),
    st.lists(st.integers(1, 4), min_size=12, max_size=12),
)
def test_every_block_that_a_folder_keeps_hits_whatever_two_clocks_say(prompts, times):
    with TemporaryDirectory() as folder, opened(f"file://{folder}?max_size=1000") as store:
        clients = [Client(store, 100, chunk) for chunk in (1, 3)]
        for i, (prompt, time) in enumerate(zip(prompts, times, strict=False)):
            with patch("time.time_ns", return_value=time * 10**17):
                clients[i % 2].request(prompt)
            kept, hitting = clients[0].kept_and_hitting(prompts)
            assert kept == hitting <= 10


def test_a_clock_passes_the_highest_stamp_in_the_store():
    clock = Clock()
    clock.highest_in_store = far_ahead = 2 * clock.draw(0)
    assert far_ahead < clock.draw(5) - 5 < clock.draw(0)


@pytest.mark.parametrize("nodes", [1, 3])
def test_nine_in_ten_blocks_that_redis_keeps_still_hit(tmp_path, nodes):
    with servers_of(tmp_path, nodes) as servers, opened(servers[0].url) as store:
        client = Client(store, LARGE)
        with_room(servers, 84)
        long, prompts = range(100), conversations(30)
        client.request(long)
        kept, hitting = client.kept_and_hitting([long])
        assert 50 < kept < 100
        assert hitting >= 0.9 * kept
        for prompt in prompts:
            client.request(prompt)
        kept, hitting = client.kept_and_hitting([long, *prompts])
        assert hitting >= 0.9 * kept > 45
        assert client.hits(prompts[-1]) == len(prompts[-1])
        assert client.evicted > 300


def test_redis_adopts_entries_without_stamps_and_evicts_nothing_foreign(tmp_path):
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        with_room([server], 60)
        client, redis, old, used = Client(store, LARGE), server.client(), range(30), range(50, 70)
        redis.mset({key: bytes(LARGE) for key in [*keys_of(old), *keys_of(used), "foreign"]})
        client.request(used)
        client.request(range(100, 130))
        assert (client.hits(used), client.hits(range(100, 130))) == (20, 30)
        assert client.kept_and_hitting([old])[0] < 10
        assert redis.exists("foreign")
        assert redis.info()["evicted_keys"] == 0


@pytest.mark.parametrize("their_db", [0, 1])
def test_a_server_that_is_full_of_foreign_keys_makes_the_room_itself(tmp_path, their_db):
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        with_room([server], 300)
        server.client().config_set("maxmemory-policy", "volatile-random")  # So only theirs go.
        theirs = server.client()
        theirs.select(their_db)
        for i in range(340):
            theirs.set(f"foreign-{i}", bytes(LARGE), ex=3600)
        client = Client(store, LARGE)
        client.request(range(80))
        assert (client.hits(range(80)), client.evicted) == (80, 0)
        assert theirs.info()["evicted_keys"] > 50


@pytest.mark.parametrize("nodes", [1, 3])
def test_we_evict_when_maxmemory_is_lowered_and_the_server_cannot(tmp_path, nodes):
    with servers_of(tmp_path, nodes) as servers, opened(servers[0].url) as store:
        client = Client(store, LARGE)
        with_room(servers, 40, "volatile-lru")
        limits = [server.client().config_get("maxmemory")["maxmemory"] for server in servers]
        for server in servers:
            server.client().config_set("maxmemory", 0)
        client.request(range(200))
        for server, limit in zip(servers, limits, strict=True):
            server.client().config_set("maxmemory", limit)
        client.request(range(500, 508))
        assert client.hits(range(500, 508)) == 8
        kept, hitting = client.kept_and_hitting([range(200)])
        assert kept == hitting < 40


@pytest.mark.parametrize("foreign", [0, 200])
def test_redis_without_maxmemory_has_a_default_cap_on_our_entries_alone(tmp_path, foreign):
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        redis, client = server.client(), Client(store, LARGE)
        host = redis.info()["total_system_memory"]
        assert store.usage().capacity_bytes == min(16 * 2**30, host // 2)
        for i in range(foreign):
            redis.set(f"foreign-{i}", bytes(LARGE))
        with patch("hpu_attn.pool.redis_memory.DEFAULT_CAP", 100 * LARGE):
            client.request(range(300))
        kept, hitting = client.kept_and_hitting([range(300)])
        assert 40 < kept == hitting <= 100
        assert len(redis.keys("foreign-*")) == foreign


def test_max_size_holds_below_maxmemory(tmp_path):
    with (
        RedisServer(tmp_path, flags="--maxmemory 1gb") as server,
        opened(f"{server.url}?max_size={100 * LARGE}") as store,
    ):
        client = Client(store, LARGE)
        client.request(range(300))
        assert 40 < client.hits(range(300)) <= 100
        assert store.usage().capacity_bytes == 100 * LARGE


def test_a_server_that_cannot_keep_the_order_takes_no_saves_past_the_cap(tmp_path):
    with RedisServer(tmp_path) as server:
        server.client().execute_command("ACL", "SETUSER", "default", "-zmscore")
        with opened(f"{server.url}?max_size={100 * LARGE}") as store:
            client = Client(store, LARGE)
            with pytest.raises(StoreError, match="max_size, and cannot evict"):
                client.request(range(300))
            assert 40 < client.hits(range(300)) <= 100


def test_a_folder_without_an_index_is_adopted_whole(tmp_path):
    old = keys_of(range(8))
    put_without_an_index(tmp_path, dict.fromkeys(old, bytes(100)))
    store = DirectoryStore(tmp_path, 1000)
    for age, key in enumerate(old):
        os.utime(store.path_of(key), (100 - age, 100 - age))
    first = store.path_of(old[0])
    names = ("notes.kv", f"{first.name}.{'0' * 32}", f"{first.name}.{'1' * 32}")
    foreign, abandoned, in_progress = files = [first.with_name(name) for name in names]
    for file in files:
        file.write_bytes(bytes(500))
    for file in (foreign, abandoned):
        os.utime(file, (0, 0))
    assert put(store, {"a": bytes(100), "b": bytes(100)}) == 0
    assert put(store, {"c": bytes(100)}) == 2
    assert [data is not None for data in store.get(old)] == [True] * 6 + [False] * 2
    assert [file.exists() for file in (foreign, abandoned, in_progress)] == [True, False, True]
    foreign.unlink()
    for i in range(12):
        put(store, {f"new-{i}": bytes(100)})
        assert int((tmp_path / "hpu_attn.tally").read_text()) == size_of(tmp_path) <= 1000
    assert store.get(old) == [None] * 8


def test_a_large_folder_is_swept_over_several_writes_and_then_never_listed(tmp_path):
    put_without_an_index(tmp_path, {str(i): bytes(10) for i in range(600)})
    store, listed = DirectoryStore(tmp_path, 6000), []
    with patch("hpu_attn.pool.directory._MOST_SWEPT", 100):
        for i in range(12):
            with patch("os.scandir", side_effect=os.scandir) as scandir:
                assert put(store, {f"new-{i}": bytes(10)}) <= 33
            listed.append(scandir.call_count - 1)  # One is of the unfinished files.
            assert 5600 < size_of(tmp_path) <= 6000
    assert (sum(listed), listed[-5:]) == (256, [0] * 5)
    assert max(listed) < 80
    assert None not in store.get([f"new-{i}" for i in range(12)])


def test_the_cap_holds_with_many_writers(tmp_path):
    def fill(writer):
        for i in range(40):
            put(DirectoryStore(tmp_path, 5000), {f"{writer}-{i}": bytes(100)})

    with ThreadPoolExecutor() as threads:
        [*threads.map(fill, range(4))]
    assert 4500 <= DirectoryStore(tmp_path, 5000).usage().size_bytes == size_of(tmp_path) <= 5000
    with pytest.raises(StoreError, match="5001 bytes is above max_size"):
        put(DirectoryStore(tmp_path, 5000), {"small": b"1", "larger": bytes(5001)})
    assert sorted(tmp_path.glob("*/*")) == entry_files(tmp_path)


@pytest.mark.parametrize("name", ["hpu_attn.tally", "hpu_attn.index"])
@pytest.mark.parametrize("content", [None, "damaged " * 100])
def test_a_lost_index_or_tally_is_built_again_in_the_same_order(tmp_path, name, content):
    store = DirectoryStore(tmp_path, 2000)
    client = Client(store, 100)
    with patch("time.time_ns", return_value=10**18):
        client.request(range(16))
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_text(content)
    if content and "index" in name:
        with pytest.raises(StoreError, match="will be built again"):
            store.promote({})
    client.request(range(50, 56))
    assert (client.hits(range(16)), size_of(tmp_path)) == (12, 1800)


@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE entries",
        "DROP TABLE state",
        "DROP TRIGGER gone",
        "ALTER TABLE entries RENAME COLUMN stamp TO other",
        "DROP TABLE state; PRAGMA user_version = 0",
        "DROP TABLE entries; DROP TABLE state",
        "DELETE FROM state",
        "UPDATE state SET floor = 'text'",
        "UPDATE state SET floor = 9e18",
        "UPDATE state SET shard = 300, unswept = 1",
        "UPDATE state SET bytes = NULL",
        "UPDATE state SET tally = CAST(x'ff' AS TEXT)",
        "UPDATE entries SET stamp = 'text'",
        "UPDATE entries SET stamp = NULL",
        "UPDATE entries SET size = x'00'",
        "UPDATE entries SET name = hex(name)",
    ],
)
def test_an_index_with_wrong_tables_or_values_is_built_again(tmp_path, damage):
    store = DirectoryStore(tmp_path, 1000)
    put(store, {f"old-{i}": bytes(100) for i in range(10)})
    with closing(sqlite3.connect(tmp_path / "hpu_attn.index")) as database:
        database.executescript(damage)
    with suppress(StoreError):  # One write may be lost.
        put(store, {"first": bytes(100)})
    for i in range(12):
        store.promote({})
        put(store, {f"new-{i}": bytes(100)})
        assert store.usage().size_bytes == size_of(tmp_path) <= 1000
    assert store.holds([["new-11"], ["old-0"]]) == [True, False]


def test_a_writer_that_dies_before_the_index_knows_its_files_leaks_nothing(tmp_path):
    store = DirectoryStore(tmp_path, 1000)
    put(store, {"first": bytes(100)})
    dies = patch("hpu_attn.pool.folder_index.Index.finish", side_effect=SystemExit)
    with dies, pytest.raises(SystemExit):
        put(store, {"orphan": bytes(100)})
    for i in range(12):
        put(store, {str(i): bytes(100)})
    assert store.get(["orphan"]) == [None]


def test_an_index_of_a_later_format_is_left_alone(tmp_path):
    store = DirectoryStore(tmp_path, 1000)
    put(store, {"key": b"1"})
    with closing(sqlite3.connect(tmp_path / "hpu_attn.index")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StoreError, match="index has format 2"):
        put(store, {"other": b"2"})
    assert store.get(["key", "other"]) == [b"1", None]
