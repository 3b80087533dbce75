"""A real server process on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

OURS = [sys.executable, "-m", "hpu_attn", "serve"]
PLAIN_VLLM = [str(Path(sys.executable).with_name("vllm")), "serve"]
STAY_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def client(self, kind=openai.OpenAI):
        return kind(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"/metrics has no {name}"
        return sum(values)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s"
        time.sleep(0.2)


@contextmanager
def serving(model, *arguments, flags=(), command=OURS):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, model, "--host", "127.0.0.1", "--port", str(port), *arguments],
            env=os.environ | STAY_LOCAL | dict(flags),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))

        def is_up():
            assert process.poll() is None, server.log.read_text()[-8000:]
            with suppress(OSError), urllib.request.urlopen(f"{server.url}/health", timeout=5):
                return True
            return False

        try:
            wait_until(is_up, 400)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
