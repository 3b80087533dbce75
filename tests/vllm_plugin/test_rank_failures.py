"""A rank that raises ends the server, whichever rank and call it is."""

from contextlib import ExitStack

import httpx
import openai
import pytest

from tests.redis_server import free_port
from tests.servers import serving, wait_for_end

ARGUMENTS = "--skip-tokenizer-init --dtype float32 --served-model-name tiny"
ARGUMENTS += " --worker-extension-cls tests.server_faults.FaultyWorker"
# None of vLLM's own time limits may be what ends the server.
FLAGS = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "3600",
    "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "3600",
}


def start(model, ranks, **options):
    return serving(model, *f"{ARGUMENTS} {ranks}".split(), flags=FLAGS, command=None, **options)


def assert_ends(server, call, rank):
    workers = server.descendants("Worker")
    fault = {"method": "fail_in", "args": [call, str(rank)]}
    httpx.post(f"{server.url}/collective_rpc", json=fault, timeout=60).raise_for_status()
    with pytest.raises(openai.InternalServerError):
        server.client().completions.create(model="tiny", prompt=[5], max_tokens=4, timeout=30)
    assert server.process.wait(30) == 1
    wait_for_end(workers)


@pytest.mark.parametrize(
    ("ranks", "call", "rank"),
    [
        ("-tp 2 --async-scheduling", "forward", 1),
        ("-tp 2 --no-async-scheduling", "sample", 0),
        ("-pp 2", "prepare", 0),
    ],
)
def test_the_request_fails_and_the_status_is_1(tiny_model, ranks, call, rank):
    with start(tiny_model(), ranks) as server:
        assert_ends(server, call, rank)
        assert "RuntimeError: The planted fault" in server.log.read_text()


def test_a_rank_on_another_node_ends_both_nodes(tiny_model):
    nodes = f"-tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    with ExitStack() as stack:
        other = stack.enter_context(start(tiny_model(), f"{nodes} 1 --headless", until=bool))
        head = stack.enter_context(start(tiny_model(), f"{nodes} 0"))
        assert_ends(head, "forward", 1)
        assert other.process.wait(30) == 1
