import re
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

import pytest

from hpu_attn.config.settings import IDLE_FLAGS, Settings


@pytest.mark.parametrize(
    ("texts", "meaning"),
    [
        (["true", "T", "1", "Yes", "y", " ON "], True),
        (["FALSE", "f", "0", "no", "N", "off\n"], False),
        (["auto", "AUTO", "", " "], None),
    ],
)
def test_a_switch_is_read_in_any_case_and_spacing(texts, meaning):
    for text in texts:
        assert Settings.from_env({"VLLM_CONTIGUOUS_PA": text}).contiguous is meaning


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("VLLM_CONTIGUOUS_PA", "ture"),
        ("VLLM_SKIP_WARMUP", "auto"),
        ("HPU_ATTN_DEVICE", "gpu"),
        ("HPU_ATTN_CPU_BUILD", "avx"),
        ("VLLM_GRAPH_RESERVED_MEM", "10"),
        ("VLLM_GRAPH_RESERVED_MEM", "nan"),
        ("VLLM_DEFRAG_THRESHOLD", "-1"),
        ("VLLM_DECODE_BS_BUCKET_STEP", "0"),
        ("VLLM_PROMPT_QUERY_BUCKET_PAD_PERCENT", "80"),
        ("HPU_ATTN_DECODE_GRAPHS", "1.5"),
    ],
)
def test_a_bad_value_is_named(name, text):
    with pytest.raises(ValueError, match=f"{name}='{text}' is not understood. Use "):
        Settings.from_env({name: text})


@pytest.mark.parametrize(
    ("text", "build"), [("", None), ("Auto", None), (" AVX512_bf16", "avx512_bf16")]
)
def test_the_fused_kernels_build_may_be_named(text, build):
    assert Settings.from_env({"HPU_ATTN_CPU_BUILD": text}).cpu_build == build


def notices(**environ):
    return Settings.from_env(environ).notices(environ)


def test_an_older_name_of_a_bucket_range_stands_in_for_an_unset_newer_one():
    older = {"VLLM_PROMPT_SEQ_BUCKET_MIN": "8", "VLLM_PROMPT_SEQ_BUCKET_MAX": "64"}
    ranges = Settings.from_env(older | {"VLLM_PROMPT_QUERY_BUCKET_MAX": "32"}).bucket_ranges
    assert ranges == {"VLLM_PROMPT_QUERY_BUCKET_MIN": 8, "VLLM_PROMPT_QUERY_BUCKET_MAX": 32}
    assert not notices(**older)


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("VLLM_GRAPH_PROMPT_RATIO", "0.3", "has no effect"),
        ("QUANT_CONFIG", "q.json", "use --kv-cache-dtype fp8"),
        ("VLLM_DECODE_BS_BUCKET_LIMIT", "4", "use HPU_ATTN_DECODE_GRAPHS"),
        ("VLLM_BATCH_INVARIANT", "1", "has no effect"),
        ("VLLM_COMPUTE_NANS_IN_LOGITS", "1", "has no effect"),
        ("PT_ENABLE_INT64_SUPPORT", "0", "holds int64 tensors as int32"),
        ("VLLM_CONTIGOUS_PA", "false", "Did you mean VLLM_CONTIGUOUS_PA?"),
        ("vllm_skip_warmup", "1", "Did you mean VLLM_SKIP_WARMUP?"),
        ("HPU_ATTN_DROPIN", "1", "Did you mean HPU_ATTN_DROP_IN?"),
        ("VLLM_DECODE_GRAPHS", "9", "Did you mean HPU_ATTN_DECODE_GRAPHS?"),
        ("VLLM_DECODE_BLOCKS_BUCKET_MAX", "9", "Did you mean VLLM_DECODE_BLOCK_BUCKET_MAX?"),
    ],
)
def test_a_variable_that_does_not_do_what_it_says_gets_one_line(name, text, advice):
    [notice] = notices(**{name: text}, VLLM_DEFRAG="1")
    assert notice.startswith(f"{name} ")
    assert advice in notice


def test_a_variable_that_asks_for_nothing_gets_none():
    assert not notices(VLLM_BATCH_INVARIANT="0", PT_ENABLE_INT64_SUPPORT="1", QUANT_CONFIG="")
    assert not notices(HPU_ATTN_KV_POOL_URL_0="x", HPU_ATTN_PATH_SET_BY="x", DEVICE="x")


def test_any_slip_of_one_letter_in_a_flag_is_noticed():
    for flag in Settings.flags():
        for at in range(len(flag) - 5, len(flag)):
            [notice] = notices(**{flag[:at] + flag[at + 1 :]: "1"})
            assert notice.endswith(f"Did you mean {flag}?")


def test_none_of_vllms_own_variables_is_taken_for_a_typo():
    source = Path(find_spec("vllm").origin).with_name("envs.py").read_text()
    names = set(re.findall(r'"(VLLM_\w+)":', source))
    assert len(names) > 100
    assert not notices(**dict.fromkeys(names, "0"))


def test_the_value_of_a_misspelt_flag_stays_out_of_vllms_configuration():
    assert not Settings.from_env({"HPU_ATTN_PROFIL": "x"}).given


def test_graphs_without_buckets_are_refused():
    settings = Settings.from_env({"VLLM_ENABLE_BUCKETING": "false"})
    assert not settings.captures(by_default=True)
    with pytest.raises(ValueError, match="VLLM_ENABLE_BUCKETING"):
        settings.captures(by_default=False, asked=True)


def test_the_manual_lists_every_flag():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "configuration.md").read_text() + (docs / "buckets.md").read_text()
    listed = re.findall(r"`([A-Z][\w*]+)`", page)
    assert set(Settings.flags()) <= set(listed)
    assert [name for name in IDLE_FLAGS if not any(fnmatch(name, x) for x in listed)] == []
