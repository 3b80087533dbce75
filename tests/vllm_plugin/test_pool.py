"""A second engine loads what the first one saved, and only when it may."""

import os
import shutil
from unittest.mock import ANY

import pytest

from hpu_attn.pool.keys import block_hashes, first_parent
from tests.engines import GRAPHS, counters, greedy, vllm_metric
from tests.families import FAMILIES
from tests.models import assert_greedy, random_prompts, reference_logprobs
from tests.pool.pooled import computed, entry_files, flip_last_byte, pool
from tests.redis_server import RedisServer

# Blocks hold 8 tokens. The 4 generated tokens fill none of these prompts' last blocks.
LONG, EXACT = random_prompts([43, 32])
MOVING = {"VLLM_CONTIGUOUS_PA": "true", "HPU_ATTN_KERNEL": "portable", "VLLM_DEFRAG": "true"}


@pytest.fixture(params=["folder", "folder-layerwise", "redis"])
def url(request, tmp_path):
    if request.param == "redis":
        with RedisServer(tmp_path) as server:
            yield server.url
    else:
        yield f"file://{tmp_path}?layerwise={'layerwise' in request.param}"


def test_a_second_engine_skips_the_prefill(engine, tiny_model, url):
    model = tiny_model()
    with engine(model, **pool(url)) as first:
        assert computed(first, model, [LONG, EXACT]) == 43 + 32
        saved = first.pool_counters()["saved_bytes"]
    with engine(model, **pool(url)) as second:
        assert computed(second, model, [LONG]) == 3
        assert computed(second, model, [EXACT]) == 1
        assert second.pool_counters() == {
            "lookups": 2,
            "hit_blocks": 5 + 4,
            "loaded_bytes": saved,
            "saved_bytes": 0,
            "store_errors": 0,
            "entry_errors": 0,
            "evictions": 0,
            "size_bytes": ANY if "redis" in url else saved,
            "capacity_bytes": ANY if "redis" in url else 16 * 2**30,
        }


@pytest.mark.parametrize("layerwise", [False, True])
def test_layers_with_different_kv_heads_are_loaded(engine, tiny_model, tmp_path, layerwise):
    kind, changes = FAMILIES["Gemma 4"]
    model, arguments = tiny_model(kind, **changes), pool(f"file://{tmp_path}?layerwise={layerwise}")
    for expected in (43, 3):
        with engine(model, **arguments) as running:
            assert computed(running, model, [LONG], 5) == expected


