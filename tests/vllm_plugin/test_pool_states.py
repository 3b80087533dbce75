"""The pool keeps the states of recurrent layers, and a hit goes on from exactly the right one."""

import pytest
import torch

from hpu_attn.pool.header import STATE_FORMAT, opened
from hpu_attn.pool.keys import block_hashes, first_parent, state_hash
from tests.engines import GRAPHS_ON_DEMAND, counters, vllm_metric
from tests.hybrids import TWO_LAYERS, save_hybrid
from tests.models import random_prompts, reference_logprobs, reference_model
from tests.pool.pooled import entry_files, flip_last_byte, pool
from tests.redis_server import RedisServer, eventually

SIZE = 16
# A step computes two blocks. So the pool gets LONG's states after 32, 64 and 80 tokens.
BLOCKS = {"block_size": SIZE, "max_num_batched_tokens": 2 * SIZE}
LONG, OTHER = random_prompts([85, 53])
MOVING = {"VLLM_CONTIGUOUS_PA": "true", "HPU_ATTN_KERNEL": "portable", "VLLM_DEFRAG": "true"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"))


def generate(engine, model, prompts, count=4):
    """Check the likeliest logprobs of each new token, and give the requests' results."""
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=5)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = engine.llm.generate(inputs, params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        expected = reference_logprobs(model, [*prompt, *output.token_ids[:-1]])[-count:]
        for row, wanted in zip(output.logprobs, expected, strict=True):
            found = [entry.logprob for entry in row.values()]
            assert found == pytest.approx(wanted[list(row)].tolist(), abs=2e-3)
    return results


def hit(engine, model, prompt, keeps_cache=False):
    """Give how many of the prompt's tokens were not computed."""
    assert keeps_cache or engine.llm.reset_prefix_cache()
    before = counters(engine)["tokens"]
    generate(engine, model, [prompt], count=2)
    return len(prompt) + 1 - (counters(engine)["tokens"] - before)


def files_at(folder, tokens, of_states):
    """Give the entries of the last block of these tokens, in the order of their keys."""
    *_, name = block_hashes(first_parent(None), tokens, SIZE)
    name = state_hash(name) if of_states else name
    by_key = {opened(file.read_bytes()).header["key"]: file for file in entry_files(folder)}
    return [by_key[key] for key in sorted(by_key) if key.endswith(name)]


@pytest.mark.parametrize(
    ("family", "store"),
    [("Qwen3.5", "redis"), ("Qwen3-Next", "layerwise"), ("Granite 4.0-H", "folder")],
)
def test_a_second_engine_goes_on_from_the_last_state(engine, tmp_path, family, store):
    smaller = {"mamba_d_state": 4} if family == "Granite 4.0-H" else {}  # It fits a block.
    model = save_hybrid(tmp_path / "model", family, **smaller)
    with RedisServer(tmp_path) as server:
        url = f"file://{tmp_path}/pool?layerwise={store == 'layerwise'}"
        arguments = BLOCKS | pool(server.url if store == "redis" else url)
        with engine(model, **arguments) as first:
            assert hit(first, model, LONG) == 0
        with engine(model, **arguments) as second:
            assert hit(second, model, LONG) == 80
            totals = second.pool_counters()
            assert (totals["hit_blocks"], totals["saved_bytes"]) == (5, 0)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_an_entry_holds_transformers_state_whatever_the_cache(engine, model, tmp_path, cache_dtype):
    arguments = BLOCKS | {"block_size": 64, "max_num_batched_tokens": 64} | pool(tmp_path)
    with engine(model, kv_cache_dtype=cache_dtype, **arguments) as running:
        running.generate([{"prompt_token_ids": LONG}], max_tokens=1)
    entries = [opened(file.read_bytes()) for file in entry_files(tmp_path)]
    [entry] = [entry for entry in entries if entry.format == STATE_FORMAT]
    assert entry.header["shape"] == [[4, 8, 16], [3, 96]]
    first_layer = torch.frombuffer(bytearray(entry.numbers), dtype=torch.float32).chunk(2)[0]
    recurrent, conv = first_layer.split([4 * 8 * 16, 3 * 96])
    with torch.inference_mode():
        cache = reference_model(model)(torch.tensor([LONG[:64]]), use_cache=True).past_key_values
    expected_conv = cache.layers[0].conv_states[0][0, :, 1:].t()
    expected_recurrent = cache.layers[0].recurrent_states[0]
    torch.testing.assert_close(conv, expected_conv.flatten(), atol=1e-4, rtol=0)
    torch.testing.assert_close(recurrent, expected_recurrent.flatten(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_in_bfloat16_a_load_gives_exactly_a_local_hits_logprobs(
    engine, model, tmp_path, cache_dtype
):
    from vllm import SamplingParams

    arguments = {"block_size": 64, "max_num_batched_tokens": 64} | pool(tmp_path)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5)
    with engine(model, dtype="bfloat16", kv_cache_dtype=cache_dtype, **arguments) as running:

        def run():
            [result] = running.llm.generate({"prompt_token_ids": LONG}, params, use_tqdm=False)
            return result.num_cached_tokens, result.outputs[0].logprobs

        run()
        from_cache = run()
        assert running.llm.reset_prefix_cache()
        assert run() == from_cache
        assert (from_cache[0], running.pool_counters()["hit_blocks"]) == (64, 1)


def test_a_hit_ends_at_a_state_and_the_missing_one_is_then_saved(engine, model, tmp_path):
    with engine(model, **BLOCKS, **pool(tmp_path)) as running:
        hit(running, model, LONG)
        # They share three blocks with LONG, and no chunk of theirs would end after those.
        branches = [LONG[:50] + tail for tail in random_prompts([40, 40], seed=1)]
        assert [hit(running, model, branch) for branch in branches] == [32, 48]
        # A prompt's last token is computed, so the state after it is of no use.
        assert hit(running, model, LONG[:80]) == 64
        assert [hit(running, model, LONG[:32]) for _ in range(2)] == [0, 16]
        files_at(tmp_path, LONG[:80], of_states=False)[0].unlink()
        assert [hit(running, model, LONG) for _ in range(2)] == [64, 80]


def test_the_pool_continues_a_local_hit_and_is_refilled_from_it(engine, model, tmp_path):
    with engine(model, **BLOCKS, **pool(tmp_path)) as running:
        hit(running, model, LONG)
        assert hit(running, model, LONG[:35]) == 32
        before = running.pool_counters()["hit_blocks"]
        assert hit(running, model, LONG, keeps_cache=True) == 80
        assert running.pool_counters()["hit_blocks"] - before == 3
        for file in entry_files(tmp_path):
            file.unlink()
        assert hit(running, model, LONG, keeps_cache=True) == 80
        assert hit(running, model, LONG) == 80


def test_local_k_and_v_without_their_state_are_no_hit(engine, model, tmp_path):
    with engine(model, **BLOCKS, **pool(tmp_path, "kv_consumer")) as running:
        hit(running, model, LONG)
        assert hit(running, model, LONG[:20], keeps_cache=True) == 0


@pytest.mark.parametrize(("tokens", "of_states"), [(64, True), (48, False), (16, False)])
def test_a_damaged_entry_costs_one_computation(engine, model, tmp_path, tokens, of_states):
    with engine(model, MOVING, **BLOCKS, **pool(tmp_path)) as running:
        hit(running, model, LONG)
        flip_last_byte(files_at(tmp_path, LONG[:tokens], of_states)[0])
        branches = [LONG[:66] + tail for tail in random_prompts([50, 50], seed=1)]
        assert [hit(running, model, branch) for branch in branches] == [0, 64]
        assert running.pool_counters()["entry_errors"] == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_states_within_the_output_are_saved(engine, model, tmp_path, is_async):
    with engine(model, async_scheduling=is_async, **BLOCKS, **pool(tmp_path)) as running:
        [result] = generate(running, model, [OTHER], count=32)
        conversation = [*OTHER, *result.outputs[0].token_ids]
        assert hit(running, model, conversation) == 80
        assert hit(running, model, conversation[:70]) == 64


@pytest.mark.parametrize("flags", [MOVING, MOVING | GRAPHS_ON_DEMAND], ids=["eager", "graphs"])
def test_states_follow_moving_blocks_and_preemption(engine, tmp_path, flags):
    model = save_hybrid(tmp_path / "model", **TWO_LAYERS)
    prompts = random_prompts([20, 41, 9, 33, 17, 50], shared=33)
    arguments = BLOCKS | pool(tmp_path / "pool") | {"num_gpu_blocks_override": 17}
    with engine(model, flags, **arguments) as running:
        generate(running, model, prompts, count=20)
        assert running.llm.reset_prefix_cache()
        before = running.pool_counters()["hit_blocks"]
        generate(running, model, prompts[::-1], count=36)
        assert running.pool_counters()["hit_blocks"] - before >= len(prompts)
        assert running.pool_counters()["entry_errors"] == 0
        assert vllm_metric(running, "vllm:num_preemptions") > 0
        assert counters(running)["block_copies"] > 0


def test_each_rank_has_its_own_states_and_a_stage_may_lack_a_kind(engine, tmp_path):
    """The first stage has only the recurrent layer. Both tensor ranks hold the one KV head."""
    model = save_hybrid(tmp_path / "model", num_key_value_heads=1, **TWO_LAYERS)
    folder = tmp_path / "pool"
    ranks = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with engine(model, **BLOCKS, **pool(folder), **ranks) as running:
        assert hit(running, model, LONG) == 0
        eventually(lambda: len(entry_files(folder)) == 5 + 3 * 2)
        assert hit(running, model, LONG) == 80
        files_at(folder, LONG[:80], of_states=True)[1].unlink()
        assert hit(running, model, LONG) == 64
        flip_last_byte(files_at(folder, LONG[:32], of_states=True)[1])
        assert hit(running, model, LONG[:40]) == 0


def test_the_pool_is_refused_without_prefix_caching(engine, model, tmp_path):
    with (
        pytest.raises(ValueError, match=r"KV pool .* without prefix caching"),
        engine(model, enable_prefix_caching=False, **pool(tmp_path)),
    ):
        pass
