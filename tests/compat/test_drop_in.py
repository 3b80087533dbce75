"""The installer, on stand-ins that have the hosts' names and signatures."""

import importlib
import json
import logging
import os
import subprocess
import sys
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hpu_attn.compat import default_path, flat_pa, flat_pa_mla, level
from hpu_attn.compat.drop_in import install, status
from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Precision
from hpu_attn.vllm_plugin import register_drop_in
from tests.compat.host import BACKEND, write_attention

FLAG = "VLLM_CONTIGUOUS_PA"
HOMES = {"vllm_gaudi": "vllm_gaudi.extension", "vllm_hpu_extension": "vllm_hpu_extension"}
COMMON = (
    "query, key_cache, value_cache, block_list, block_mapping, block_bias, block_groups, scale, "
    "matmul_qk_op, matmul_av_op, keys_fetch_func, values_fetch_func"
)
FLAT = f"{COMMON}, block_size, position_bias, batch2block_matmul_op, block2batch_matmul_op"
SIGNATURES = {
    "late 2024": f"{COMMON}, block_scales",
    "extension": f"{FLAT}, **ignored_args",
    "vllm-gaudi": f"{FLAT}, sinks, k_scales, v_scales, **ignored_args",
}
# Like the hosts', it keeps its first reading of the flag.
RUNTIME = f"""
import functools, os
reading = functools.cache(lambda: os.environ.get("{FLAG}"))
clear_config = reading.cache_clear
"""
# Like vllm-gaudi's, it turns prefix caching off for the contiguous path.
PLATFORM = """
from vllm_gaudi.extension import runtime
class HpuPlatform:
    @classmethod
    def check_and_update_config(cls, vllm_config):
        if runtime.reading() == "true":
            vllm_config.cache_config.enable_prefix_caching = False
"""


