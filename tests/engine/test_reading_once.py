"""Whole steps with shared prefixes, drafts and a block table for each window."""

import random
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch

from hpu_attn.attention.buckets.design import design_buckets
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.shapes import PassShape
from hpu_attn.engine import runner as runner_module
from hpu_attn.engine.forward import PartKey
from hpu_attn.engine.step import NewRequest, Step
from tests.engine.tiny import BLOCK, FULL_LAYERS, GREEDY, MIXED_LAYERS, VOCABULARY, new_runner

PADDED = {
    "VLLM_ENABLE_BUCKETING": "true",
    "VLLM_SKIP_WARMUP": "true",
    "HPU_ATTN_KERNEL": "portable",
    "HPU_ATTN_PROFILE": "gaudi3",
}
WAYS = {
    "exact": {},
    "sliced": PADDED | {"VLLM_CONTIGUOUS_PA": "true", "VLLM_DEFRAG_THRESHOLD": "1"},
    "gathered": PADDED | {"VLLM_CONTIGUOUS_PA": "false"},
}
MODELS = {
    "full": (FULL_LAYERS, [["wide", "narrow"]]),
    "one table": (MIXED_LAYERS, [[*MIXED_LAYERS]]),
    "a table each": (MIXED_LAYERS, [["a", "c"], ["b"], ["d"]]),
    "chunks": ({"chunked": (4, 2, 19), "b": (4, 2, None)}, [["chunked"], ["b"]]),
    "short chunks": ({"chunked": (4, 2, 3)}, [["chunked"]]),
    "only windows": ({name: MIXED_LAYERS[name] for name in "ad"}, [["a"], ["d"]]),
}
SEQUENCES, BLOCKS = 16, 480


def windows_of(layers, tables):
    """A table has a window if all its layers have the same."""
    by_table = [{layers[name][2] for name in table} for table in tables]
    return [windows.pop() if len(windows) == 1 else None for windows in by_table]


