"""The ways to turn the pool on, and what they show of it."""

import json
import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from hpu_attn.cli.main import main
from hpu_attn.vllm_plugin.connector_config import concealed_flags
from tests.models import SMOLLM2, random_prompts
from tests.pool.pooled import pool
from tests.redis_server import RedisServer, eventually, free_port


@pytest.fixture(autouse=True)
def _environment():
    with patch.dict(os.environ):
        yield


def test_generate_loads_what_its_last_run_saved(tmp_path, capsys):
    prompt = "The tide came in over the flats, and the tide went out again. " * 5
    command = ["generate", prompt, "--model", SMOLLM2, "--max-tokens", "4", "--device", "cpu"]
    results = []
    for _ in range(2):
        assert main([*command, "--max-model-len", "128", "--kv-pool", str(tmp_path), "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert [result["kv_pool"]["hit_blocks"] for result in results] == [0, 2]
    assert results[0]["outputs"] == results[1]["outputs"]


def test_serve_shows_hits_bytes_and_errors_but_no_password(tiny_model, tmp_path):
    port, log, http = free_port(), tmp_path / "serve.log", build_opener(ProxyHandler({}))

    def call(path, **body):
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        with http.open(Request(f"http://127.0.0.1:{port}{path}", data, headers)) as response:
            return response.read().decode()

    def is_up():
        assert process.poll() is None, log.read_text()
        with suppress(OSError):
            return call("/health") == ""

    def complete():
        prompt = random_prompts([43])[0]
        reply = call("/v1/completions", prompt=prompt, temperature=0, return_token_ids=True)
        return json.loads(reply)["choices"][0]["token_ids"]

    def metrics():
        found = re.findall(r"^vllm:kv_pool_(\w+)_total\S* (\S+)$", call("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in found}

    model = _with_tokenizer(tiny_model(), tmp_path / "model")
    with RedisServer(tmp_path, "hunter2") as server, log.open("w") as output:
        url = server.url.replace("//", "//:hunter2@")
        flags = f"--device cpu --kv-pool {url} --host 127.0.0.1 --port {port} --dtype float32"
        flags += " --block-size 8 --num-gpu-blocks-override 64 --no-enable-prefix-caching"
        command = [sys.executable, "-m", "hpu_attn", "serve", model, *flags.split()]
        environment = os.environ | {"VLLM_LOGGING_LEVEL": "DEBUG"}
        environment.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            eventually(is_up, patience=300)
            tokens = complete()
            assert complete() == tokens
            server.kill()
            assert complete() == tokens
            eventually(lambda: metrics()["store_errors"])
            seen = metrics()
        finally:
            process.terminate()
            process.wait()
    assert (seen["lookups"], seen["hit_blocks"], seen["entry_errors"]) == (3, 5, 0)
    assert seen["saved_bytes"] > seen["loaded_bytes"] > 5 * 4096
    assert "PoolConnector" in log.read_text()
    assert "hunter2" not in log.read_text()
    assert len(re.findall(r"WARNING.*KV pool", log.read_text())) == 1


def _with_tokenizer(model, folder):
    from shutil import copytree

    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(256)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(copytree(model, folder))
    return str(folder)


def test_vllms_own_argument_leaves_no_password_in_log_or_config(
    engine, tiny_model, tmp_path, caplog
):
    logger = logging.getLogger("vllm")
    with (
        RedisServer(tmp_path, "it's hunter2") as server,
        caplog.at_level(logging.DEBUG, "vllm"),
        patch.object(logger, "handlers", [caplog.handler]),
        engine(tiny_model(), **pool(server.url.replace("//", "//:it's hunter2@"))) as running,
    ):
        assert "hunter2" not in repr(running.llm.llm_engine.vllm_config)
    assert "'url': '***'" in caplog.text
    assert "hunter2" not in caplog.text


def test_serve_moves_a_password_out_of_vllms_own_flag():
    url = 'redis://:hunter"2@127.0.0.1:1'
    [flag] = concealed_flags([json.dumps(pool(url)["kv_transfer_config"])])
    stand_in = json.loads(flag)["kv_connector_extra_config"]["url"]
    assert os.environ[stand_in.removeprefix("env:")] == url


@pytest.mark.parametrize("command", ["generate", "serve"])
def test_an_unreachable_store_is_one_line(command, capsys):
    where = f"127.0.0.1:{free_port()}"
    assert main([command, "text", "--kv-pool", f"redis://:hunter2@{where}"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert f"The KV pool redis://{where} cannot be reached" in line
    assert "hunter2" not in line


def test_serve_takes_one_connector(tmp_path, capsys):
    assert main(["serve", "model", "--kv-pool", str(tmp_path), "--kv_transfer_config={}"]) == 2
    assert "both name a connector" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_connector": "ExampleConnector"}, "not support the KV connector ExampleConnector"),
        ({"kv_connector_module_path": "elsewhere"}, "not support the KV connector PoolConnector"),
        ({"kv_connector_extra_config": {}}, "PoolConnector needs"),
        ({"kv_connector_extra_config": {"timeout": 1}}, "no option 'timeout'"),
        ({}, "cannot be reached"),
    ],
)
def test_a_bad_transfer_config_is_refused(engine, tiny_model, change, message):
    transfer = pool(f"redis://:hunter2@127.0.0.1:{free_port()}")["kv_transfer_config"] | change
    with (
        pytest.raises(ValueError, match=message) as caught,
        engine(tiny_model(), kv_transfer_config=transfer),
    ):
        pass
    assert "hunter2" not in str(caught.value)
