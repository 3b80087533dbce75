"""Whom a server with API keys answers, and what one key can learn of another."""

import logging
import re
from itertools import count

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.tenants import sole_tenant, tenant_of
from hpu_attn.vllm_plugin.versions import since
from tests.faulty_model import save_faulty_model
from tests.servers import PLAIN_TEMPLATE, serving

FIRST, SECOND = "first-k3y-71c", "second-k3y-9d4"
HUB_TOKEN = "hub-t0ken-52e"
OPEN = {"/health", "/health_generate", "/ping", "/metrics"}
_NUMBERS = count(1000)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_faulty_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def server(model):
    arguments = f"{model} --dtype float32 --served-model-name tiny --block-size 8".split()
    arguments += ["--api-key", FIRST, SECOND, "--hf-token", HUB_TOKEN, "--root-path", "/llm"]
    arguments += ["--chat-template", PLAIN_TEMPLATE, "--enable-log-requests"]
    arguments += ["--allowed-origins", '["http://127.0.0.1"]']
    if since("0.30"):
        arguments.append("--enable-scale-out")
    with serving(*arguments, flags={"VLLM_SERVER_DEV_MODE": "1"}, command=None) as up:
        yield up


def call(server, method, path, key=None, **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.request(method, server.url + path, headers=headers, timeout=120, **options)


def test_every_route_but_the_probes_and_metrics_needs_a_key(server):
    logged = re.findall(r"Route: (\S+), Methods: ([A-Z, ]*[A-Z])", server.log.read_text())
    routes = {(method, path) for path, methods in logged for method in methods.split(", ")}
    assert {("POST", "/invocations"), ("POST", "/generative_scoring")} < routes
    routes |= {("GET", "/unknown"), ("GET", "/health/"), ("GET", "/healthy")}
    routes |= {("OPTIONS", "/tokenize"), ("POST", "//v1/completions")}
    with httpx.Client(timeout=120) as client:
        for method, path in routes:
            for root, headers in (("", {}), ("/llm", {"Authorization": "Bearer wrong"})):
                reply = client.request(method, server.url + root + path, headers=headers)
                assert reply.status_code == (200 if path in OPEN else 401), (method, root + path)
    for path in ("/tokenize", "/llm/tokenize"):
        assert call(server, "POST", path, SECOND, json={"prompt": "ab"}).json()["count"] == 2


def test_a_websocket_needs_a_key(server):
    with pytest.raises(InvalidStatus, match="401"):
        connect(server.url.replace("http", "ws") + "/any", open_timeout=120, proxy=None)


def test_a_browsers_preflight_needs_no_key(server):
    headers = {"Origin": "http://127.0.0.1", "Access-Control-Request-Method": "POST"}
    reply = httpx.options(f"{server.url}/v1/completions", headers=headers, timeout=120)
    assert reply.status_code == 200
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]


def test_the_log_has_no_key(server):
    for key in (FIRST, SECOND):
        server.client(key=key).completions.create(model="tiny", prompt="a", max_tokens=1)
    log = server.log.read_text()
    assert "'api_key': '***'" in log
    for secret in (FIRST, SECOND, HUB_TOKEN, tenant_of(FIRST)):
        assert secret not in log


def test_the_log_has_no_command_line_of_a_process_that_shares_the_port(caplog, monkeypatch):
    launcher = "launchers.launcher" if since("0.30") else "launcher"
    logger = logging.getLogger(f"vllm.entrypoints.{launcher}")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    message = "port %s is used by process %s launched with command:\n%s"
    logger.error(message, 8000, 7, f"vllm serve --api-key {FIRST}")
    assert "port 8000 is used by process 7" in caplog.text
    assert FIRST not in caplog.text


def chat(text):
    return [{"role": "user", "content": text}]


ONE = {"max_tokens": 1}
BODIES = {
    "/v1/completions": lambda text: ONE | {"prompt": text},
    "/v1/completions?several": lambda text: ONE | {"prompt": [text, "b"], "stream": True},
    "/v1/completions?beams": lambda text: ONE | {"prompt": text, "use_beam_search": True},
    "/v1/chat/completions": lambda text: ONE | {"messages": chat(text)},
    "/v1/chat/completions/batch": lambda text: ONE | {"messages": [chat(text)]},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1, "stream": True},
    "/v1/messages": lambda text: ONE | {"messages": chat(text)},
    "/invocations": lambda text: ONE | {"prompt": text},
    "/generative_scoring": lambda text: {"query": text, "items": ["a"], "label_token_ids": [5]},
    "/inference/v1/generate": lambda text: {"token_ids": [*text.encode()], "sampling_params": ONE},
}


def hits(server, path, key, body):
    """How many tokens of this call came from the prefix cache."""
    before = server.metric("vllm:prefix_cache_hits_total")
    reply = call(server, "POST", path, key, json={"model": "tiny"} | body)
    assert reply.status_code == 200, reply.text
    return server.metric("vllm:prefix_cache_hits_total") - before


@pytest.mark.parametrize("path", BODIES)
def test_a_prefix_hits_only_under_the_key_that_sent_it(server, path):
    body = BODIES[path](f"{next(_NUMBERS)} is a secret PIN")
    found = [hits(server, path, key, body) for key in (FIRST, SECOND, FIRST, SECOND)]
    assert found == [0, 0, 16, 16]


def test_two_keys_share_a_prefix_under_one_salt(server):
    body = ONE | {"prompt": "A prompt for everyone", "cache_salt": "agreed"}
    assert [hits(server, "/v1/completions", key, body) for key in (FIRST, SECOND)] == [0, 16]


def engine_args(*flags):
    from vllm import AsyncEngineArgs

    from hpu_attn.vllm_plugin.vocabulary import serve_parser

    args = serve_parser().parse_args(flags)
    return AsyncEngineArgs.from_cli_args(args)


def test_a_server_with_one_key_names_its_tenant_for_the_pool(monkeypatch):
    assert sole_tenant(engine_args()) is None
    assert sole_tenant(engine_args("--api-key", FIRST, SECOND)) is None
    of_flag = sole_tenant(engine_args("--api-key", FIRST))
    assert FIRST not in of_flag
    assert of_flag != sole_tenant(engine_args("--api-key", SECOND))
    monkeypatch.setenv("VLLM_API_KEY", FIRST)
    assert sole_tenant(engine_args()) == of_flag


def test_a_server_that_would_not_ask_for_its_key_is_refused(monkeypatch):
    with pytest.raises(InputError, match="--api-key is empty"):
        engine_args("--api-key", "")
    with pytest.raises(InputError, match="gRPC server checks no API key"):
        engine_args("--api-key", FIRST, "--grpc")
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(InputError, match="Unset VLLM_USE_RUST_FRONTEND"):
        engine_args("--api-key", FIRST)