@pytest.fixture(autouse=True)
def environment():
    """`install` writes to os.environ, which has to be put back."""
    before = dict(os.environ)
    os.environ["HPU_ATTN_DROP_IN"] = "true"
    os.environ.pop("VLLM_PLUGINS", None)
    yield
    level._HOSTS.clear()
    level._FOR_FLOAT32.clear()
    level.warn_once.cache_clear()
    os.environ.clear()
    os.environ.update(before)
    for module in [name for name in sys.modules if name.partition(".")[0] in HOMES]:
        del sys.modules[module]


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(default_path.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(default_path.logger, "propagate", False)
    caplog.set_level(logging.INFO, default_path.logger.name)
    return caplog


@pytest.fixture
def add_host(tmp_path, monkeypatch):
    """Writes a host, and returns a function that imports one of its modules."""

    def add(name="vllm_gaudi", signature=SIGNATURES["vllm-gaudi"], ops=None, old=False):
        home = tmp_path.joinpath(*HOMES[name].split("."))
        home.mkdir(parents=True)
        for package in (tmp_path / name, home):
            (package / "__init__.py").touch()
        source = f"import os\nat_import = os.environ.get('{FLAG}')\ndef flat_pa({signature}): ..."
        (home / "ops.py").write_text(ops or source)
        if not old:
            (home / "runtime.py").write_text(RUNTIME)
            (home / "environment.py").write_text("seen = []\nset_vllm_config = seen.append")
            (home / "utils.py").write_text("_fetch_by_id = False")
        if name == "vllm_gaudi":
            (tmp_path / name / "platform.py").write_text(PLATFORM)
        monkeypatch.syspath_prepend(tmp_path)
        return lambda module: importlib.import_module(f"{HOMES[name]}.{module}")

    return add


def engine(prefix_caching=False, changes=()):
    """The fields of a VllmConfig that matter here. `changes` maps dotted names to values."""
    kinds = ("use_mla", "is_hybrid", "is_attention_free", "is_encoder_decoder", "uses_alibi")
    config = SimpleNamespace(
        cache_config=SimpleNamespace(enable_prefix_caching=prefix_caching, kv_offloading_size=None),
        scheduler_config=SimpleNamespace(enable_chunked_prefill=True),
        model_config=SimpleNamespace(
            **dict.fromkeys(kinds, False),
            runner_type="generate",
            hf_text_config=SimpleNamespace(sliding_window=None),
        ),
        speculative_config=None,
        kv_transfer_config=None,
    )
    for name, value in dict(changes).items():
        *parents, field = name.split(".")
        setattr(reduce(getattr, parents, config), field, value)
    return config


def start(host, config):
    """Shows the configuration to vllm-gaudi as its front end does, and then as its worker does."""
    sys.modules["vllm_gaudi.platform"].HpuPlatform.check_and_update_config(config)
    host("environment").set_vllm_config(config)


@pytest.fixture
def gaudi3_host(add_host):
    """vllm-gaudi on a Gaudi 3. vLLM loads its platform before it loads our plugin."""
    host = add_host()
    importlib.import_module("vllm_gaudi.platform")
    os.environ["HPU_ATTN_PROFILE"] = "gaudi3"
    return host


@pytest.mark.parametrize(
    ("name", "generation"),
    [
        ("vllm_gaudi", "vllm-gaudi"),
        ("vllm_hpu_extension", "extension"),
        ("vllm_hpu_extension", "late 2024"),
    ],
)
def test_a_known_host_is_patched_with_one_line_of_log(add_host, log, name, generation):
    host = add_host(name, SIGNATURES[generation], old=generation == "late 2024")
    assert status()["hosts"][0]["generation"] == generation
    register_drop_in()
    register_drop_in()
    assert host("ops").flat_pa is flat_pa
    (line,) = log.messages
    assert f"replaced flat_pa in {name}" in line


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_moves_into_its_key_before_the_host_stores_it(
    add_host, tmp_path, dtype, poison
):
    add_host()
    write_attention(tmp_path)
    install()
    key = torch.tensor([[1, 2, 3, 4]], dtype=dtype)
    value = torch.tensor([[5, 6, 7, poison]], dtype=dtype)
    layer = importlib.import_module(BACKEND).HPUAttentionImpl(head_size=2)
    caches = torch.ones(2, 1, 2, 2, dtype=dtype)
    layer.forward(None, None, key, value=value, kv_cache=caches, slots=slice(1))
    expected = torch.tensor([[1, 2, torch.nan, torch.nan], [5, 6, 0, 0]], dtype=dtype)
    torch.testing.assert_close(caches.flatten(1), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("more", ["", ", sinks"])
def test_the_hosts_mla_is_replaced_if_it_is_known_and_its_latents_stay_finite(
    add_host, tmp_path, log, more, dtype
):
    latent = f"{FLAT.replace('position_bias', 'kv_lora_rank')}{more}"
    host = add_host(
        ops=f"def flat_pa({SIGNATURES['vllm-gaudi']}): ...\ndef flat_pa_mla({latent}): ..."
    )
    write_attention(tmp_path)
    install()
    assert (
        (host("ops").flat_pa_mla is flat_pa_mla)
        == (not more)
        == ("differs in sinks" not in log.text)
    )
    cache = torch.ones(2, 3).to(dtype)
    latents = torch.tensor([[2, torch.nan, 3], [4, 5, 6]]).to(dtype)
    host("utils").VLLMKVCache().forward(latents, cache, slice(2))
    expected = torch.tensor([[0, 0, torch.nan], [4, 5, 6]])  # The end is no part of the value.
    torch.testing.assert_close(cache.float(), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("known_attention", "host_asks", "matmul", "expected"),
    [
        (True, False, torch.matmul, Precision.DEFAULT),
        (True, True, lambda x, y, **options: None, Precision.FLOAT32),
        (True, True, lambda x, y: None, Precision.EXACT),
        (False, False, torch.matmul, Precision.EXACT),
    ],
)
def test_the_level_on_a_card_follows_the_host(
    add_host, tmp_path, log, known_attention, host_asks, matmul, expected
):
    host = add_host()
    write_attention(tmp_path)
    host("runtime").get_config = lambda: SimpleNamespace(fp32_softmax=host_asks)
    install()
    attention = importlib.import_module(BACKEND).HPUAttentionImpl
    if not known_attention:
        attention.forward = lambda self, query, packed_kv: None
    attention(head_size=2)
    assert level.level_on("meta", matmul) == (expected, False)
    assert level.level_on("cpu", matmul) == (Precision.EXACT, True)
    assert log.text.count("costlier exact level") == (not known_attention)


def test_float32_logits_are_exact_unless_the_card_was_seen_to_keep_them(add_host, tmp_path, log):
    host = add_host()
    write_attention(tmp_path)
    host("runtime").get_config = lambda: SimpleNamespace(fp32_softmax=True)
    install()
    assert level.level_on("hpu", torch.matmul) == (Precision.EXACT, False)
    importlib.import_module(BACKEND).HPUAttentionImpl(head_size=2)  # There is no card here.
    assert "could not try the float32 softmax" in log.text
    assert level.level_on("hpu", torch.matmul) == (Precision.EXACT, False)


def test_both_hosts_are_patched_when_both_are_there(add_host):
    both = add_host(), add_host("vllm_hpu_extension", SIGNATURES["extension"])
    install()
    assert [host("ops").flat_pa for host in both] == [flat_pa, flat_pa]


@pytest.mark.parametrize("word", ["", "false", " OFF "])
def test_nothing_happens_unless_asked(add_host, log, word):
    add_host()
    os.environ["HPU_ATTN_DROP_IN"] = word
    register_drop_in()
    assert "vllm_gaudi" not in sys.modules
    assert FLAG not in os.environ
    assert not log.messages


@pytest.mark.parametrize("flag", ["HPU_ATTN_DROP_IN", FLAG, "HPU_ATTN_PROFILE"])
def test_a_typo_is_an_error(add_host, flag):
    host = add_host()
    os.environ[flag] = "ture"
    with pytest.raises(InputError, match="'ture'"):
        install()
    assert host("ops").flat_pa is not flat_pa
    assert "'ture'" in status()["problems"][0]


def test_the_hosts_other_flags_are_not_ours_to_refuse(add_host):
    host = add_host()
    os.environ["VLLM_SKIP_WARMUP"] = "maybe"
    install()
    assert host("ops").flat_pa is flat_pa


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"def flat_pa({FLAT}, soft_cap, **ignored_args): ...", "which adds soft_cap"),
        (f"def flat_pa({FLAT.replace('block_bias, ', '')}): ...", "which lacks block_bias"),
        ("def flat_pa(**keywords): ...", "unknown signature"),
        ("def other(): ...", "has no flat_pa"),
        ("raise RuntimeError('wrong vLLM')", "cannot be imported (RuntimeError: wrong vLLM)"),
    ],
)
def test_an_unknown_host_is_refused_by_name_and_left_as_it_was(add_host, log, source, cause):
    add_host(ops=source)
    before = dict(os.environ)
    install()
    assert getattr(sys.modules.get("vllm_gaudi.extension.ops"), "flat_pa", None) is not flat_pa
    assert os.environ == before
    (record,) = log.records
    assert record.levelno == logging.WARNING
    assert "leaves vllm_gaudi unpatched" in record.message
    assert cause in record.message
    assert status()["problems"] == [record.message]


