import re
from pathlib import Path

import pytest

from hpu_attn.settings import IDLE_FLAGS, Settings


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


def test_a_peers_flag_without_meaning_gets_one_line():
    [notice] = Settings.from_env({"VLLM_GRAPH_PROMPT_RATIO": "0.3", "VLLM_DEFRAG": "1"}).notices()
    assert notice.startswith("VLLM_GRAPH_PROMPT_RATIO has no effect")


def test_graphs_without_buckets_are_refused():
    settings = Settings.from_env({"VLLM_ENABLE_BUCKETING": "false"})
    assert not settings.captures(by_default=True)
    with pytest.raises(ValueError, match="VLLM_ENABLE_BUCKETING"):
        settings.captures(by_default=False, asked=True)


def test_the_manual_lists_every_flag():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    listed = set(re.findall(r"`(\w+)`", page))
    assert {*Settings.flags(), *(f for f in IDLE_FLAGS if "_BUCKET_" not in f)} <= listed
