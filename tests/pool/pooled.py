"""Stores and engines with a pool, and what their requests cost."""

import hashlib
from concurrent.futures import wait
from contextlib import closing

from hpu_attn.config.settings import Precision
from hpu_attn.pool.address import parse_address
from hpu_attn.pool.connection import connect
from hpu_attn.pool.keys import KeySpace, block_hashes, first_parent
from hpu_attn.pool.lookup import held_blocks, hit_tokens
from hpu_attn.pool.stamps import Clock
from tests.engines import counters, greedy
from tests.models import assert_greedy

SPACE = KeySpace("model", "float32", "float32", 1, 1, 1, (1,), False)


def opened(url):
    return closing(connect(parse_address(str(url))))


def put(store, entries):
    """As one prefix, used now."""
    stamp = Clock().draw(len(entries))
    return store.put(entries, {key: stamp - i for i, key in enumerate(entries)})


def put_without_an_index(folder, entries):
    """As in a folder that the first release has filled: with a tally, and no index or label."""
    tally = folder / "hpu_attn.tally"
    used = int(tally.read_text()) if tally.exists() else 0
    for key, data in entries.items():
        name = hashlib.sha256(key.encode()).hexdigest()
        (folder / name[:2]).mkdir(exist_ok=True)
        (folder / name[:2] / f"{name}.kv").write_bytes(data)
    tally.write_text(f"{used + sum(map(len, entries.values())):020d}")


def keys_of(prompt):
    """Each token is a block."""
    return [SPACE.keys_of_block(x)[0] for x in block_hashes(first_parent(None), prompt, 1)]


class Client:
    """Uses a store as an engine does: it looks up, promotes, and saves the rest in chunks."""

    def __init__(self, store, entry_bytes, chunk=4):
        self._store, self._entry, self._chunk = store, bytes(entry_bytes), chunk
        self._clock, self.evicted = Clock(), 0

    def held(self, prompt):
        return held_blocks(self._store, [SPACE], [*block_hashes(first_parent(None), prompt, 1)])

    def hits(self, prompt):
        return hit_tokens(self.held(prompt), 1, len(prompt) + 1)

    def request(self, prompt):
        held, stamp = self.held(prompt), self._clock.draw(len(prompt))
        stamps = {key: stamp - i for i, key in enumerate(keys_of(prompt))}
        found = {key: stamps[key] for key, space in zip(stamps, held, strict=True) if space}
        self._clock.highest_in_store = self._store.promote(found)
        missing = [key for key in stamps if key not in found]
        for i in range(0, len(missing), self._chunk):
            chunk = {key: stamps[key] for key in missing[i : i + self._chunk]}
            self.evicted += self._store.put(dict.fromkeys(chunk, self._entry), chunk)

    def kept_and_hitting(self, prompts):
        """How many distinct blocks are in the store, and how many of those a prompt would load."""
        pairs = (zip(keys_of(x), self.held(x), strict=True) for x in prompts)
        kept = {key for own in pairs for key, space in own if space}
        return len(kept), len({key for x in prompts for key in keys_of(x)[: self.hits(x)]})


def pool(url, role="kv_both", **options):
    """An engine's arguments, as a user of --kv-transfer-config would write them."""
    extra = {"url": str(url), **options}
    transfer = {"kv_connector": "PoolConnector", "kv_role": role}
    return {"kv_transfer_config": transfer | {"kv_connector_extra_config": extra}}


def spaces_of(config, **loaded):
    """The key spaces of an engine with this configuration, without a load of its weights."""
    from hpu_attn.vllm_plugin.connector.checkpoint import PinnedCheckpoint
    from hpu_attn.vllm_plugin.connector.identity import key_spaces
    from hpu_attn.vllm_plugin.connector.messages import Loaded, StageLayers

    usual = {"foreign_code": frozenset(), "precision": Precision.EXACT, "kv_scales": {}}
    usual["layers"] = StageLayers(config.model_config.get_total_num_hidden_layers(), 0, ())
    rank = Loaded(PinnedCheckpoint(config).identify(), **usual | loaded)
    return key_spaces(config, False, [rank])


def computed(engine, model, prompts, count=4):
    """Checks the tokens against transformers, and returns how many prompt tokens were computed."""
    before = counters(engine)["tokens"]
    assert_greedy(model, prompts, greedy(engine, prompts, count), count)
    return counters(engine)["tokens"] - before - (count - 1) * len(prompts)


def await_lookups(engine):
    """While others run, no step waits for a lookup. This makes a test's order of events certain."""
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    wait([sequence.lookup for sequence in scheduler.connector.scheduler_half._asking])


def entry_files(folder):
    return sorted(folder.glob("*/*.kv"))


def flip_last_byte(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