def test_having_no_host_is_reported(log):
    install()
    assert "neither vllm_gaudi nor vllm_hpu_extension" in log.messages[0]
    assert status()["problems"] == log.messages
    assert FLAG not in os.environ


@pytest.mark.parametrize(
    ("profile", "given", "expected"),
    [
        ("gaudi3", None, "false"),  # until an engine turns out to have no prefix caching
        ("gaudi2", None, "false"),
        ("gaudi1", None, "false"),
        ("gaudi3", "auto", "false"),
        ("gaudi3", "", "false"),
        ("gaudi3", "0", "0"),
        ("gaudi2", " Yes ", "Yes"),
    ],
)
def test_the_profile_sets_the_path_unless_the_user_did(add_host, profile, given, expected):
    host = add_host()
    os.environ.update({"HPU_ATTN_PROFILE": profile} | ({} if given is None else {FLAG: given}))
    install()
    assert host("ops").at_import == expected


def test_a_host_that_has_read_the_flag_reads_it_again(add_host):
    runtime = add_host()("runtime")
    assert runtime.reading() is None
    os.environ["HPU_ATTN_PROFILE"] = "gaudi3"
    install()
    assert runtime.reading() == "false"


@pytest.mark.parametrize(
    ("variables", "prefix_caching", "expected"),
    [
        ({}, False, "true"),
        ({}, True, "false"),
        ({FLAG: "true", default_path.MARK: "gaudi3"}, True, "false"),  # inherited by a worker
        ({FLAG: "false", default_path.MARK: "gaudi3"}, False, "true"),
        ({FLAG: "false"}, False, "false"),  # the user's own
    ],
)
def test_our_default_never_joins_contiguous_with_prefix_caching(
    add_host, variables, prefix_caching, expected
):
    host = add_host()
    os.environ.update(variables, HPU_ATTN_PROFILE="gaudi3")
    install()
    assert host("runtime").reading() == "false"
    host("environment").set_vllm_config(engine(prefix_caching))
    assert host("runtime").reading() == expected
    assert host("environment").seen == [engine(prefix_caching)]


