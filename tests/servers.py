"""A real server process on the loopback address."""

import multiprocessing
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
from unittest.mock import patch

import openai
import psutil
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
# A command that an earlier test ran in this process has turned the log down.
_FLAGS = STAY_LOCAL | {"VLLM_LOGGING_LEVEL": "INFO"}
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# Each process that vLLM spawns would import it anew, which is most of a tiny server's start.
FORKING = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# vLLM always spawns several API servers. Forked ones start sooner, but do not add up their metrics.
FORKING_API_SERVERS = {"TEST_FORKS_API_SERVERS": "1"}
_IMPORTED_ONCE = [
    *(f"vllm.entrypoints.cli.{x}" for x in ("serve", "benchmark.main", "launch", "run_batch")),
    "vllm.model_executor.models.llama",
    "hpu_attn.vllm_plugin.worker",
    "hpu_attn.vllm_plugin.versions.server.lifecycle",
]


class Forked:
    """Calls a function in a fork of a process that has only imported vLLM. It acts as a Popen."""

    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_IMPORTED_ONCE)
        self._process = context.Process(target=function, args=arguments)
        with patch.dict(os.environ, _FLAGS, HPU_ATTN_DEVICE="cpu"):
            self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, seconds)
        return self.poll()


def _serve(arguments, flags, log):
    from hpu_attn.cli.main import main

    os.setsid()
    os.environ.update(FORKING | flags)
    if flags.items() >= FORKING_API_SERVERS.items():
        fork = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda method=None: fork
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.exit(main(["serve", *arguments]))


@dataclass
class Server:
    url: str
    process: subprocess.Popen | Forked
    log: Path

    def client(self, kind=openai.OpenAI, key="none"):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, auth_token=key, max_retries=0, timeout=120)

    def descendants(self, title):
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in family if title in " ".join(child.cmdline())]

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()[-8000:]
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
            return True
        return False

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


def wait_for_end(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    wait_until(lambda: not any(map(runs, processes)))


@contextmanager
def serving(*arguments, flags=(), command=OURS, until=Server.is_up):
    """With no `command`, ours runs in a `Forked` process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = [*arguments, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        if command:
            process = subprocess.Popen(
                [*command, *arguments],
                env=os.environ | _FLAGS | dict(flags),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        else:
            process = Forked(_serve, arguments, dict(flags), log.name)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            wait_until(lambda: until(server), 400)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
