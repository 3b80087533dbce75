import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from unittest.mock import patch

import pytest
import redis

from hpu_attn.errors import InputError
from hpu_attn.pool.address import parse_address
from hpu_attn.pool.connection import connect
from hpu_attn.pool.directory import DirectoryStore
from hpu_attn.pool.keys import KeySpace
from hpu_attn.pool.lookup import held_blocks
from hpu_attn.pool.store import StoreDownError, StoreError
from tests.pool.pooled import entry_files
from tests.redis_server import RedisServer, eventually, free_port


def opened(url):
    return closing(connect(parse_address(str(url))))


def answers(store):
    with suppress(StoreDownError):
        return store.holds([["key"]])


@pytest.fixture(params=["folder", "redis", "password", "tls"])
def url(request, tmp_path):
    if request.param == "folder":
        yield tmp_path / "pool"
        return
    password = None if request.param == "redis" else "hunter/2@"
    with RedisServer(tmp_path, password, tls=request.param == "tls") as server:
        url = server.url.replace("//", "//:hunter%2F2%40@") if password else server.url
        yield f"{url}/1?ssl_ca_certs={server.certificate}" if server.certificate else url


def test_another_client_reads_what_was_put(url):
    entries = {"a": b"1", "../../b": bytearray(range(256)) * 9000, "é\r\n*": b""}
    with opened(url) as writer, opened(url) as reader:
        writer.put(entries)
        assert reader.get([*entries, "c"]) == [*entries.values(), None]
        assert reader.holds([[*entries], ["a", "c"], ["c"], ["a"]]) == [True, False, False, True]


def test_two_writers_of_one_key_never_show_a_mixture(url):
    values = [bytes([i]) * (2**18 + i) for i in range(2)]

    def write_and_read(value):
        with opened(url) as store:
            return all(
                store.put({"key": value}) or store.get(["key"])[0] in values for _ in range(30)
            )

    with ThreadPoolExecutor() as threads:
        assert all(threads.map(write_and_read, values))


def test_a_lookup_over_all_ranks_and_layers_is_one_round_trip(tmp_path):
    space = KeySpace("model", "float32", "float32", 4, 4, 4, (2, 2, 2, 2), True)
    hashes = [f"{i:064x}" for i in range(64)]
    send = redis.Connection.send_packed_command
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        store.put({key: b"1" for hash in hashes[:50] for key in space.keys_of_block(hash)})
        with patch.object(redis.Connection, "send_packed_command", autospec=True) as sends:
            sends.side_effect = send
            assert held_blocks(store, space, hashes) == [True] * 50 + [False] * 14
    assert sends.call_count == 1


def test_a_folder_evicts_the_least_recently_used_and_nothing_foreign(tmp_path):
    stores = [DirectoryStore(tmp_path, 1000) for _ in range(2)]
    for i in range(10):
        stores[i % 2].put({str(i): bytes(100)})
        os.utime(stores[0].path_of(str(i)), (i, i))
    first = stores[0].path_of("0")
    foreign, abandoned, in_progress = (
        first.with_name(name)
        for name in ("notes.kv", f"{first.name}.{'0' * 32}", f"{first.name}.{'1' * 32}")
    )
    for file in (foreign, abandoned, in_progress):
        file.write_bytes(bytes(500))
    os.utime(foreign, (0, 0))
    os.utime(abandoned, (0, 0))
    assert stores[0].holds([["0"]]) == [True]
    stores[1].put({"10": bytes(100)})
    assert [i for i in range(11) if stores[0].get([str(i)]) == [None]] == [1, 2]
    assert [file.exists() for file in (foreign, abandoned, in_progress)] == [True, False, True]


def test_the_cap_holds_with_many_writers_and_a_damaged_tally(tmp_path):
    def fill(writer):
        store = DirectoryStore(tmp_path, 5000)
        for i in range(60):
            store.put({f"{writer}-{i}": bytes(100)})

    with ThreadPoolExecutor() as threads:
        [*threads.map(fill, range(4))]
    assert 45 <= len(entry_files(tmp_path)) <= 50
    (tmp_path / "hpu_attn.tally").write_text("damaged")
    DirectoryStore(tmp_path, 5000).put({"large": bytes(1000)})
    assert sum(file.stat().st_size for file in entry_files(tmp_path)) <= 5000
    with pytest.raises(StoreError, match="5001 bytes is above max_size"):
        DirectoryStore(tmp_path, 5000).put({"small": b"1", "larger": bytes(5001)})
    assert sorted(tmp_path.glob("*/*")) == entry_files(tmp_path)


def test_a_new_folder_is_private_and_comes_back_when_removed(tmp_path):
    with opened(tmp_path / "pool") as store:
        assert (tmp_path / "pool").stat().st_mode & 0o777 == 0o700
        (tmp_path / "pool").rmdir()
        assert store.holds([["key"]]) == [False]
        store.put({"key": b"1"})
        assert store.get(["key"]) == [b"1"]


def test_a_full_server_refuses_writes_and_still_reads(tmp_path):
    with RedisServer(tmp_path) as server, opened(server.url) as store:
        store.put({"key": b"1"})
        server.client().config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            store.put({"other": b"2"})
        assert store.get(["key"]) == [b"1"]


@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("stall", "resume")])
def test_an_outage_is_met_once_and_ends_by_itself(tmp_path, fail, recover):
    with RedisServer(tmp_path) as server, opened(f"{server.url}?timeout=0.5") as store:
        getattr(server, fail)()
        with pytest.raises(StoreDownError):
            store.get(["key"])
        with patch.object(redis.Redis, "mget") as mget, pytest.raises(StoreDownError):
            store.get(["key"])
        mget.assert_not_called()
        getattr(server, recover)()
        eventually(lambda: answers(store))
        store.put({"key": b"1"})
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
