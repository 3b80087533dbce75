"""The pool follows its Redis when servers swap roles, die or are replaced."""

import gc
from contextlib import ExitStack, suppress
from unittest.mock import patch

import pytest
import redis

from hpu_attn.pool.store import StoreDownError, StoreError
from tests.pool.pooled import opened, put
from tests.redis_server import Endpoint, RedisServer, eventually, redis_cluster

ENTRIES = {f"key-{i}": bytes([i]) for i in range(30)}  # Some lie on each node.


def saves_and_loads(store):
    with suppress(StoreError):
        put(store, ENTRIES)
        return store.get([*ENTRIES]) == [*ENTRIES.values()]


def test_saves_follow_a_primary_and_a_replica_that_swap(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with (
        RedisServer(tmp_path / "a") as first,
        RedisServer(tmp_path / "b") as second,
        Endpoint(first) as endpoint,
        opened(endpoint.url) as store,
    ):
        put(store, {"before": b"1"})
        first.client().replicaof("127.0.0.1", second.port)
        endpoint.server = second
        put(store, {"after": b"2"})
        assert second.client().get("after") == b"2"
        # This time the endpoint moves only after a save has met the replica.
        first.client().replicaof("NO", "ONE")
        second.client().replicaof("127.0.0.1", first.port)
        with pytest.raises(StoreError, match="read only"):
            put(store, {"lost": b"3"})
        endpoint.server = first
        eventually(lambda: saves_and_loads(store))


def test_a_cluster_whose_nodes_are_all_replaced_is_found_again(tmp_path):
    with (
        redis_cluster(tmp_path / "old", 2) as old,
        redis_cluster(tmp_path / "new", 2) as new,
        Endpoint(old[0]) as endpoint,
        opened(endpoint.url) as store,
    ):
        assert saves_and_loads(store)
        store.backend._client.redis.nodes_manager.initialize()  # as after any slot that moved
        endpoint.server = new[0]
        for server in old:
            server.kill()
        eventually(lambda: saves_and_loads(store))
        assert all(server.client().keys("key-*") for server in new)


def test_an_outage_lasts_as_long_as_any_node_is_dead(tmp_path):
    # The others do not give the node up meanwhile, and so go on answering for their own slots.
    flags = "--cluster-node-timeout 600000"
    with redis_cluster(tmp_path, flags=flags) as servers, opened(servers[0].url) as store:
        for server in servers:
            assert saves_and_loads(store)
            server.kill()
            with patch.object(store.backend, "ping", wraps=store.backend.ping) as ping:
                with pytest.raises(StoreDownError):
                    store.holds([[*ENTRIES]])
                eventually(lambda: ping.call_count >= 3, patience=30)
            with patch.object(store.backend, "holds") as holds, pytest.raises(StoreDownError):
                store.holds([[*ENTRIES]])
            holds.assert_not_called()
            server.start()
            eventually(lambda: saves_and_loads(store))


@pytest.mark.parametrize("is_cluster", [False, True])
def test_a_call_outlives_a_reconnection_by_another_thread(tmp_path, is_cluster):
    read_response = redis.connection.Connection.read_response
    pending = []

    def reconnect_and_read(*args, **kwargs):
        while pending:
            pending.pop().ping()  # as the probe does that follows an outage
            gc.collect()
        return read_response(*args, **kwargs)

    with ExitStack() as stack:
        if is_cluster:
            server, *_ = stack.enter_context(redis_cluster(tmp_path))
        else:
            server = stack.enter_context(RedisServer(tmp_path))
        store = stack.enter_context(opened(server.url))
        put(store, ENTRIES)
        pending.append(store.backend)
        with patch.object(redis.connection.Connection, "read_response", reconnect_and_read):
            assert store.get([*ENTRIES]) == [*ENTRIES.values()]
    assert not pending
