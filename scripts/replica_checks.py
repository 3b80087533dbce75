"""Replicas behind several API servers: keys, adapters, images, health, faults and the drain.

Each check starts a server, which is too slow for the suite: pytest scripts/replica_checks.py
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.adapters import save_adapter
from tests.image_hosts import data_url, image_host, saved
from tests.images import picture, save_image_model
from tests.models import save_tiny_model
from tests.pool.pooled import pool
from tests.replicas import check_each_replica, complete, start
from tests.servers import (
    FORKING,
    FORKING_API_SERVERS,
    PLAIN_VLLM,
    serving,
    wait_for_end,
    wait_until,
)

LONGEST = 100_000  # No request of so many tokens finishes during a test.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=LONGEST + 32)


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


def test_plain_vllms_replicas_share_an_images_blocks_and_fetch_from_no_local_host(tmp_path):
    model = save_image_model(tmp_path / "model", "Qwen2.5-VL")
    arguments = ["-dp", "2", "--dtype", "float32", "--block-size", "8"]
    arguments.append("--enable-prompt-tokens-details")
    transfer = pool(tmp_path / "pool")["kv_transfer_config"]
    arguments += ["--kv-transfer-config", json.dumps(transfer)]
    flags = FORKING | {"HPU_ATTN_DEVICE": "cpu", "no_proxy": "*"}
    with serving(model, *arguments, command=PLAIN_VLLM, flags=flags) as server:
        wait_until(lambda: server.log.read_text().count("Application startup complete") == 2)

        def cached_tokens(replica, url):
            part = {"type": "image_url", "image_url": {"url": url}, "uuid": "the same"}
            reply = server.client().chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": [part]}],
                max_tokens=1,
                extra_headers={"X-data-parallel-rank": str(replica)},
            )
            details = reply.usage.prompt_tokens_details
            return details.cached_tokens if details else 0

        first, second = (data_url(saved(picture(32, 32, seed))) for seed in (1, 2))
        assert cached_tokens(0, first) == 0
        wait_until(lambda: len(list(tmp_path.glob("pool/*/*.kv"))) == 2)
        assert cached_tokens(1, second) == 0
        assert cached_tokens(1, first) == 16
        with image_host({"/": saved(picture(32, 32))}) as host:
            for _ in range(10):  # Each call may reach either API server.
                with pytest.raises(openai.BadRequestError, match="private or local address"):
                    cached_tokens(0, host.url)
            assert host.paths == []
