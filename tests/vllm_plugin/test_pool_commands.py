"""The ways to turn the pool on, and what they show of it."""

import json
import logging
import os
import re
from unittest.mock import patch

import pytest

from hpu_attn.cli.main import main
from hpu_attn.vllm_plugin.translation.pool import concealed_flags
from tests.models import GPT2, random_prompts
from tests.pool.pooled import pool
from tests.redis_server import RedisServer, eventually, free_port
from tests.servers import FORKING, serving


@pytest.fixture(autouse=True)
def _environment():
    with patch.dict(os.environ):
        yield


def test_generate_loads_what_its_last_run_saved(tmp_path, capfd):
    prompt = "The tide came in over the flats, and the tide went out again. " * 5
    command = ["generate", prompt, "--model", GPT2, "--max-tokens", "4", "--device", "cpu"]
    results = []
    for _ in range(2):
        assert main([*command, "--max-model-len", "128", "--kv-pool", str(tmp_path), "--json"]) == 0
        results.append(json.loads(capfd.readouterr().out))
    assert [result["kv_pool"]["hit_blocks"] for result in results] == [0, 2]
    assert results[0]["outputs"] == results[1]["outputs"]


def test_serve_shows_hits_bytes_and_errors_but_no_password(tiny_model, tmp_path):
    model = _with_tokenizer(tiny_model(), tmp_path / "model")
    arguments = ["--device", "cpu", "--dtype", "float32", "--no-enable-prefix-caching"]
    arguments += ["--block-size", "8", "--num-gpu-blocks-override", "64"]
    flags = {"VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}

    def complete():
        request = {"model": model, "prompt": random_prompts([43])[0], "temperature": 0}
        return server.client().completions.create(**request, max_tokens=4).choices[0].text

    def total(name):
        return server.metric(f"vllm:kv_pool_{name}_total")

    with RedisServer(tmp_path, "hunter2") as store:
        url = store.url.replace("//", "//:hunter2@")
        with serving(model, *arguments, "--kv-pool", url, flags=FORKING | flags) as server:
            text = complete()
            assert len(text.split()) == 4
            eventually(lambda: total("saved_bytes") > 5 * 4096)  # The answer did not wait for it.
            eventually(lambda: server.metric("vllm:kv_pool_size_bytes"))
            assert complete() == text
            store.kill()
            assert complete() == text
            eventually(lambda: total("store_errors") >= 2)  # the lookup and the save
            assert [*map(total, ["lookups", "hit_blocks", "entry_errors"])] == [3, 5, 0]
            assert total("saved_bytes") == total("loaded_bytes") > 5 * 4096
            log = server.log.read_text()
    assert "PoolConnector" in log
    assert "hunter2" not in log
    assert len(re.findall(r"WARNING.*KV pool", log)) == 1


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
        patch("vllm.logger._configure_vllm_root_logger"),  # 0.35 would replace our handler.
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


@pytest.mark.parametrize(
    "flags",
    [
        ["--kv-transfer-config", '{"kv_connector": "PoolConnector", "url": "redis://:hunter2@h'],
        ["--kv-transfer-config", "{'url': 'redis://:hunter2@h'}"],
        ["--kv-transfer-config", '{"kv_connector_extra_config": "rediss://:hunter2@h"}'],
        ["--kv-transfer-config", '{"a": 1, "kv_role": "redis://:' + "x" * 99 + 'hunter2@h"'],
    ],
)
def test_a_flag_that_vllm_cannot_parse_is_named_without_its_password(flags, capsys):
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    with pytest.raises(SystemExit):
        parser.parse_args(flags)
    error = capsys.readouterr().err
    assert "argument --kv-transfer-config" in error
    assert "hunter2" not in error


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