DRAFTS = {"speculative_config": SimpleNamespace(num_speculative_tokens=3)}
CONNECTOR = {"kv_transfer_config": SimpleNamespace(kv_connector="NixlConnector")}
WRONG = [
    (DRAFTS, "speculative decoding"),
    (CONNECTOR, "a KV connector"),
    ({"cache_config.kv_offloading_size": 4}, "KV offloading"),
    ({"model_config.use_mla": True}, "MLA"),
    ({"model_config.is_hybrid": True}, "state-space"),
    ({"model_config.is_attention_free": True}, "state-space"),
    ({"model_config.uses_alibi": True}, "ALiBi"),
]
DOUBTFUL = [
    ({"model_config.is_encoder_decoder": True}, "encoder-decoder"),
    ({"model_config.runner_type": "pooling"}, "pooling"),
    ({"model_config.hf_text_config.sliding_window": 4096}, "a sliding window"),
    ({"model_config.hf_text_config.attention_chunk_size": 8192}, "chunked attention"),
]


def warnings_in(log):
    return [record.message for record in log.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("prefix_caching", "expected"), [(True, "false"), (None, "false"), (False, "true")]
)
def test_with_no_flag_set_the_host_keeps_its_prefix_caching(
    gaudi3_host, log, prefix_caching, expected
):
    install()
    start(gaudi3_host, config := engine(prefix_caching))
    assert gaudi3_host("runtime").reading() == expected
    assert config.cache_config.enable_prefix_caching is prefix_caching
    assert not warnings_in(log)


def test_an_engine_keeps_its_prefix_caching_after_one_that_had_none(gaudi3_host):
    install()
    start(gaudi3_host, engine(prefix_caching=False))
    start(gaudi3_host, config := engine(prefix_caching=True))
    assert config.cache_config.enable_prefix_caching


@pytest.mark.parametrize(("changes", "name"), WRONG + DOUBTFUL)
def test_our_default_gathers_for_a_risky_feature(gaudi3_host, log, changes, name):
    install()
    start(gaudi3_host, engine(changes=changes))
    assert gaudi3_host("runtime").reading() == os.environ[FLAG] == "false"
    assert f"{FLAG}=false, for" in log.messages[-1]
    assert name in log.messages[-1]


@pytest.mark.parametrize("changes", [DRAFTS, CONNECTOR])
@pytest.mark.parametrize(
    ("name", "generation"), [("vllm_gaudi", "vllm-gaudi"), ("vllm_hpu_extension", "extension")]
)
def test_our_default_gives_way_in_a_worker_too(add_host, name, generation, changes):
    host = add_host(name, SIGNATURES[generation])
    os.environ["HPU_ATTN_PROFILE"] = "gaudi3"
    install()
    host("environment").set_vllm_config(engine(changes=changes))
    assert host("runtime").reading() == "false"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"QUANT_CONFIG": "q.json"}, "true"),
        ({"QUANT_CONFIG": "q.json", "VLLM_DYNAMIC_KV_QUANT": "0"}, "false"),  # Any value is on.
        ({"VLLM_HPU_MULTI_MODEL_CONFIG": "models.yaml"}, "false"),
    ],
)
def test_our_default_gives_way_to_the_hosts_flags(gaudi3_host, variables, expected):
    os.environ.update(variables)
    install()
    start(gaudi3_host, engine())
    assert gaudi3_host("runtime").reading() == expected


def test_only_the_flags_that_our_kernel_makes_idle_get_a_notice(add_host, log):
    add_host()
    names = ("VLLM_FUSED_BLOCK_SOFTMAX", "VLLM_CONTIGOUS_PA", "VLLM_MERGED_PREFILL", "QUANT_CONFIG")
    os.environ.update(dict.fromkeys([*names, "VLLM_FUSED_BLOCK_SOFTMAX_ADJUSTMENT"], "1"))
    install()
    assert [warning.split()[0] for warning in warnings_in(log)] == list(names[:2])


