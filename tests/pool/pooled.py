"""Engines with a pool, and what their requests cost."""

from tests.engines import counters, greedy
from tests.models import assert_greedy


def pool(url, role="kv_both", **options):
    """An engine's arguments, as a user of --kv-transfer-config would write them."""
    extra = {"url": str(url), **options}
    transfer = {"kv_connector": "PoolConnector", "kv_role": role}
    return {"kv_transfer_config": transfer | {"kv_connector_extra_config": extra}}


def computed(engine, model, prompts, count=4):
    """Checks the tokens against transformers, and returns how many prompt tokens were computed."""
    before = counters(engine)["tokens"]
    assert_greedy(model, prompts, greedy(engine, prompts, count), count)
    return counters(engine)["tokens"] - before - (count - 1) * len(prompts)


def entry_files(folder):
    return sorted(folder.glob("*/*.kv"))


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
