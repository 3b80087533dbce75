"""Finding and configuring the runtime, which must happen before torch is imported."""

import json
import os
import shutil
import signal
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from hpu_attn import CacheLayout
from hpu_attn.device import habana, recipe_cache
from tests.doubles.processes import DOUBLES, run_python


@pytest.fixture(autouse=True)
def _sigpipe_unblocked():
    """An earlier test may have blocked it, and new processes would inherit that."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPIPE])


@pytest.fixture
def configured(tmp_path):
    """Gives the runtime's variables after `configure`, from those before."""

    def configure(**variables):
        variables = {"XDG_CACHE_HOME": str(tmp_path)} | variables
        with (
            patch.dict(os.environ, variables, clear=True),
            patch.object(habana, "defaulted", set()),
        ):
            habana.configure()
            return {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}

    return configure


@pytest.mark.parametrize("given", [{}, {"PT_HPU_LAZY_MODE": "", "PT_HPU_RECIPE_CACHE_CONFIG": ""}])
def test_the_default_is_torch_compile_with_a_recipe_cache(configured, tmp_path, given):
    assert configured(**given) == {
        "PT_HPU_LAZY_MODE": "0",
        "PT_HPU_WEIGHT_SHARING": "0",
        "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": "1",
        "PT_HPU_RECIPE_CACHE_CONFIG": f"{tmp_path}/hpu_attn/recipes,false,8192",
    }
    assert (tmp_path / "hpu_attn/recipes").is_dir()


@pytest.mark.parametrize(("locks", "own"), [("local_lock=none", ""), ("nolock", "/node7")])
def test_hosts_share_no_recipe_folder_unless_they_share_its_locks(
    configured, tmp_path, monkeypatch, locks, own
):
    mounts = tmp_path / "mounts"
    mounts.write_text(f"root / nfs rw,nolock 0 0\nnas:/home {tmp_path} nfs rw,{locks} 0 0\n")
    monkeypatch.setattr(recipe_cache, "_MOUNTS", mounts)
    monkeypatch.setattr(recipe_cache.socket, "gethostname", lambda: "node7")
    expected = f"{tmp_path}/hpu_attn/recipes{own},false,8192"
    assert configured()["PT_HPU_RECIPE_CACHE_CONFIG"] == expected


def test_lazy_mode_gets_lazy_collectives_and_the_users_values_stand(configured):
    own = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_WEIGHT_SHARING": "1", "PT_HPU_RECIPE_CACHE_CONFIG": ","}
    assert configured(**own) == own | {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}


def test_a_mode_that_the_runtime_would_misread_is_refused(configured):
    with pytest.raises(ValueError, match="PT_HPU_LAZY_MODE='false' is not understood"):
        configured(PT_HPU_LAZY_MODE="false")


@pytest.mark.parametrize("home", ["file", "a,b"])
def test_a_recipe_folder_that_cannot_be_used_is_reported(configured, tmp_path, home):
    (tmp_path / "file").touch()
    with patch.object(recipe_cache, "logger") as logger:
        assert "PT_HPU_RECIPE_CACHE_CONFIG" not in configured(XDG_CACHE_HOME=str(tmp_path / home))
    assert "every start compiles anew" in logger.warning.call_args.args[0]


@pytest.mark.parametrize(
    ("device", "message"), [("hpu", "needs habana_frameworks"), ("hpu:1", "holds one card")]
)
def test_a_gaudi_that_is_not_there_is_one_clear_error(device, message):
    with pytest.raises(ValueError, match=message):
        CacheLayout(1, 1, 1, 1, device=device)


def test_a_command_sets_the_mode_and_blocks_sigpipe_before_torch_is_imported(tmp_path):
    code = """
import os, signal, sys
from hpu_attn.cli.main import main

class Watch:
    def find_spec(self, name, *_):
        if name == "torch":
            blocked = signal.SIGPIPE in signal.pthread_sigmask(signal.SIG_BLOCK, [])
            print(os.environ.get("PT_HPU_LAZY_MODE"), blocked, flush=True, file=sys.__stdout__)
            os._exit(0)

sys.meta_path.insert(0, Watch())
main(sys.argv[1:])
"""
    for command in (["generate", "Hello"], ["serve", "model"], ["doctor"]):
        assert run_python("-c", code, *command, home=tmp_path).stdout == "0 True\n", command


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("required_version.txt", "2.5.1", "was built for torch 2.5.1, but torch 2."),
        ("__init__.py", "raise OSError('undefined symbol')", "with torch 2."),
    ],
)
def test_a_runtime_for_another_torch_is_one_clear_error(tmp_path, file, content, message):
    shutil.copytree(DOUBLES / "habana_frameworks", tmp_path / "habana_frameworks")
    (tmp_path / "habana_frameworks/torch" / file).write_text(content)
    result = run_python("-m", "hpu_attn", "generate", "Hello", home=tmp_path, runtime=tmp_path)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert message in line