@pytest.mark.parametrize("name", HOMES)
@pytest.mark.parametrize(("chunked", "expected"), [(True, "false"), (False, "true")])
def test_a_host_that_slices_a_prefills_context_gathers_if_prefill_is_chunked(
    add_host, tmp_path, name, chunked, expected
):
    host = add_host(name, SIGNATURES["extension"])
    tmp_path.joinpath(*HOMES[name].split("."), "utils.py").write_text("class VLLMKVCache: ...")
    os.environ["HPU_ATTN_PROFILE"] = "gaudi3"
    install()
    config = engine(changes={"scheduler_config.enable_chunked_prefill": chunked})
    host("environment").set_vllm_config(config)
    assert host("runtime").reading() == expected


@pytest.mark.parametrize("in_front_end", [True, False])
@pytest.mark.parametrize(("changes", "name"), WRONG)
def test_a_user_who_forces_a_wrong_path_is_refused(gaudi3_host, changes, name, in_front_end):
    os.environ[FLAG] = "1"
    install()
    show = gaudi3_host("environment").set_vllm_config
    if in_front_end:
        show = sys.modules["vllm_gaudi.platform"].HpuPlatform.check_and_update_config
    way_out = "hpu-attn serve" if name == "ALiBi" else f"Unset {FLAG}"
    with pytest.raises(InputError, match=f"{FLAG}=1 is refused.*{name}.*{way_out}"):
        show(engine(changes=changes))
    assert not gaudi3_host("environment").seen


def test_the_forced_path_is_refused_where_the_host_leaves_prefix_caching_on(add_host):
    host = add_host("vllm_hpu_extension", SIGNATURES["extension"])
    os.environ[FLAG] = "true"
    install()
    with pytest.raises(InputError, match="wrong results with prefix caching"):
        host("environment").set_vllm_config(engine(prefix_caching=True))


@pytest.mark.parametrize(
    ("changes", "variables"),
    [({}, {}), *((x, {}) for x, _ in DOUBTFUL), (CONNECTOR, {"VLLM_DEFRAG": "false"})],
)
def test_a_user_keeps_the_forced_path_where_no_fault_is_known(gaudi3_host, changes, variables):
    os.environ.update(variables | {FLAG: "true"})
    install()
    start(gaudi3_host, engine(True, changes))
    assert gaudi3_host("runtime").reading() == "true"


def test_without_a_device_the_host_keeps_its_default_path(add_host, log):
    host = add_host()
    os.environ["HPU_ATTN_DEVICE"] = "hpu"
    install()
    assert host("ops").flat_pa is flat_pa
    assert FLAG not in os.environ
    assert f"default for {FLAG}: The hpu device needs habana_frameworks" in log.messages[0]
    assert "needs habana_frameworks" in status()["problems"][0]


def test_status_is_json_and_changes_nothing(add_host):
    host = add_host()
    os.environ["HPU_ATTN_PROFILE"] = "gaudi3"
    before = dict(os.environ)
    entry = {"name": "vllm_gaudi", "generation": "vllm-gaudi", "patched": False, "refusal": None}
    assert json.loads(json.dumps(status())) == {
        "enabled": True,
        "hosts": [entry],
        "contiguous": True,
        "profile": "gaudi3",
        "problems": [],
    }
    assert host("ops").flat_pa is not flat_pa
    assert os.environ == before
    install()
    assert status()["hosts"][0]["patched"]


def test_status_sees_a_plugin_list_that_keeps_us_out(add_host):
    add_host()
    os.environ["VLLM_PLUGINS"] = "hpu"
    assert "Add hpu_attn_drop_in" in status()["problems"][0]
    os.environ["VLLM_PLUGINS"] = "hpu,hpu_attn_drop_in"
    assert status()["problems"] == []


LOAD_PLUGINS = """
import os
from vllm.plugins import load_general_plugins
load_general_plugins()
from habana_frameworks import machine
from vllm_gaudi.extension import ops
ours = [name for name in os.environ if name.startswith("PT_HPU")]
print(ops.flat_pa.__module__, ops.at_import, machine.module_id, ours)
"""


@pytest.mark.slow
def test_vllm_installs_it_by_the_cards_profile_without_taking_the_card(add_host, tmp_path):
    add_host()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PT_HPU")}
    variables |= {
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, Path(__file__).parents[1] / "doubles"])),
        "HABANA_DOUBLE_GENERATION": "3",
        "VLLM_LOGGING_LEVEL": "INFO",
    }
    command = [sys.executable, "-c", LOAD_PLUGINS]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "hpu_attn.compat.kernel false None []"
    line = f"replaced flat_pa in vllm_gaudi, with {FLAG}=true from the gaudi3 profile"
    assert (done.stdout + done.stderr).count(line) == 1
