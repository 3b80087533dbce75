"""Finding and configuring the runtime, which must happen before torch is imported."""

import json
import os
import shutil
import sys
from unittest.mock import patch

import pytest

from hpu_attn import CacheLayout
from hpu_attn.device import habana
from tests.doubles.processes import DOUBLES, run_python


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
            return {name: value for name, value in os.environ.items() if name.startswith("PT_")}

    return configure


@pytest.mark.parametrize("given", [{}, {"PT_HPU_LAZY_MODE": "", "PT_HPU_RECIPE_CACHE_CONFIG": ""}])
def test_the_default_is_torch_compile_with_a_recipe_cache(configured, tmp_path, given):
    assert configured(**given) == {
        "PT_HPU_LAZY_MODE": "0",
        "PT_HPU_WEIGHT_SHARING": "0",
        "PT_HPU_RECIPE_CACHE_CONFIG": f"{tmp_path}/hpu_attn/recipes,false,8192",
    }
    assert (tmp_path / "hpu_attn/recipes").is_dir()


@pytest.mark.parametrize(("locks", "own"), [("local_lock=none", ""), ("nolock", "/node7")])
def test_hosts_share_no_recipe_folder_unless_they_share_its_locks(
    configured, tmp_path, monkeypatch, locks, own
):
    mounts = tmp_path / "mounts"
    mounts.write_text(f"root / nfs rw,nolock 0 0\nnas:/home {tmp_path} nfs rw,{locks} 0 0\n")
    monkeypatch.setattr(habana, "_MOUNTS", mounts)
    monkeypatch.setattr(habana.socket, "gethostname", lambda: "node7")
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
    with patch.object(habana.logging, "getLogger") as logger:
        assert "PT_HPU_RECIPE_CACHE_CONFIG" not in configured(XDG_CACHE_HOME=str(tmp_path / home))
    assert "every start compiles anew" in logger().warning.call_args.args[0]


@pytest.mark.parametrize(
    ("name", "shared", "own"),
    [
        ("PT_HPU_RECIPE_CACHE_CONFIG", "/nfs/cache/,True,8192", "/nfs/cache/rank3,True,8192"),
        ("PT_HPU_RECIPE_CACHE_CONFIG", "cache", "cache/rank3"),
        ("PT_HPU_RECIPE_CACHE_CONFIG", ",", ","),
        ("PT_RECIPE_CACHE_PATH", "/nfs/cache", "/nfs/cache/rank3"),
    ],
)
def test_a_rank_gets_its_own_folder_in_any_recipe_cache_that_is_on(name, shared, own):
    with patch.dict(os.environ, {name: shared}, clear=True):
        habana.separate_recipe_cache(3)
        assert dict(os.environ) == {name: own}


@pytest.mark.parametrize(
    ("device", "message"), [("hpu", "needs habana_frameworks"), ("hpu:1", "holds one card")]
)
def test_a_gaudi_that_is_not_there_is_one_clear_error(device, message):
    with pytest.raises(ValueError, match=message):
        CacheLayout(1, 1, 1, 1, device=device)


def test_a_command_sets_the_mode_before_torch_is_imported(tmp_path):
    code = """
import os, sys
from hpu_attn.cli.main import main

class Watch:
    def find_spec(self, name, *_):
        if name == "torch":
            print(os.environ.get("PT_HPU_LAZY_MODE"), flush=True, file=sys.__stdout__)
            os._exit(0)

sys.meta_path.insert(0, Watch())
main(sys.argv[1:])
"""
    for command in (["generate", "Hello"], ["serve", "model"], ["doctor"]):
        assert run_python("-c", code, *command, home=tmp_path).stdout == "0\n", command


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


def test_plain_vllm_keeps_the_mode_of_a_loaded_runtime_and_takes_no_card(tmp_path):
    code = """
import json, os, torch, habana_frameworks.torch as runtime
from vllm.platforms import current_platform as platform
facts = [platform.device_type, platform.dist_backend, platform.get_device_name()]
facts += [platform.get_device_total_memory() // 2**30, runtime.hpu.is_initialized()]
names = "PT_HPU_LAZY_MODE", "PT_HPU_ENABLE_LAZY_COLLECTIVES", "VLLM_WORKER_MULTIPROC_METHOD"
print(json.dumps(facts + [os.environ[name] for name in names]))
"""
    result = run_python("-c", code, home=tmp_path, HPU_ATTN_DEVICE="", HABANA_DOUBLE_GENERATION="3")
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout.splitlines()[-1])
    assert facts == ["hpu", "hccl", "gaudi3", 0, False, "1", "true", "spawn"]
