"""How `hpu-attn serve` starts and ends, and what reaches another process."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest

from hpu_attn.cli.main import main
from tests.adapters import save_adapter
from tests.faulty_model import save_faulty_model
from tests.models import assert_greedy, random_prompts
from tests.servers import PLAIN_TEMPLATE, Forked, serving, wait_for_end, wait_until

LONGEST = 100_000  # No request of so many tokens finishes during a test.
# A new client for each poll would load the machine's certificates each time.
POLLING = httpx.Client(timeout=60, headers={"Connection": "close"})
REFUSALS = (openai.APIError, anthropic.APIError)
ENGINE_DEAD = "EngineCore|The server had an error"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    model = save_faulty_model(folder, can_end=False, max_position_embeddings=LONGEST + 8)
    arguments = f"{model} --dtype float32 --served-model-name tiny".split()
    return partial(serving, *arguments, "--chat-template", PLAIN_TEMPLATE, command=None)


def complete(server, count, **options):
    options |= {"model": "tiny", "prompt": [5, 6], "temperature": 0}
    return server.client().completions.create(max_tokens=count, **options)


def calls_of_each_api(server):
    """Requests of text that do not end by themselves."""
    client = server.client()
    common = {"model": "tiny", "extra_body": {"temperature": 0}}
    chat = common | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": LONGEST}
    return {
        "text": partial(client.completions.create, prompt="Hi", max_tokens=LONGEST, **common),
        "chat": partial(client.chat.completions.create, **chat),
        "responses": partial(client.responses.create, input="Hi", **common),
        "messages": partial(server.anthropic().messages.create, **chat),
    }


def health(server):
    return POLLING.get(f"{server.url}/health").status_code


def test_the_version_is_ours_and_vllms(capsys):
    assert main(["serve", "--version"]) == 0
    assert capsys.readouterr().out == f"hpu-attn {version('hpu-attn')}\nvllm {version('vllm')}\n"


def test_a_model_is_needed(capsys):
    assert main(["serve", "--device", "cpu"]) == 2
    assert "serve needs a model" in capsys.readouterr().err


def test_sigterm_to_every_process_lets_open_requests_finish_and_refuses_new_ones(start):
    with start("-tp", "2") as server:
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        [engine] = server.descendants("EngineCore")
        family = server.descendants("")
        endless = complete(server, LONGEST, stream=True)  # The drain lasts until we close it.
        engine.suspend()  # So none of the six has ended before the signal.
        streams = [complete(server, 20, **usage) for _ in range(6)]
        server.process.terminate()
        wait_until(lambda: health(server) == 503)
        calls = calls_of_each_api(server)
        calls["token ids"] = partial(complete, server, 1)
        for name, call in calls.items():
            for streams_it in (False, True):
                with pytest.raises(REFUSALS, match="The server is shutting down") as refusal:
                    call(stream=streams_it)
                assert refusal.value.status_code == 503, name
        assert httpx.post(f"{server.url}/tokenize", json={"prompt": "a"}).status_code == 503
        engine.resume()
        for stream in streams:
            next(stream)
        for process in family:  # As Ctrl-C and systemd do.
            process.terminate()
        computed = server.metric("hpu_attn:tokens_total")
        wait_until(lambda: server.metric("hpu_attn:tokens_total") > computed + 40)
        endless.close()
        for stream in streams:
            *_, last, counts = stream
            assert (last.choices[0].finish_reason, counts.usage.completion_tokens) == ("length", 20)
        assert server.process.wait(60) == 0
        wait_for_end(family)


@pytest.mark.parametrize("seconds", ["0", "1"])
def test_requests_that_outlast_the_drain_get_the_error_of_their_api(start, seconds):
    with ThreadPoolExecutor(8) as threads, start("--shutdown-timeout", seconds) as server:
        [engine] = server.descendants("EngineCore")
        calls = calls_of_each_api(server)
        wholes = [threads.submit(call) for call in calls.values()]
        streams = {name: threads.submit(list, call(stream=True)) for name, call in calls.items()}
        wait_until(lambda: server.metric("vllm:num_requests_running") == 8)
        server.process.terminate()
        assert server.process.wait(60) == 0
        for request in (*wholes, *streams.values()):
            with pytest.raises(REFUSALS, match="The server is shutting down"):
                request.result()
        assert [whole.exception().status_code for whole in wholes] == [503] * 4
        assert streams["responses"].exception().body["code"] == "server_error"
        error = {"type": "overloaded_error", "message": "The server is shutting down."}
        assert streams["messages"].exception().body == {"type": "error", "error": error}
        wait_for_end([engine])


def test_health_fails_while_no_step_ends_and_a_dead_thread_ends_the_server(start):
    # An engine that uses no CPU then has 2 s for a step, and one that does has 20 s.
    flags = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "20", "VLLM_SERVER_DEV_MODE": "1"}
    extension = ("--worker-extension-cls", "tests.server_faults.FaultyWorker")
    with ThreadPoolExecutor() as threads, start(*extension, flags=flags) as server:
        [engine] = server.descendants("EngineCore")

        def post(route, **body):
            return httpx.post(f"{server.url}/{route}", json=body, timeout=120)

        def stays_healthy():
            for _ in range(25):
                assert health(server) == 200
                time.sleep(0.2)

        engine.suspend()
        stays_healthy()  # No request waits.
        request = threads.submit(complete, server, 3)
        wait_until(lambda: health(server) == 503)
        assert server.metric("hpu_attn:engine_stalled") == 1
        engine.resume()
        assert request.result().usage.completion_tokens == 3
        wait_until(lambda: health(server) == 200)
        assert server.metric("hpu_attn:engine_stalled") == 0

        stream = complete(server, LONGEST, stream=True)
        next(stream)
        long_step = threads.submit(post, "collective_rpc", method="compute", args=["5"])
        stays_healthy()
        long_step.result().raise_for_status()

        threads.submit(post, "collective_rpc", method="return_what_cannot_be_sent")
        with pytest.raises(openai.APIError, match=ENGINE_DEAD):
            list(stream)
        assert server.process.wait(60) == 1
        assert re.search(r"thread .*process_output_sockets.* has died", server.log.read_text())


def test_the_status_is_1_when_the_front_end_cannot_handle_an_output(start):
    with start("--middleware", "tests.server_faults.break_output_handling") as server:
        [engine] = server.descendants("EngineCore")
        httpx.get(f"{server.url}/break", timeout=120)
        with pytest.raises(openai.InternalServerError):
            complete(server, LONGEST)
        assert server.process.wait(60) == 1
        wait_for_end([engine])


def test_the_engine_and_its_workers_end_with_a_killed_front_end(start):
    with start("-tp", "2") as server:
        family = server.descendants("EngineCore") + server.descendants("Worker")
        assert len(family) == 3
        next(complete(server, LONGEST, stream=True))
        psutil.Process(server.process.pid).kill()
        wait_for_end(family)


def test_sigterm_in_warm_up_ends_every_rank(start):
    def warms_up(server):
        return server.is_up() or "Warming up" in server.log.read_text()

    arguments = ["--graphs", "-tp", "2", "--max-model-len", "256", "--block-size", "16"]
    with start(*arguments, until=warms_up) as server:
        workers = server.descendants("Worker")
        assert len(workers) == 2
        server.process.terminate()
        assert server.process.wait(60) == 130
        wait_for_end(workers)
        assert "Warmed" not in server.log.read_text()


def test_the_status_is_1_when_the_engine_dies(start):
    with start() as server:
        assert server.metric("hpu_attn:tokens_total") == 0
        # It has lost its name by now, so no kill can leave it behind.
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert ".counters (deleted)" in maps
        streams = [call(stream=True) for call in calls_of_each_api(server).values()]
        wait_until(lambda: server.metric("vllm:num_requests_running") == 4)
        [engine] = server.descendants("EngineCore")
        engine.kill()
        for stream in streams:
            with pytest.raises(REFUSALS, match=ENGINE_DEAD):
                list(stream)
        assert server.process.wait(60) == 1
        assert "Application shutdown complete" in server.log.read_text()


def refuse_a_word(config):
    from vllm import SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

    inputs = {"type": "token", "prompt_token_ids": [5, 6]}
    params = SamplingParams(bad_words=["a"])
    with pytest.raises(ValueError, match="bad_words needs a tokenizer"):
        InputProcessor(config).process_inputs("id", inputs, params, ("generate",))


def test_the_check_of_requests_follows_a_configuration_into_another_process(tiny_model):
    from vllm import EngineArgs

    config = EngineArgs(tiny_model(), skip_tokenizer_init=True).create_engine_config()
    assert Forked(refuse_a_word, config).wait(300) == 0


def test_lora_adapters_come_and_go_while_the_server_runs(tiny_model, tmp_path):
    model, [prompt] = tiny_model(), random_prompts([20])
    first, second = (save_adapter(tmp_path / str(seed), model, seed) for seed in range(2))
    arguments = f"{model} --skip-tokenizer-init --dtype float32 --block-size 8 --enable-lora"
    arguments += f" --lora-modules sql={first.path}"
    flags = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with serving(*arguments.split(), flags=flags, command=None) as server:

        def post(route, **body):
            return httpx.post(f"{server.url}/{route}", json=body, timeout=120)

        def check(name, merged):
            options = {"max_tokens": 6, "temperature": 0, "prompt": prompt}
            extra = {"ignore_eos": True, "return_token_ids": True}
            result = server.client().completions.create(model=name, extra_body=extra, **options)
            assert_greedy(merged, [prompt], [result.choices[0].token_ids], 6)

        check("sql", first.merged)
        load = {"lora_name": "sql", "load_inplace": True}
        refused = post("v1/load_lora_adapter", **load, lora_path=str(tmp_path))
        assert refused.status_code == 400
        assert refused.json()["error"]["message"].startswith("The LoRA adapter 'sql' cannot be")
        check("sql", first.merged)
        assert post("v1/load_lora_adapter", **load, lora_path=second.path).is_success
        (tmp_path / "1").rename(tmp_path / "moved")  # No request reads the files again.
        check("sql", str(tmp_path / "moved" / "merged"))
        assert post("v1/unload_lora_adapter", lora_name="sql").is_success
        with pytest.raises(openai.NotFoundError):
            check("sql", model)
        [report] = post("collective_rpc", method="report").json()["results"]
        assert report["adapters_on_host"] == 0
        check(model, model)
