import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from hpu_attn.config.settings import IDLE_FLAGS, Settings
from tests.garbage import FrozenImports
from tests.wide import is_wide

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The tests set the flags that they need, and talk to nothing but this machine and the model hub.
for name in list(os.environ):
    if name in Settings.flags() or name in IDLE_FLAGS or "_BUCKET_" in name:
        del os.environ[name]
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    # vLLM's server imports a package of SageMaker's, which sets the root logger and pytest's
    # handlers to this level for good. Its default is ERROR.
    SAGEMAKER_CONTAINER_LOG_LEVEL="WARNING",
)

# Torch lists the functions that heed a default device once, at the first use of one. That must not
# be while transformers loads a model, since it replaces `torch.linspace` for so long.
with torch.device("meta"):
    torch.empty(0)


# These start vLLM or other processes, or trace many graphs. The longest come first.
SLOW = (
    "tests/device/test_on_double.py",
    "tests/vllm_plugin/",
    "tests/scripts/",
    "tests/tools/on_vllm/",
    "tests/cli/",
    "tests/compat/test_graphs.py",
    "tests/test_packaging.py",
    "tests/tools/bench/",
    "tests/comm/",
    "tests/device/test_habana.py",
    "tests/tools/doctor/",
)


def pytest_ignore_collect(collection_path, config):
    """A quick run does not even import the slow tests, since they import vLLM."""
    is_quick = "not slow" in config.option.markexpr
    if is_quick and any(collection_path == config.rootpath / slow for slow in SLOW):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The slow tests run first, so that the processes end at about the same time."""

    def rank(item):
        for position, path in enumerate(SLOW):
            if item.nodeid.startswith(path):
                return position
        return len(SLOW)

    for item in items:
        if rank(item) < len(SLOW):
            item.add_marker("slow")
        if is_wide(item.nodeid):
            item.add_marker("wide")
    items.sort(key=rank)


def pytest_configure(config):
    config.pluginmanager.register(FrozenImports())


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the kernel and graph tests run")


@pytest.fixture(scope="module", autouse=True)
def _no_flag_outlasts_its_file():
    """An engine in this process leaves its device in the environment, for later tests."""
    yield
    for name in (*Settings.flags(), "VLLM_PLUGINS"):
        os.environ.pop(name, None)


@pytest.fixture
def caplog(caplog, monkeypatch):
    """It has each of our warnings once, whatever earlier tests have done to other loggers.

    Once vLLM is imported, its logger is the parent of ours, and it replaces that one's handlers.
    """
    ours = logging.getLogger("hpu_attn")
    monkeypatch.setattr(ours, "handlers", [caplog.handler])
    monkeypatch.setattr(ours, "propagate", False)
    caplog.set_level(logging.WARNING, ours.name)
    return caplog


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


def pytest_generate_tests(metafunc):
    if "kernel" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("--device") == "cpu"
        metafunc.parametrize("kernel", ["portable", "fused"] if on_cpu else ["portable"])


@pytest.fixture(params=["gather", "contiguous"])
def path(request, monkeypatch):
    monkeypatch.setenv("VLLM_CONTIGUOUS_PA", str(request.param == "contiguous"))
    return request.param