@pytest.mark.parametrize(("tp", "pp", "layerwise"), [(2, 1, False), (1, 2, True), (2, 2, False)])
def test_parallel_engines_share_and_survive_one_ranks_bad_entry(
    engine, tiny_model, tmp_path, tp, pp, layerwise
):
    # With two stages there is one KV head, so two tensor ranks hold the same and take turns.
    heads = 2 // pp
    model = tiny_model(num_key_value_heads=heads, num_hidden_layers=3)
    arguments = pool(f"file://{tmp_path}?layerwise={layerwise}")
    [other] = random_prompts([100], seed=1)
    with engine(model, **arguments) as single:
        computed(single, model, [LONG])
    arguments |= {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    of_single = set(entry_files(tmp_path))
    with engine(model, **arguments) as first:
        assert computed(first, model, [LONG]) == 43  # Another layout never hits.
        of_first = set(entry_files(tmp_path)) - of_single
        assert len(of_first) == 5 * min(tp, heads) * (3 if layerwise else pp)
        assert first.pool_counters()["saved_bytes"] == sum(f.stat().st_size for f in of_first)
        computed(first, model, [other])
    # The first stage's second block, so that several chunks of prefill follow the failure.
    victim = next(
        file
        for file in set(entry_files(tmp_path)) - of_single - of_first
        if _key(file)[2] == "0" and _key(file)[-1] == _hashes(other)[1]
    )
    flip_last_byte(victim)
    with engine(model, **arguments) as second:
        assert computed(second, model, [LONG]) == 3
        assert computed(second, model, [other]) == 100 - 8
        assert second.llm.reset_prefix_cache()
        assert computed(second, model, [other]) == 4  # The entry was replaced.


def _key(file):
    return file.read_bytes()[20:].split(b'"')[3].decode().split(":")


def _hashes(tokens):
    return [*block_hashes(first_parent(None), tokens, 8)]


@pytest.mark.parametrize(
    ("flags", "caching"), [(MOVING, True), (MOVING, False), (MOVING | GRAPHS, True)]
)
def test_loads_and_saves_follow_moving_blocks_and_preemption(
    engine, tiny_model, tmp_path, flags, caching
):
    model = tiny_model()
    prompts = random_prompts([20, 41, 9, 33, 17, 26, 50], shared=9)
    arguments = pool(tmp_path) | {"num_gpu_blocks_override": 20, "enable_prefix_caching": caching}
    with engine(model, flags, **arguments) as first:
        computed(first, model, prompts, 20)
        assert vllm_metric(first, "vllm:num_preemptions") > 0
    with engine(model, flags, **arguments) as second:
        # Alone, each is loaded in a step without tokens. Together, beside running requests.
        for prompt in prompts[:3]:
            assert computed(second, model, [prompt]) == len(prompt) % 8
        computed(second, model, prompts[::-1], 30)
        assert vllm_metric(second, "vllm:num_preemptions") > 0
        steps = counters(second)
        assert steps["contiguous"] > 0
        assert steps["block_copies"] > 0
        if "HPU_ATTN_GRAPHS" in flags:  # No other engine could compile.
            assert second.reports()[0]["graphs"]
            assert steps["late_compilations"] == 0
        assert second.pool_counters()["hit_blocks"] >= sum(len(p) // 8 - 1 for p in prompts)


def test_fp8_blocks_come_back_as_they_were(engine, tiny_model, tmp_path):
    arguments = pool(tmp_path) | {"kv_cache_dtype": "fp8"}
    with engine(tiny_model(), **arguments) as first:
        expected = greedy(first, [LONG], 4)
    with engine(tiny_model(), **arguments) as second:
        assert greedy(second, [LONG], 4) == expected
        assert counters(second)["tokens"] == 3 + 3


def test_generated_blocks_are_saved_but_never_drafts(engine, tiny_model, tmp_path):
    model = tiny_model()
    prompt = list(range(3, 100))  # Any token in this range draws drafts, nearly all wrong.
    ngram = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 1}
    with engine(model, speculative_config=ngram, **pool(tmp_path)) as first:
        [output] = greedy(first, [prompt], 27)
        drafted = vllm_metric(first, "vllm:spec_decode_num_draft_tokens")
        assert drafted > vllm_metric(first, "vllm:spec_decode_num_accepted_tokens")
    assert {_key(file)[-1] for file in entry_files(tmp_path)} == {*_hashes(prompt + output[:-1])}
    with engine(model, speculative_config=ngram, **pool(tmp_path)) as second:
        # The second has one token left to compute, which vLLM pads with drafts beside a decode.
        prompts = [random_prompts([3])[0], (prompt + output)[:120]]
        assert_greedy(model, prompts, greedy(second, prompts, 7), 7)
        assert second.pool_counters()["hit_blocks"] == 15


def test_requests_with_one_prefix_load_it_once(engine, tiny_model, tmp_path):
    model, prompts = tiny_model(), random_prompts([1, 2, 3, 4], shared=40)
    with engine(model, **pool(tmp_path)) as running:
        computed(running, model, prompts[:1])
        assert running.llm.reset_prefix_cache()
        assert computed(running, model, prompts) == 1 + 2 + 3 + 4
        assert running.pool_counters()["hit_blocks"] == 5


def test_the_pool_continues_a_local_hit_and_is_refilled_from_it(engine, tiny_model, tmp_path):
    model = tiny_model()
    with engine(model, **pool(tmp_path)) as running:
        computed(running, model, [LONG])
        assert running.llm.reset_prefix_cache()
        assert computed(running, model, [LONG[:17]]) == 1
        next(f for f in entry_files(tmp_path) if _key(f)[-1] == _hashes(LONG)[0]).unlink()
        assert computed(running, model, [LONG]) == 3
        assert len(entry_files(tmp_path)) == 5


def test_salted_and_scored_prompts_are_computed(engine, tiny_model, tmp_path):
    from vllm import SamplingParams

    model = tiny_model()
    with engine(model, enable_prefix_caching=False, **pool(tmp_path)) as running:

        def run(salt=None, **params):
            prompt = {"prompt_token_ids": LONG} | ({"cache_salt": salt} if salt else {})
            params = SamplingParams(max_tokens=1, **params)
            return running.llm.generate(prompt, params, use_tqdm=False)[0]

        salts = [None, "a", "None", "../a:é", "a", None]
        assert [run(salt).num_cached_tokens for salt in salts] == [0, 0, 0, 0, 40, 40]
        rows = run(prompt_logprobs=0).prompt_logprobs[1:]
    expected = reference_logprobs(model, LONG)[range(42), LONG[1:]].tolist()
    ours = [row[token].logprob for row, token in zip(rows, LONG[1:], strict=True)]
    assert ours == pytest.approx(expected, abs=2e-3)


def test_only_the_same_weights_and_layout_hit(engine, tiny_model, tmp_path):
    model, folder = tiny_model(), tmp_path / "pool"

    def hits(model, **arguments):
        with engine(str(model), **pool(folder), **arguments) as running:
            greedy(running, [LONG], 1)
            return running.pool_counters()["hit_blocks"]

    assert hits(model) == 0
    copy = shutil.copytree(model, tmp_path / "copy")
    assert hits(copy, max_model_len=64) == 5
    weights = copy / "model.safetensors"
    status = weights.stat()
    shutil.copyfile(f"{tiny_model(seed=1)}/model.safetensors", weights)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weights.stat().st_size == status.st_size
    assert hits(copy) == 0
    for change in (
        {"revision": "other"},
        {"dtype": "bfloat16"},
        {"kv_cache_dtype": "fp8"},
        {"block_size": 16},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"load_format": "dummy"},
    ):
        assert hits(model, **change) == 0, change


def test_a_full_folder_keeps_a_prefixs_head_and_counts_its_evictions(engine, tiny_model, tmp_path):
    model, (a, b) = tiny_model(), random_prompts([16 * 8 + 1, 6 * 8 + 1])
    entry_bytes = 4096 + 192  # two layers of 8 tokens, and the header
    url = f"file://{tmp_path}?max_size={20 * entry_bytes}"
    with engine(model, enable_prefix_caching=False, max_model_len=136, **pool(url)) as running:
        computed(running, model, [a])
        computed(running, model, [b])
        totals, kept = running.pool_counters(), len(entry_files(tmp_path))
        assert (totals["evictions"], totals["size_bytes"]) == (22 - kept, kept * entry_bytes)
        assert kept == 18
        assert computed(running, model, [a]) == len(a) - 12 * 8


def test_a_consumer_never_saves_and_a_producer_never_loads(engine, tiny_model, tmp_path):
    model = tiny_model()
    with engine(model, enable_prefix_caching=False, **pool(tmp_path, "kv_producer")) as producer:
        assert [computed(producer, model, [LONG]) for _ in range(2)] == [43, 43]
    with engine(model, **pool(tmp_path, "kv_consumer")) as consumer:
        assert computed(consumer, model, [LONG, EXACT]) == 3 + 32
    assert len(entry_files(tmp_path)) == 5