def test_lazy_mode_is_refused_without_habanas_fork_of_torch(tmp_path, monkeypatch):
    (tmp_path / "habana_frameworks/torch").mkdir(parents=True)
    (tmp_path / "habana_frameworks/torch/required_version.txt").write_text("2.11.0")
    spec = SimpleNamespace(submodule_search_locations=[tmp_path / "habana_frameworks"])
    monkeypatch.setattr(habana, "find_spec", lambda name: spec)

    def check(mode, installed):
        monkeypatch.setenv("PT_HPU_LAZY_MODE", mode)
        monkeypatch.setattr(habana, "version", lambda package: installed)
        habana.check_installation()

    check("0", "2.11.0+cpu")
    check("1", "2.11.0a0+git1234567")
    check("1", "2.11.0+hpu.1.24.1")
    for stock in ("2.11.0", "2.11.0+cpu"):
        with pytest.raises(ValueError, match="PT_HPU_LAZY_MODE=1 needs Habana's fork of torch"):
            check("1", stock)


@pytest.mark.parametrize("installed", ["2.9.0+hpu.1.23.0", "2.10.0a0+git1234567"])
@pytest.mark.parametrize("loaded", [False, True])
def test_too_old_a_torch_names_the_gaudi_release_to_install(monkeypatch, installed, loaded):
    monkeypatch.syspath_prepend(DOUBLES)
    monkeypatch.setattr(habana, "version", lambda package: installed)
    monkeypatch.setattr(habana, "import_module", lambda name: None)
    if loaded:  # as it is when importing torch has loaded the runtime
        monkeypatch.setitem(sys.modules, "habana_frameworks.torch", object())
    with pytest.raises(ValueError, match=r"is too old: .* 2\.11 .* Gaudi software 1\.24\.1"):
        habana.load(set_defaults=False)
    installed = "2.11.0a0+git1234567"
    habana.load(set_defaults=False)


def test_plain_vllm_keeps_the_runtimes_mode_takes_no_card_and_blocks_sigpipe(tmp_path):
    code = """
import json, os, torch, habana_frameworks.torch as runtime
from vllm.platforms import current_platform as platform
facts = [platform.device_type, platform.dist_backend, platform.get_device_name()]
facts += [platform.get_device_total_memory() // 2**30, runtime.hpu.is_initialized()]
names = "PT_HPU_LAZY_MODE", "PT_HPU_ENABLE_LAZY_COLLECTIVES", "VLLM_WORKER_MULTIPROC_METHOD"

import multiprocessing, signal
with multiprocessing.get_context("spawn").Pool(1) as workers:
    assert signal.SIGPIPE in workers.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, []))
print(json.dumps(facts + [os.environ[name] for name in names]))
"""
    result = run_python("-c", code, home=tmp_path, HPU_ATTN_DEVICE="", HABANA_DOUBLE_GENERATION="3")
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout.splitlines()[-1])
    assert facts == ["hpu", "hccl", "gaudi3", 0, False, "1", "true", "spawn"]


@pytest.mark.parametrize(("configures", "status"), [(True, 0), (False, -signal.SIGPIPE)])
def test_a_redis_that_goes_away_during_a_write_does_not_end_the_process(
    tmp_path, configures, status
):
    code = f"""
import runpy, sys
from concurrent.futures import ThreadPoolExecutor
from hpu_attn.device import habana

if {configures}:
    habana.configure()
runpy.run_path("tests/doubles/habana_frameworks/torch/_signals.py")  # It spares us torch's import.

import pytest, redis
from hpu_attn.pool.address import parse_address
from hpu_attn.pool.redis_client import RedisClient
from hpu_attn.pool.store import StoreDownError
from tests.redis_server import RedisServer

with RedisServer(sys.argv[1]) as server, ThreadPoolExecutor(1) as thread:
    client = RedisClient(parse_address(server.url))
    client.run([("PING",)])
    send = redis.Connection.send_packed_command

    def send_too_late(*args, **kwargs):
        server.kill()
        return send(*args, **kwargs)

    redis.Connection.send_packed_command = send_too_late
    with pytest.raises(StoreDownError):
        thread.submit(client.run, [("MSET", "key", bytes(2**24))]).result()
"""
    result = run_python("-c", code, tmp_path, home=tmp_path)
    assert result.returncode == status, result.stderr
