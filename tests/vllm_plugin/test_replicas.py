"""--data-parallel-size on a real server, with one API server and with several."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import openai
import psutil
import pytest

from hpu_attn.config.errors import InputError
from tests.adapters import save_adapter
from tests.mixtures import save_mixture
from tests.models import assert_greedy, random_prompts
from tests.servers import FORKING_API_SERVERS, serving, wait_for_end, wait_until

LONGEST = 100_000  # No request of so many tokens finishes during a test.
FLAGS = "--skip-tokenizer-init --dtype float32 --served-model-name tiny --block-size 8 -dp 2"
PROMPT = random_prompts([20])[0]


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(max_position_embeddings=LONGEST + 32)


def start(model, *arguments, **options):
    return serving(model, *FLAGS.split(), *arguments, command=None, **options)


def complete(server, replica, count=6, key="none", **options):
    """Each call has a new connection, so it may reach any API server."""
    return server.client(key=key).completions.create(
        **{"model": "tiny", "prompt": PROMPT, "temperature": 0} | options,
        max_tokens=count,
        extra_body={"ignore_eos": True, "return_token_ids": True},
        extra_headers={} if replica is None else {"X-data-parallel-rank": str(replica)},
    )


def check_each_replica(server, reference, **options):
    tokens = [complete(server, replica, **options).choices[0].token_ids for replica in (0, 1)]
    assert_greedy(reference, [PROMPT] * 2, tokens, 6)


def health(server):
    return httpx.get(f"{server.url}/health", timeout=60).status_code


def test_two_api_servers_share_keys_metrics_health_and_the_drain(model, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", model, 0)
    arguments = f"--api-key a b --kv-pool {tmp_path}/pool --enable-prompt-tokens-details"
    arguments += f" --enable-lora --lora-modules sql={adapter.path} --shutdown-timeout 300"
    flags = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "20"}  # An idle engine then has 2 s for a step.
    with ThreadPoolExecutor() as threads, start(model, *arguments.split(), flags=flags) as server:
        wait_until(lambda: server.log.read_text().count("Application startup complete") == 2)

        def cached_tokens(replica, key):
            details = complete(server, replica, 1, key).usage.prompt_tokens_details
            return details.cached_tokens if details else 0

        assert cached_tokens(0, "a") == 0
        wait_until(lambda: server.metric("vllm:kv_pool_saved_bytes_total") > 0)
        assert cached_tokens(1, "a") == 16  # from the pool
        assert cached_tokens(0, "b") == 0
        for _ in range(10):
            assert cached_tokens(1, "a") == 16
            assert server.metric("vllm:kv_pool_hit_blocks_total") == 2
            assert server.metric("hpu_attn:tokens_total", engine="0") == 40
            with pytest.raises(openai.AuthenticationError):
                complete(server, 0)
        assert server.metric("hpu_attn:tokens_total", engine="1") == 11 * 4
        check_each_replica(server, model, key="a")
        check_each_replica(server, adapter.merged, key="a", model="sql")

        [first], [second] = (server.descendants(f"EngineCore_DP{i}") for i in (0, 1))
        second.suspend()
        request = threads.submit(complete, server, 1, key="a")
        wait_until(lambda: health(server) == 503)
        assert {health(server) for _ in range(10)} == {503}
        assert [server.metric("hpu_attn:engine_stalled", engine=i) for i in "01"] == [0, 1]
        second.resume()
        assert request.result().usage.completion_tokens == 6
        wait_until(lambda: health(server) == 200)

        stream = complete(server, 1, LONGEST, "a", stream=True)
        next(stream)
        family = server.descendants("")
        for process in (server.process, *family):  # As Ctrl-C and systemd do.
            process.terminate()
        wait_for_end([first])
        time.sleep(6)  # vLLM would kill the other replica after 5 s.
        assert second.is_running()
        stream.close()
        assert server.process.wait(60) == 0
        wait_for_end(family)


def test_replicas_with_experts_and_two_ranks_each_share_the_load(tmp_path):
    model = save_mixture(tmp_path, "Qwen3-MoE")
    arguments = ["-tp", "2", "--enable-expert-parallel", "--api-server-count", "1"]
    with ThreadPoolExecutor(8) as threads, start(model, *arguments) as server:
        results = threads.map(partial(complete, server), [None] * 8)
        assert_greedy(model, [PROMPT] * 8, [x.choices[0].token_ids for x in results], 6)
        assert all(server.metric("hpu_attn:tokens_total", engine=i) > 0 for i in "01")
        family = server.descendants("")
        assert len(server.descendants("Worker")) == 4
        psutil.Process(server.process.pid).kill()
        wait_for_end(family)


def test_an_adapter_comes_and_goes_on_each_replica_and_one_that_ends_ends_all(model, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", model, 0)
    flags = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with start(model, "--enable-lora", "--api-server-count", "1", flags=flags) as server:

        def post(route, **body):
            return httpx.post(f"{server.url}/v1/{route}", json=body, timeout=120).status_code

        assert post("load_lora_adapter", lora_name="sql", lora_path=str(tmp_path)) == 400
        assert post("load_lora_adapter", lora_name="sql", lora_path=adapter.path) == 200
        (tmp_path / "adapter").rename(tmp_path / "moved")  # Both have read the files by now.
        check_each_replica(server, str(tmp_path / "moved" / "merged"), model="sql")
        assert post("unload_lora_adapter", lora_name="sql") == 200
        family = server.descendants("")
        server.descendants("EngineCore_DP1")[0].terminate()
        assert server.process.wait(60) == 1
        wait_for_end(family)


def test_the_status_is_1_when_a_replica_of_several_api_servers_dies(model):
    with start(model, flags=FORKING_API_SERVERS) as server:
        streams = [complete(server, replica, LONGEST, stream=True) for replica in (0, 1)]
        for stream in streams:
            next(stream)
        family = server.descendants("")
        server.descendants("EngineCore_DP1")[0].kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match=r"EngineCore|The server had an error"):
                list(stream)
        assert server.process.wait(60) == 1
        wait_for_end(family)


def test_requests_that_outlast_the_drain_of_several_api_servers_get_its_error(model):
    with start(model, "--shutdown-timeout", "1", flags=FORKING_API_SERVERS) as server:
        streams = [complete(server, replica, LONGEST, stream=True) for replica in (0, 1)]
        family = server.descendants("")
        server.process.terminate()
        for stream in streams:
            with pytest.raises(openai.APIError, match="The server is shutting down"):
                list(stream)
        assert server.process.wait(60) == 0
        wait_for_end(family)


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ({"data_parallel_size_local": 1}, {}, "replicas on several nodes"),
        ({"nnodes": 2}, {}, "replicas on several nodes"),
        ({"data_parallel_rank": 0}, {}, "--data-parallel-rank"),
        ({"data_parallel_size": 1}, {"VLLM_DP_SIZE": "2"}, "VLLM_DP_SIZE"),
        ({"tensor_parallel_size": 2}, {"HABANA_VISIBLE_MODULES": "0,1,2"}, "too few .* needs 4"),
    ],
)
def test_other_kinds_of_replicas_are_refused(tmp_path, monkeypatch, arguments, variables, cause):
    from vllm import EngineArgs

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arguments = {"data_parallel_size": 2, "skip_tokenizer_init": True} | arguments
    with pytest.raises((InputError, ValueError), match=cause):
        EngineArgs(save_mixture(tmp_path, "Qwen3-MoE"), **arguments).create_engine_config()
