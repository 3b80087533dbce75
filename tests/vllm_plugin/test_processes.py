"""How `hpu-attn serve` starts and ends, and what reaches another process."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from hpu_attn.cli.main import main
from tests.adapters import save_adapter
from tests.models import assert_greedy, random_prompts
from tests.servers import Forked, serving, wait_until

LONGEST = 100_000  # No request of so many tokens finishes during a test.


@pytest.fixture
def start(tiny_model):
    model = tiny_model(max_position_embeddings=LONGEST + 8)
    arguments = f"{model} --skip-tokenizer-init --dtype float32 --served-model-name tiny"
    return partial(serving, *arguments.split(), command=None)


def complete(server, count, **options):
    options |= {"model": "tiny", "prompt": [5, 6], "extra_body": {"ignore_eos": True}}
    return server.client().completions.create(max_tokens=count, **options)


def descendants(server, title):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [child for child in family if title in " ".join(child.cmdline())]


def wait_for_end(processes):
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in processes), 20)


def test_the_version_is_ours_and_vllms(capsys):
    assert main(["serve", "--version"]) == 0
    assert capsys.readouterr().out == f"hpu-attn {version('hpu-attn')}\nvllm {version('vllm')}\n"


def test_a_model_is_needed(capsys):
    assert main(["serve", "--device", "cpu"]) == 2
    assert "serve needs a model" in capsys.readouterr().err


def test_sigterm_fails_the_open_requests_and_ends_the_server(start):
    with ThreadPoolExecutor() as threads, start() as server:
        [engine] = descendants(server, "EngineCore")
        whole = threads.submit(complete, server, LONGEST)
        streamed = threads.submit(list, complete(server, LONGEST, stream=True))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        server.process.terminate()
        assert server.process.wait(60) == 0
        for request in (whole, streamed):
            with pytest.raises(openai.APIError, match="The server is shutting down"):
                request.result()
        assert whole.exception().status_code == 503
        wait_for_end([engine])


def test_sigterm_drains_the_open_requests_under_a_shutdown_timeout(start):
    with start("--shutdown-timeout", "100") as server:
        stream = complete(server, 300, stream=True, stream_options={"include_usage": True})
        next(stream)
        [engine] = descendants(server, "EngineCore")
        engine.suspend()  # So the drain lasts until we have looked at it.
        assert server.is_up()  # /health does not ask the engine.
        server.process.terminate()
        wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        for streams in (False, True):
            with pytest.raises(openai.InternalServerError, match=r"503.*is shutting down"):
                complete(server, 1, stream=streams)
        engine.resume()
        *_, last, usage = stream
        assert (last.choices[0].finish_reason, usage.usage.completion_tokens) == ("length", 300)
        assert server.process.wait(60) == 0


def test_sigterm_in_warm_up_ends_every_rank(start):
    def warms_up(server):
        return server.is_up() or "Warming up" in server.log.read_text()

    arguments = ["--graphs", "-tp", "2", "--max-model-len", "256", "--block-size", "16"]
    with start(*arguments, until=warms_up) as server:
        workers = descendants(server, "Worker")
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
        stream = complete(server, LONGEST, stream=True)
        next(stream)
        [engine] = descendants(server, "EngineCore")
        engine.kill()
        with pytest.raises(openai.APIError, match=r"EngineCore|The server had an error"):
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
