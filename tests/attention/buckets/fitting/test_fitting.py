"""Buckets fitted to traffic: samples, descriptions, the fit, and its file."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_attn.attention.buckets.design import as_listed, design_buckets, target_of
from hpu_attn.attention.buckets.fitting import description, fit
from hpu_attn.attention.buckets.fitting.description import Description, Range
from hpu_attn.attention.buckets.fitting.needs import Needs
from hpu_attn.attention.buckets.fitting.replay import replay
from hpu_attn.attention.buckets.fitting.samples import Sample, Step, Traffic, thinned
from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.buckets.listed import Listed
from hpu_attn.attention.buckets.target import Target
from hpu_attn.attention.planning.batch import Chunks
from hpu_attn.attention.planning.decode import DecodeShape
from hpu_attn.attention.planning.planner import Planner
from hpu_attn.attention.planning.prefill import PrefillShape
from hpu_attn.attention.planning.shapes import Buckets, PassShape
from hpu_attn.attention.planning.tables import read_batch
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from tests.attention.planning.steps import (
    assert_every_step_is_one_warmed_pass,
    few_samples,
    limits,
    llama_time,
    scheduled_step,
)

REFERENCE = Limits(128, 8192, 8192, 4096, 128)
TARGET = Target(REFERENCE, llama_time())
CHAT = Description(Range(24, 40), Range(50, 600), Range(50, 300), Range(1500, 1500), prefixes=2)
FIXTURE = Path(__file__).parents[3] / "fixtures/buckets_format_1.json"
WINDOWS = st.none() | st.integers(1, 99)
PATHS = st.sampled_from([True, False, None])


@settings(max_examples=30)
@given(limits(), limits(), PATHS, WINDOWS, st.integers(2, 24), st.integers(4, 40))
def test_fitted_buckets_keep_their_budget_and_cover_every_step(
    limits, other, forced, window, decode_graphs, prompt_graphs
):
    random = np.random.default_rng(0)
    flags = Settings(contiguous=forced)
    # They are another server's steps.
    steps = [Step.of(1, *scheduled_step(other, random, window)) for _ in range(6)]
    target = target_of(limits, flags, llama_time(limits.block_size))
    with few_samples():
        traffic = Traffic.of_steps(steps, window)
        fitted = fit.fit_to(traffic, target).buckets(decode_graphs, prompt_graphs)
    text = Listed(limits.block_size, fitted).text()
    buckets = as_listed(target, flags, Listed.parse(text.encode()))
    assert buckets.decode_graphs <= decode_graphs
    assert buckets.prompt_graphs <= prompt_graphs
    assert [set(shapes) for shapes in buckets] == [set(shapes) for shapes in fitted]
    assert_every_step_is_one_warmed_pass(buckets, limits, forced, window)
    assert all(
        cost.padded_tokens >= cost.tokens for cost in replay(traffic, buckets, target).values()
    )


SIZES, BLOCKS = st.integers(1, 50), st.sampled_from([0, 0, 1, 7, 500])


@given(limits(), PATHS, WINDOWS, st.data())
def test_any_file_is_completed_to_cover_every_step(limits, forced, window, data):
    queries = st.integers(1, limits.tokens_per_decode)
    decodes = st.builds(DecodeShape, SIZES, BLOCKS, BLOCKS, queries, BLOCKS)
    prompts = st.one_of(
        st.builds(PrefillShape, SIZES, SIZES, BLOCKS, st.just(False)),
        st.builds(PrefillShape, st.just(1), SIZES, BLOCKS, st.just(True)),
        st.builds(DecodeShape, SIZES, st.just(0), SIZES, SIZES),
        st.builds(DecodeShape, SIZES, st.just(0), st.just(0), st.just(1), SIZES),
    )
    decodes = decodes.filter(lambda shape: shape.entries and forced in (None, bool(shape.sliced)))
    parts = st.tuples(decodes, prompts.filter(lambda shape: not getattr(shape, "gathered", 0)))
    given = Buckets(
        decode=data.draw(st.lists(decodes, max_size=6)),
        mixed=data.draw(st.lists(st.builds(PassShape, SIZES, parts), max_size=4)),
        cut=data.draw(st.lists(st.builds(PassShape, SIZES, st.just(())), max_size=2)),
        decode_parts=data.draw(st.lists(decodes, max_size=2)),
        prompt_parts=data.draw(st.lists(prompts, max_size=4)),
    )
    flags = Settings(contiguous=forced, prompt_graphs=14)
    target = target_of(limits, flags, llama_time(limits.block_size))
    buckets = as_listed(target, flags, Listed(limits.block_size, given))
    assert_every_step_is_one_warmed_pass(buckets, limits, forced, window)


def readers_of_each_block(batch):
    chunks, readers = Chunks.of(batch, np.arange(len(batch.seq_lens))), {}
    owners = chunks.sequences.repeat(chunks.block_counts(batch))
    for owner, block in zip(owners.tolist(), chunks.blocks(batch).tolist(), strict=True):
        readers.setdefault(block, []).append(owner)
    return sorted(readers.values())


@given(st.integers(0, 999), st.sampled_from([None, 10]), st.floats(0, 9))
def test_a_sample_keeps_who_shares_what_in_any_forest_of_prefixes(seed, window, holes):
    random, tables = np.random.default_rng(seed), [[]]
    free = iter(random.permutation(300).tolist())
    for _ in range(9):
        parent = tables[random.integers(len(tables))][:-1][: random.integers(9)]
        own = 6 - len(parent) if window else random.integers(1, 4)  # A window sees them all alike.
        tables.append(parent + [next(free) for _ in range(own)])
    lengths = [4 * len(table) - 1 for table in tables[1:]]
    batch = read_batch(tables[1:], lengths, None, 300, 4, window)
    rebuilt = Sample.of(1, batch, np.arange(9)).batch(Limits(9, 99, 99, 300, 4), window, holes)
    assert readers_of_each_block(rebuilt) == readers_of_each_block(batch)
    assert rebuilt.seq_lens.tolist() == lengths
    assert rebuilt.blocks.max() + 1 == min(int(len(set(batch.blocks)) * (1 + holes)), 300)


@given(limits(), st.integers(0, 999))
def test_the_needs_of_a_sample_are_those_of_its_block_tables(limits, seed):
    batch, _ = scheduled_step(limits, np.random.default_rng(seed), None)
    sample = Sample.of(1, batch, np.arange(len(batch.seq_lens)))
    needs = Needs.of([Sample.empty(), sample], limits.block_size, None)
    readers = np.array([len(readers) for readers in readers_of_each_block(batch)])
    assert needs.private_blocks.tolist() == [0, np.count_nonzero(readers == 1)]
    assert needs.shared_blocks.tolist() == [0, np.count_nonzero(readers > 1)]
    assert needs.shared_reads.tolist() == [0, readers[readers > 1].sum()]


def test_thinning_keeps_each_kinds_share_of_the_weight():
    items = [Sample.unshared(weight, [weight], [1]) for weight in [1] * 3000 + [90] * 100]
    kept = thinned(items, 200)
    assert len(kept) <= 200
    for kind, total in ((1, 3000), (90, 9000)):
        assert sum(w for w, x in kept if x.weight == kind) == pytest.approx(total, abs=60)


@pytest.mark.parametrize(("caching", "computed"), [(True, 300 + 39 * 44), (False, 40 * 300)])
def test_a_description_computes_each_token_once(caching, computed):
    """40 prompts of 280 + 20 tokens, of which two blocks of 128 can be cached."""
    described = Description(Range(5, 5), Range(20, 20), Range(9, 9), Range(280, 280))
    with patch.object(description, "_REQUESTS", 40):
        traffic = described.traffic(Limits(8, 512, 100, 99, 128, shared_blocks=caching))
    assert sum(x.weight * x.queries.sum() for x in traffic.prompt) == computed
    assert sum(x.weight * x.queries.sum() for x in (*traffic.decode, *traffic.beside)) == 40 * 8
    assert max(len(x.queries) for x in traffic.decode) == (5 if caching else 3)
    assert {int(x.common.max()) for x in traffic.decode} - {0} == ({256} if caching else set())


@cache
def fitted_to_chat():
    with patch.object(description, "_REQUESTS", 200):
        seen, unseen = (CHAT.traffic(REFERENCE, seed) for seed in (0, 1))
    fitted = fit.fit_to(seen, TARGET).buckets(24, 16)
    return as_listed(TARGET, Settings(), Listed(128, fitted)), unseen


def test_a_quarter_of_the_graphs_serve_unseen_steps_better_than_the_default_ones():
    buckets, unseen = fitted_to_chat()
    unseen = Traffic(unseen.decode[::4], unseen.prompt[::4], unseen.beside[::4])
    ours = replay(unseen, buckets, TARGET)
    default = replay(unseen, design_buckets(REFERENCE, Settings(), TARGET.time), TARGET)
    for phase, cost in ours.items():
        assert cost.time < default[phase].time
    assert ours["decode"].blocks_read < 1.5 * ours["decode"].blocks  # So prefixes are read once.


def test_a_prefix_that_the_traffic_did_not_foretell_does_not_take_the_largest_bucket():
    buckets, _ = fitted_to_chat()
    tables = [[*range(i // 2 * 10, i // 2 * 10 + 10), 160 + i] for i in range(32)]
    batch = read_batch(tables, [1300] * 32, None, 4096, 128)
    [part] = Planner(TARGET.time, None, buckets).plan(batch).parts
    assert part.shape.blocks < 3 * 32 * 11


def from_file(path, limits=REFERENCE, **flags):
    return design_buckets(limits, Settings(bucket_file=str(path), **flags), TARGET.time)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_is_warmed_as_listed(tmp_path, encoding):
    (tmp_path / "b").write_text(" " + FIXTURE.read_text(), encoding, newline="\r\n")
    buckets = from_file(tmp_path / "b", bucket_strategy="lin")
    listed = [(8, 0, 64), (32, 200, 0, 1, 22), (48, 320, 40)]
    assert set(buckets.decode) == {
        DecodeShape(*x) for x in (*listed, (128, 4096, 0), (128, 0, 4096))
    }
    assert set(buckets.prompt_parts) == {
        *(PrefillShape(*x) for x in ((2, 256, 0), (1, 512, 1408), (1, 512, 8191))),
        DecodeShape(8, 0, 128, 16),
        DecodeShape(1024, 0, 0, 1, 32),
    }
    assert_every_step_is_one_warmed_pass(buckets, REFERENCE, None, None)


def test_the_second_format_is_warmed_as_listed():
    buckets = from_file(FIXTURE.with_name("buckets_format_2.json"))
    assert DecodeShape(32, 200, 0, 1, 22) in buckets.decode
    assert set(buckets.mixed) == {
        PassShape(512, (DecodeShape(64, 320, 0), PrefillShape(1, 512, 128, packed=True))),
        PassShape(256, (PrefillShape(1, 256, 0),)),
    }
    assert [shape.tokens for shape in buckets.cut] == [512, 2048, 8192]
    assert set(buckets.decode_parts) == {DecodeShape(128, 1024, 0), DecodeShape(128, 0, 4096)}
    assert set(buckets.prompt_parts) == {PrefillShape(1, 512, 8191), DecodeShape(1024, 0, 0, 1, 32)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3, "new": 1}, "format_version=3 is newer than this release reads"),
        ({"block_size": 32}, "is for blocks of 32 tokens, not of 128"),
        ({"decode": [{"rows": 0, "sliced": 1}]}, r"decode\[0\].rows=0: expected int >= 1"),
        ({"decode": [{"rows": "8", "sliced": 1}]}, "rows='8'.* without quotes"),
        ({"decode": [{"rows": 8, "slice": 1}]}, "key 'slice'. Did you mean 'sliced'"),
        ({"decode": [{"rows": 8, "shared": 1}]}, "needs sliced or gathered blocks"),
        ({"decode": [{"rows": 8, "sliced": 1, "queries": 4}]}, "is for 3 drafts, not for 0"),
        ({"prompt": [{"rows": 8, "context": 1, "shared": 1}]}, "only one of context"),
        ({"prompt": [{"rows": 8, "queries": 2, "shared": 1}]}, "a row has one query"),
        ({"mixed": [{"tokens": 8}]}, "needs a decode or a prompt"),
        ({"mixed": [{"tokens": 8, "prompt": {"rows": 1, "gathered": 2}}]}, "cannot have gathered"),
        ({"prompt": [{"rows": 2, "packed": True}]}, "packed, it has one row"),
        ({"cut": [0]}, r"cut\[0\]=0: expected int >= 1"),
        ({"prompt": [{"rows": 8}] * 4097}, "more than 4096 buckets"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, change, message):
    (tmp_path / "b.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | change))
    with pytest.raises(InputError, match=f"Bucket file .*b.json.*{message}"):
        from_file(tmp_path / "b.json")


def test_a_comment_above_the_json_is_named_as_a_fault_of_json(tmp_path):
    (tmp_path / "b.json").write_text("// for chat\n" + FIXTURE.read_text())
    with pytest.raises(InputError, match=r"not valid JSON.* near '// for chat"):
        from_file(tmp_path / "b.json")


def test_flags_that_contradict_the_file_are_refused():
    with pytest.raises(InputError, match="has contiguous buckets, which VLLM_CONTIGUOUS_PA"):
        from_file(FIXTURE, contiguous=False)
    with pytest.raises(InputError, match="HPU_ATTN_DECODE_GRAPHS=4 is too few"):
        from_file(FIXTURE, decode_graphs=4)


def test_a_smaller_cache_cuts_the_files_buckets_down():
    buckets = from_file(FIXTURE, replace(REFERENCE, num_blocks=100, max_num_seqs=16))
    assert DecodeShape(16, 100, 0, 1, 22) in buckets.decode
    assert max(shape.entries for shape in buckets.decode) == 100
