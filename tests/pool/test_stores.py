import errno
import fcntl
import os
import re
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import pytest
import redis
from redis.crc import key_slot

from hpu_attn.config.errors import InputError
from hpu_attn.pool.address import parse_address
from hpu_attn.pool.connection import connect
from hpu_attn.pool.directory import DirectoryStore
from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.lookup import held_blocks
from hpu_attn.pool.store import StoreDownError, StoreError
from tests.pool.pooled import opened, put
from tests.redis_server import RedisServer, eventually, free_port, redis_cluster


def answers(store):
    with suppress(StoreDownError):
        return store.holds([["key"]])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with redis_cluster(tmp_path_factory.mktemp("cluster")) as servers:
        yield servers


@pytest.fixture(params=["folder", "redis", "password", "tls", "cluster"])
def url(request, tmp_path):
    if request.param == "folder":
        yield tmp_path / "pool"
        return
    if request.param == "cluster":
        yield request.getfixturevalue("cluster")[0].url
        return
    password = None if request.param == "redis" else "hunter/2@"
    with RedisServer(tmp_path, password, tls=request.param == "tls") as server:
        url = server.url.replace("//", "//:hunter%2F2%40@") if password else server.url
        yield f"{url}/1?ssl_ca_certs={server.certificate}" if server.certificate else url


def test_another_client_reads_what_was_put(url):
    entries = {"a": b"1", "../../b": bytearray(range(256)) * 9000, "é\r\n*": b""}
    with opened(url) as writer, opened(url) as reader:
        put(writer, entries)
        assert reader.get([*entries, "c"]) == [*entries.values(), None]
        assert reader.holds([[*entries], ["a", "c"], ["c"], ["a"]]) == [True, False, False, True]


def test_two_writers_of_one_key_never_show_a_mixture(url):
    values = [bytes([i]) * (2**18 + i) for i in range(2)]

    def write_and_read(value):
        with opened(url) as store:
            return all(
                not put(store, {"key": value}) and store.get(["key"])[0] in values
                for _ in range(30)
            )

    with ThreadPoolExecutor() as threads:
        assert all(threads.map(write_and_read, values))


def test_a_lookup_over_all_ranks_and_layers_is_one_round_trip(tmp_path):
    space = KeySpace("model", "float32", "float32", 4, 4, 4, (2, 2, 2, 2), True)
    hashes = [f"{i:064x}" for i in range(64)]
    send = redis.Connection.send_packed_command
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        put(store, {key: b"1" for hash in hashes[:50] for key in space.keys_of_block(hash)})
        with patch.object(redis.Connection, "send_packed_command", autospec=True) as sends:
            sends.side_effect = send
            assert held_blocks(store, [space], hashes) == [space] * 50 + [None] * 14
    assert sends.call_count == 1


def test_a_new_folder_is_private_and_comes_back_when_removed(tmp_path):
    with opened(tmp_path / "pool") as store:
        assert (tmp_path / "pool").stat().st_mode & 0o777 == 0o700
        (tmp_path / "pool").rmdir()
        assert store.holds([["key"]]) == [False]
        put(store, {"key": b"1"})
        assert store.get(["key"]) == [b"1"]


def test_a_full_server_refuses_writes_and_still_reads(tmp_path):
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        put(store, {"key": b"1"})
        server.client().config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            put(store, {"other": b"2"})
        assert store.get(["key"]) == [b"1"]


@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("stall", "resume")])
def test_an_outage_is_met_once_and_ends_by_itself(tmp_path, fail, recover):
    with RedisServer(tmp_path) as server, opened(f"{server.url}?timeout=0.5") as store:
        getattr(server, fail)()
        with pytest.raises(StoreDownError):
            store.get(["key"])
        with patch.object(redis.Redis, "pipeline") as pipeline, pytest.raises(StoreDownError):
            store.get(["key"])
        pipeline.assert_not_called()
        getattr(server, recover)()
        eventually(lambda: answers(store))
        put(store, {"key": b"1"})
        assert store.get(["key"]) == [b"1"]


def test_a_read_that_hangs_ends_at_the_timeout(tmp_path):
    pipe = DirectoryStore(tmp_path, 1).path_of("key")
    pipe.parent.mkdir()
    os.mkfifo(pipe)
    with opened(f"file://{tmp_path}?timeout=0.3") as store:
        with pytest.raises(StoreDownError, match=r"No answer within 0\.3 s"):
            store.get(["key"])
        pipe.write_bytes(b"")  # Releases the thread that was left behind.
        eventually(lambda: answers(store))


