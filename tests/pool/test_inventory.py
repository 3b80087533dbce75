"""`hpu-attn pool`, on each kind of store."""

import json
from dataclasses import replace

import pytest
import torch

from hpu_attn.cli.main import main
from hpu_attn.pool.directory import DirectoryStore
from hpu_attn.pool.entry import encode
from hpu_attn.pool.labels import Label, label_of, read_label
from tests.pool.pooled import SPACE, opened, put
from tests.redis_server import RedisServer, redis_cluster

BLOCK = torch.ones(1, 2, 1, 1, 2)
WIDE, OTHER, UNNAMED = (
    replace(SPACE, **x) for x in ({"block_size": 2}, {"model": "b"}, {"model": "c"})
)
NAMES = {SPACE: "owner/a", WIDE: "owner/a", OTHER: "b\x1b[2J"}
COUNTS = {SPACE: 300, WIDE: 3, OTHER: 5, UNNAMED: 2}


def key(space, number):
    return space.keys_of_block(f"{number:064x}")[0]


@pytest.fixture(params=["folder", "redis", "cluster"])
def url(request, tmp_path):
    if request.param == "folder":
        yield str(tmp_path)
    elif request.param == "redis":
        with RedisServer(tmp_path) as server:
            server.client().lpush("hpu_attn:not an entry", "1")
            yield server.url
    else:
        with redis_cluster(tmp_path, 2) as servers:
            yield servers[0].url


def test_show_verify_and_purge(url, capsys):
    def run(*arguments, status=0):
        assert main(["pool", *arguments, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    def by_space(result, name):
        return {space["space"]: space[name] for space in result["spaces"] if space[name]}

    keys = [key(space, i) for space, count in COUNTS.items() for i in range(count)]
    entries = {key: encode(key, BLOCK) for key in keys}
    with opened(url) as store:
        put(store, entries)
        store.label({space.name: label_of(space, name) for space, name in NAMES.items()})
        shown = run(url)
        assert (shown["entries"], shown["bytes"]) == (310, sum(map(len, entries.values())))
        assert by_space(shown, "entries") == {space.name: n for space, n in COUNTS.items()}
        assert by_space(shown, "model") == {space.name: name for space, name in NAMES.items()}
        assert main(["pool", "show", url]) == 0
        text, progress = capsys.readouterr()
        assert "owner/a" in text
        assert "\x1b" not in text
        assert "entries" in progress
        assert run("verify", url)["damaged"] == 0

        later = entries[keys[4]][:8] + b"\3" + entries[keys[4]][9:]
        damaged = [entries[keys[0]][:-1], b"", entries[keys[9]], encode(keys[3], BLOCK / 0)]
        put(store, dict(zip(keys, [*damaged, later], strict=False)))
        result = run("verify", url, status=1)
        assert (result["damaged"], result["later_format"], result["removed"]) == (4, 1, 0)
        assert len({cause for space in result["spaces"] for cause in space["faults"]}) == 4
        assert run("verify", url, "--remove")["removed"] == 4
        assert store.get(keys[:5]) == [None] * 4 + [later]

        assert main(["pool", "purge", url, "--model", "owner"]) == 2
        assert "'owner/a'" in capsys.readouterr().err
        purged = run("purge", url, "--model", "owner/a")
        assert by_space(purged, "removed") == {SPACE.name: 296, WIDE.name: 3}
        assert run("purge", url, "--model", UNNAMED.name)["removed"] == 2
        assert by_space(run(url), "entries") == {OTHER.name: 5}
        assert [*store.backend.labels()] == [OTHER.name]
        if isinstance(store.backend, DirectoryStore):
            assert store.usage().size_bytes == run(url)["bytes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "{}/none"], "does not exist"),
        (["verify"], "needs the pool's URL"),
        (["redis://:hunter2@127.0.0.1:1", "show"], "only show, verify or purge"),
        (["purge", "{}"], "purge needs --model"),
        (["verify", "{}", "--model", "a"], "do not take it"),
        (["show", "{}", "--remove"], "goes with verify"),
        (["purge", "{}", "--model", ""], "holds no model"),
    ],
)
def test_a_mistake_changes_nothing(tmp_path, capsys, arguments, message):
    assert main(["pool", *(x.format(tmp_path) for x in arguments)]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "hunter2" not in error
    assert not [*tmp_path.iterdir()]


def test_a_label_of_format_1_is_read_and_any_other_is_no_label():
    stored = (
        b'{"model": "owner/a", "dtype": "float32", "cache_dtype": "float32", "block_size": 1, '
        b'"kv_heads": 1, "tp_size": 1, "stage_layers": [1], "layerwise": false, "format": 1}'
    )
    assert label_of(SPACE, "owner/a") == stored
    assert read_label(stored) == Label(1, "owner/a", "float32", "float32", 1, 1, (1,), False)
    empty = stored.replace(b"1}", b'1, "is_empty": true}')
    assert label_of(SPACE, "owner/a", is_empty=True) == empty
    assert read_label(empty).is_empty
    for other in (stored.replace(b"1}", b"2}"), stored[:-1], b"[]", b"\xff", b""):
        assert read_label(other) is None