class Session:
    """Schedules by hand. Like vLLM, it frees the blocks that leave a table's window, in silence."""

    def __init__(self, runner, model, layers, tables, seed=0):
        self.runner, self._model, self._random = runner, model, random.Random(seed)
        self._windows = windows_of(layers, tables)
        self.tokens, self.tables, self.computed = {}, {}, {}
        self._new = []

    def add(self, id, tokens, like=None, cached=0):
        """Its first `cached` tokens are in the blocks of the request `like`."""
        shared = [
            table[: cached // BLOCK] for table in self.tables.get(like, [[]] * len(self._windows))
        ]
        self.tokens[id], self.tables[id], self.computed[id] = list(tokens), shared, cached
        self._new.append(id)

    def step(self, ids, drafts=0):
        """Checks each token against the oracle. All drafts but the last are right."""
        starts = np.array([self.computed[id] for id in ids])
        guesses = {id: self._continuation(id, drafts + 1) for id in ids}
        own = {
            id: [*x[: drafts - 1], (x[drafts - 1] + 1) % VOCABULARY]
            for id, x in guesses.items()
            if drafts
        }
        counts = np.array([len(self.tokens[id]) + drafts for id in ids]) - starts
        added = {
            id: self._allocate(id, stop) for id, stop in zip(ids, starts + counts, strict=True)
        }
        new, self._new = self._new, []
        step = Step(
            ids,
            starts,
            counts,
            new={id: NewRequest(GREEDY, len(self.tokens[id])) for id in new},
            block_tables={id: self.tables[id] for id in new},
            histories={id: self.tokens[id] for id in new},
            added_blocks={id: x for id, x in added.items() if x[0] and id not in new},
            drafts=own,
        )
        self.runner.prepare(step)
        self.runner.forward()
        for id, tokens in zip(ids, self.runner.sample()().tokens, strict=True):
            assert tokens == guesses[id][: max(drafts, 1)]
            self.tokens[id] += tokens
            self.computed[id] = len(self.tokens[id]) - 1

    def finish(self):
        self.runner.prepare(Step([], np.zeros(0, int), np.zeros(0, int), finished=[*self.tokens]))

    def _continuation(self, id, count):
        tokens = list(self.tokens[id])
        for _ in range(count):
            tokens.append(int(self._model.expected_logprobs(tokens)[-1].argmax()))
        return tokens[-count:]

    def _allocate(self, id, length):
        for table, window in zip(self.tables[id], self._windows, strict=True):
            left = max(0, self.computed[id] - window + 1) // BLOCK if window else 0
            table[:left] = [0] * left
        held = {block for tables in self.tables.values() for table in tables for block in table}
        count = max(0, -(-length // BLOCK) - len(self.tables[id][0]))
        free = iter(
            self._random.sample(sorted({*range(1, BLOCKS)} - held), count * len(self._windows))
        )
        added = [[next(free) for _ in range(count)] for _ in self._windows]
        self.tables[id] = [a + b for a, b in zip(self.tables[id], added, strict=True)]
        return added


@cache
def runner_for(way, model, drafts=0):
    (layers, tables), limits = MODELS[model], Limits(SEQUENCES, 56, 256, BLOCKS, BLOCK, 1 + drafts)
    return *new_runner(WAYS[way], limits, layers=layers, tables=tables), layers, tables


def counted(runner, action):
    before = runner.report()["counters"]
    action()
    return {name: count - before[name] for name, count in runner.report()["counters"].items()}


def forked(session, generator, count=SEQUENCES - 1, prefix=32):
    """One request computes a prefix, and the others then find it in the cache."""
    common = generator.choices(range(VOCABULARY), k=prefix)
    session.add("first", common)
    session.step(["first"])
    for i in range(count):
        own = generator.choices(range(VOCABULARY), k=generator.randint(2, 6))
        session.add(str(i), common + own, "first", prefix)
    return [str(i) for i in range(count)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("drafts", [0, 2])
def test_tokens_are_right(way, model, drafts):
    seed = len(way + model) + drafts
    session = Session(*runner_for(way, model, drafts), seed)
    ids = forked(session, random.Random(seed), count=9)
    session.step([*ids, "first"])
    for count in (0, drafts, 0, drafts, 0):
        session.step(ids, count)
    session.finish()
    if session.runner.buckets:
        passes = session.runner.passes
        warmed = {graph.key for graph in passes.decode_graphs() + passes.mixed_graphs()}
        served = {x for x in session.runner._graphs._ready if isinstance(x, PassShape | PartKey)}
        assert served
        assert served <= warmed


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", ["full", "a table each"])
def test_prompts_share_a_pass_and_a_bucket_with_room_then_reads_their_prefix_once(way, model):
    def with_room_for_the_prefix(*arguments):
        sliced = 72 if way == "sliced" else 0
        decode = DecodeShape(SEQUENCES, sliced, gathered=48, shared=8)
        return design_buckets(*arguments)._replace(decode=[decode])

    with patch.object(runner_module, "design_buckets", with_room_for_the_prefix):
        session = Session(*runner_for.__wrapped__(way, model))
    ids = forked(session, random.Random(0))
    assert counted(session.runner, lambda: session.step(ids))["forward_passes"] == 1
    for _ in range(3):
        counts = counted(session.runner, lambda: session.step(ids))
        assert (counts["forward_passes"], counts["blocks_shared"]) == (1, 8)
        assert counts["blocks_read"] < counts["blocks_in_use"]
    session.finish()


@pytest.mark.parametrize("model", ["full", "chunks"])
def test_without_buckets_the_model_computes_no_padding_of_ragged_rows(model, monkeypatch):
    session, seen = Session(*runner_for("exact", model)), []
    ids, forward = forked(session, random.Random(0), prefix=44), session._model.forward
    layer = session._model.layers["b" if model == "chunks" else "wide"]

    def watched(token_ids, *others):
        assert layer.entry.read().padding is not None
        seen.append(len(token_ids))
        return forward(token_ids, *others)

    monkeypatch.setattr(session._model, "forward", watched)
    counts = counted(session.runner, lambda: session.step(ids))
    session.finish()
    assert seen == [counts["tokens"]]


def test_layers_of_different_tables_share_their_caches():
    caches = runner_for("exact", "a table each")[0].caches.by_layer
    assert caches["a"] is caches["b"] is caches["d"] is not caches["c"]


@pytest.mark.parametrize("model", ["one table", "a table each"])
def test_a_windowed_layer_reads_only_its_window_beside_a_full_one(model, monkeypatch):
    session, read = Session(*runner_for("exact", model)), {}
    session.add("0", range(39))
    session.step(["0"])
    for name, layer in session._model.layers.items():

        def attend(*qkv, name=name, layer=layer, attend=layer.attend):
            read[name] = layer.entry.read().parts[0].shape.gathered
            return attend(*qkv)

        monkeypatch.setattr(layer, "attend", attend)
    session.step(["0"])
    session.finish()
    assert [read[name] for name in "acd"] == [2, 2, 3]  # positions 35 to 39, and 31 to 39


def test_the_full_layers_span_stays_below_1_5_times_their_blocks_beside_other_tables():
    session = Session(*runner_for("sliced", "a table each"))
    for i in range(4):
        session.add(str(i), torch.arange(i, i + 30).tolist())
    for _ in range(8):
        session.step([*session.tokens])
    full = [block for tables in session.tables.values() for block in tables[1]]
    assert session.runner.caches.physical[full].max() < 1.5 * len(full)
    session.finish()