def refusal(url):
    with pytest.raises(InputError, match="cannot be reached") as caught:
        connect(parse_address(str(url)))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_a_store_that_cannot_be_reached_is_refused_at_the_start(tmp_path):
    port = free_port()
    assert f"redis://127.0.0.1:{port} cannot" in refusal(f"redis://:hunter2@127.0.0.1:{port}")
    (tmp_path / "file").touch()
    assert "not a folder" in refusal(tmp_path / "file")
    assert "Not a directory" in refusal(tmp_path / "file" / "pool")
    with RedisServer(tmp_path, "right") as server:
        assert "password" in refusal(f"{server.url}?password=hunter2")
        assert "uthentication" in refusal(server.url)
    with RedisServer(tmp_path, tls=True) as server:
        assert "certificate verify failed" in refusal(server.url)


@pytest.mark.parametrize("is_cluster", [False, True])
def test_tls_checks_the_host_name_whatever_the_clients_default(tmp_path, is_cluster):
    start = redis.SSLConnection.__init__

    def as_in_redis_py_5(self, ssl_check_hostname=False, **options):
        start(self, ssl_check_hostname=ssl_check_hostname, **options)

    with ExitStack() as stack:
        stack.enter_context(patch.object(redis.SSLConnection, "__init__", as_in_redis_py_5))
        if is_cluster:
            [server] = stack.enter_context(redis_cluster(tmp_path, 1, "DNS:elsewhere"))
        else:
            server = stack.enter_context(RedisServer(tmp_path, tls="DNS:elsewhere"))
        url = f"{server.url}?ssl_ca_certs={server.certificate}"
        assert "mismatch" in refusal(url)
        for waived in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
            with opened(f"{url}&{waived}") as store:
                put(store, {"a": b"1", "b": b"2"})
                assert store.get(["a", "b"]) == [b"1", b"2"]


def test_a_cluster_spreads_a_prefix_and_follows_a_slot_that_moves(cluster):
    entries = {f"moving-{i}": bytes([i]) for i in range(30)}
    with opened(cluster[1].url) as store:
        put(store, entries)
        nodes = [server.client() for server in cluster]
        assert all(node.keys("moving-*") for node in nodes)
        key = nodes[0].keys("moving-*")[0]
        slot, (old, new, _) = nodes[0].cluster("KEYSLOT", key), (x.cluster("MYID") for x in nodes)
        nodes[1].execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old)
        nodes[0].execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", new)
        nodes[0].migrate("127.0.0.1", cluster[1].port, [key], 0, 60_000)
        assert store.get([*entries]) == [*entries.values()]
        neighbour = f"{{{key.decode()}}}"  # of the same slot, half of which has now moved
        assert store.holds([[key.decode()], [neighbour]]) == [True, False]
        for node in (nodes[1], nodes[0], nodes[2]):
            node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new)
        assert store.holds([[*entries], ["moving-none"]]) == [True, False]


def test_a_cluster_opens_with_db_0_and_names_any_other(cluster):
    for url in (f"{cluster[0].url}/0", f"{cluster[0].url}?db=0"):
        with opened(url) as store:
            put(store, {"a": b"1", "b": b"2"})
            assert store.get(["a", "b"]) == [b"1", b"2"]
    # Valkey itself names the index.
    assert re.search("only db 0, not 1|DB index is out of range", refusal(f"{cluster[0].url}/1"))


@pytest.mark.slow
def test_a_cluster_answers_for_a_long_prompt_of_a_large_model_in_few_commands(cluster):
    space = KeySpace("model", "float32", "float32", 128, 8, 8, (80,), True)
    earlier = replace(space, model="as an earlier release named it")
    hashes = [f"{i:064x}" for i in range(512)]
    nodes = [server.client() for server in cluster]
    stored = [key for hash in hashes[:400] for key in space.keys_of_block(hash)]
    holes = {7: 0, 90: 333, 399: 639}  # a block, and the one key that it lacks
    for block, number in sorted(holes.items(), reverse=True):
        del stored[640 * block + number]
    by_slot = defaultdict(dict)
    for key in stored:
        by_slot[key_slot(key.encode())][key] = b""
    with redis.RedisCluster("127.0.0.1", cluster[0].port, protocol=2).pipeline() as pipeline:
        for entries in by_slot.values():
            pipeline.execute_command("MSET", *chain.from_iterable(entries.items()))
        pipeline.execute()
    with opened(f"{cluster[0].url}?timeout=120") as store:
        for node in nodes:
            node.config_resetstat()
        held = held_blocks(store, [space, earlier], hashes)
        commands = sum(node.info("commandstats")["cmdstat_touch"]["calls"] for node in nodes)
    for node in nodes:
        node.flushall()
    assert held == [space if i < 400 and i not in holes else None for i in range(512)]
    assert commands < 2 * 512 * 640 / 10


