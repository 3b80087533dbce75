"""Whatever happens to the store, requests get the right tokens and the log one warning."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest

from hpu_attn.cli.main import main
from hpu_attn.pool.connection import Connection
from hpu_attn.pool.folder_access import Access
from tests.engines import greedy
from tests.models import random_prompts
from tests.pool.pooled import computed, entry_files, flip_last_byte, pool
from tests.redis_server import RedisServer, eventually

LONG, OTHER = random_prompts([99, 99])


def our_warnings(caplog):
    return [record.message for record in caplog.records if record.name.startswith("hpu_attn")]


def before_the_next(call, action):
    """Runs `action` just before the next such call to the store, so in mid-request."""
    original, actions = getattr(Connection, call), [action]

    def preceded(*arguments):
        while actions:
            actions.pop()()
        return original(*arguments)

    return patch.object(Connection, call, preceded)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_last_byte, "fails its checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:10]), "is truncated"),
        (Path.unlink, "was evicted"),
    ],
    ids=["corrupt", "truncated", "evicted"],
)
def test_bad_entries_are_computed_again_and_replaced(
    engine, tiny_model, tmp_path, caplog, damage, cause
):
    model = tiny_model()
    with engine(model, **pool(tmp_path)) as running:
        computed(running, model, [LONG[:17]])
        sound = set(entry_files(tmp_path))
        computed(running, model, [LONG])
        assert running.llm.reset_prefix_cache()
        later = set(entry_files(tmp_path)) - sound
        # They arrive together and share the bad blocks, which take several chunks to compute.
        prompts = [LONG, [*LONG, 5], [*LONG[:60], *OTHER[:30]]]
        with before_the_next("get", lambda: [damage(file) for file in later]):
            assert computed(running, model, prompts) >= 99 - 16 + 30
        assert running.pool_counters()["entry_errors"] > 0
        assert running.llm.reset_prefix_cache()
        assert computed(running, model, [LONG]) == 3
    [warning] = our_warnings(caplog)
    assert cause in warning


def test_an_aborted_request_leaves_no_failed_block_in_the_cache(engine, tiny_model, tmp_path):
    from vllm import SamplingParams

    model = tiny_model()
    with engine(model, **pool(tmp_path)) as running:
        computed(running, model, [LONG])
        for file in entry_files(tmp_path):
            flip_last_byte(file)
        assert running.llm.reset_prefix_cache()
        core = running.llm.llm_engine
        id = core.add_request("aborted", {"prompt_token_ids": LONG}, SamplingParams())
        core.step()
        core.abort_request([id], internal=True)
        assert computed(running, model, [LONG]) == 99
        assert running.pool_counters()["entry_errors"] == 2


def test_a_failed_forward_pass_saves_nothing(engine, tiny_model, tmp_path):
    from hpu_attn.engine.forward import Forward

    with (
        engine(tiny_model(), **pool(tmp_path)) as running,
        patch.object(Forward, "_run", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        greedy(running, [LONG], 1)
    assert not entry_files(tmp_path)


def test_a_full_disk_stops_saves_but_not_loads(engine, tiny_model, tmp_path, caplog):
    def open_on_a_full_disk(access, path, flags):
        Path(path).touch()
        return os.open("/dev/full" if ".kv" in str(path) else path, flags)

    model = tiny_model()
    with engine(model, enable_prefix_caching=False, **pool(tmp_path)) as running:
        computed(running, model, [LONG])
        with patch.object(Access, "open", open_on_a_full_disk):
            assert computed(running, model, [OTHER]) == 99
            assert computed(running, model, [LONG]) == 3
        assert len([*tmp_path.glob("*/*")]) == 12
        assert [computed(running, model, [OTHER]) for _ in range(2)] == [99, 3]
    [warning] = our_warnings(caplog)
    assert "No space left on device" in warning


@pytest.mark.parametrize("call", ["holds", "get", "put"])
@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("stall", "resume")])
def test_a_store_that_fails_in_mid_request_costs_only_computation(
    engine, tiny_model, tmp_path, caplog, call, fail, recover
):
    model = tiny_model()
    with (
        RedisServer(tmp_path) as server,
        engine(model, enable_prefix_caching=False, **pool(f"{server.url}?timeout=1")) as running,
    ):
        computed(running, model, [LONG[:41]])
        with before_the_next(call, getattr(server, fail)):
            assert computed(running, model, [LONG]) == (99 - 40 if call == "put" else 99)
        assert computed(running, model, [LONG, OTHER]) == 2 * 99
        assert running.pool_counters()["store_errors"] > 1
        getattr(server, recover)()
        eventually(lambda: computed(running, model, [LONG]) == 3)
    [warning] = our_warnings(caplog)
    assert server.url in warning


def test_a_reset_of_the_pool_is_refused_with_the_way_to_do_it(engine, tiny_model, tmp_path, caplog):
    model = tiny_model()
    with engine(model, **pool(tmp_path)) as running:
        computed(running, model, [LONG])
        assert not running.llm.reset_prefix_cache(reset_connector=True)
        assert computed(running, model, [LONG]) == 3
    [warning] = our_warnings(caplog)
    assert f"hpu-attn pool purge URL --model {model}`" in warning
    assert main(["pool", "purge", str(tmp_path), "--model", model]) == 0
    assert not entry_files(tmp_path)