def test_many_promotions_go_in_several_calls(tmp_path):
    stamps = {f"key-{i}": 1 + i for i in range(40_000)}
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        server.client().config_resetstat()
        assert store.promote(stamps) == 40_000
        assert server.client().zcard("hpu_attn:order:1") == 40_000
        assert server.client().info("commandstats")["cmdstat_zadd"]["calls"] == 3


def documented_acl():
    page = (Path(__file__).parents[2] / "docs/kv-pool.md").read_text()
    return re.search(r"ACL SETUSER pool on >PASSWORD (.*)", page)[1].split()


def test_the_documented_acl_is_enough_and_start_up_names_each_command_that_it_lacks(tmp_path):
    rules = documented_acl()
    with RedisServer(tmp_path) as server:
        url = server.url.replace("//", "//pool:hunter2@")

        def allow(rules):
            server.client().execute_command("ACL", "SETUSER", "pool", "reset", "on", ">hunter2")
            server.client().execute_command("ACL", "SETUSER", "pool", *rules)

        allow(rules)
        with opened(url) as store:
            assert store.notices == []
        assert server.client().keys() == []
        for rule in rules[1:]:
            allow([other for other in rules if other != rule])
            name = rule[1:].upper().replace("|", " ")
            if name in ("TOUCH", "MGET"):
                assert f"does not allow {name} on" in refusal(url)
                continue
            with opened(url) as store:
                [notice] = store.notices
                assert f"does not allow {name} on" in notice
                assert store.holds([["hpu_attn:none"]]) == [False]
        allow(["~hpu_attn:*", "+ping", "+touch", "+mget", "+mset"])  # all that the release needed
        with opened(url) as store:
            put(store, {"hpu_attn:key": b"1"})
            assert store.get(["hpu_attn:key"]) == [b"1"]


def test_a_server_that_has_failed_a_snapshot_serves_loads(tmp_path):
    with RedisServer(tmp_path) as server, opened(server.url) as before:
        put(before, {"key": b"1"})
        (tmp_path / "dump.rdb").mkdir()  # The snapshot cannot take its place.
        server.client().config_set("save", "3600 1")
        server.client().bgsave()
        eventually(lambda: server.client().info()["rdb_last_bgsave_status"] == "err")
        with opened(server.url) as store:
            assert "MISCONF" in store.notices[0]
            with pytest.raises(StoreError, match="MISCONF"):
                put(store, {"other": b"2"})
            store.backend.ping()  # So an outage would end.
            assert (store.holds([["key"]]), store.get(["key"])) == ([True], [b"1"])
            server.client().config_set("save", "")
            put(store, {"other": b"2"})


def test_an_entry_above_the_servers_limit_is_no_outage(tmp_path):
    flags = "--proto-max-bulk-len 1mb"
    with RedisServer(tmp_path, flags=flags) as server, opened(server.url) as store:
        for size in (2**20 + 1, 2**24):
            with pytest.raises(StoreError, match=f"of {size} bytes. Raise its proto-max-bulk-len"):
                put(store, {"large": bytes(size)})
        put(store, {"key": b"1"})
        assert store.get(["key", "large"]) == [b"1", None]


def test_a_folder_that_cannot_be_written_is_named_at_the_start(tmp_path):
    error = OSError(errno.EROFS, "Read-only file system")
    with patch("tempfile.TemporaryFile", side_effect=error), opened(tmp_path) as store:
        assert "Read-only file system" in store.notices[0]


def test_lookups_and_loads_go_on_while_a_writer_holds_the_folder(tmp_path):
    with opened(tmp_path) as writer, opened(f"file://{tmp_path}?timeout=1") as store:
        put(writer, {"key": b"1"})
        with (tmp_path / "hpu_attn.tally").open() as tally:
            fcntl.flock(tally, fcntl.LOCK_EX)
            with pytest.raises(StoreDownError):
                put(store, {"other": b"2"})
            assert (store.holds([["key"]]), store.get(["key"])) == ([True], [b"1"])
