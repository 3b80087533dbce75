"""Adapters' files, and the engine core's list of those that are loaded."""

from pathlib import Path

import pytest
import torch

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.lora.files import read_adapter
from hpu_attn.vllm_plugin.lora.registry import Outcome, Registry
from tests.adapters import WEIGHTS, write_adapter

A, B = (f"base_model.model.model.layers.0.q_proj.lora_{x}.weight" for x in "AB")
GOOD = {A: torch.ones(4, 6), B: torch.ones(5, 4)}


def read(folder, tensors=GOOD, **config):
    path = write_adapter(folder, tensors, **{"r": 4, "lora_alpha": 6} | config)
    return read_adapter(path, 8, torch.float16)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 1.5),
        ({"use_rslora": True}, 3),
        ({"r": 64, "rank_pattern": {"k_proj": 2, "q_proj": 4}}, 1.5),
        ({"alpha_pattern": {"proj": 100, r"layers\.\d\.q_proj": 2}}, 0.5),
        ({"alpha_pattern": {"^model.layers.0.q_proj": 1}}, 0.25),
    ],
)
def test_the_scale_follows_the_configuration(tmp_path, config, scale):
    a, b = read(tmp_path, **config).modules["model.layers.0.q_proj"]
    assert (b @ a == 4 * scale).all()


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (GOOD, {"use_dora": True}, "use_dora=True"),
        (GOOD | {"lm_head.weight": torch.ones(5, 6)}, {"modules_to_save": ["lm_head"]}, "lm_head"),
        (GOOD, {"bias": "all"}, "bias='all'"),
        (GOOD, {"peft_type": "IA3"}, "peft_type='IA3'"),
        (GOOD, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        (GOOD, {"r": 0}, "r=0"),
        (GOOD, {"r": 2}, r"ranks \(4, 4\), but r is 2"),
        (GOOD, {"r": 16}, "above --max-lora-rank 8"),
        (GOOD, {"lora_alpha": None}, "lora_alpha=None"),
        (GOOD, {"lora_alpha": 1e6}, "not finite in torch.float16"),
        (GOOD | {B: torch.full((5, 4), torch.nan)}, {}, "not finite"),
        (GOOD | {A: torch.ones(4)}, {}, "matrices of floats"),
        ({A: GOOD[A]}, {}, "both lora_A and lora_B"),
        ({"model.embed_tokens.lora_embedding_A": GOOD[A]}, {}, "embed_tokens.lora_embedding_A"),
        ({}, {}, "no weights"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, tensors, config, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, tensors, **config)


def test_the_digest_is_that_of_the_content(tmp_path):
    first, copy = read(tmp_path / "first").digest, read(tmp_path / "copy").digest
    others = read(tmp_path, lora_alpha=7), read(tmp_path, GOOD | {A: 2 * GOOD[A]})
    assert first == copy
    assert len({first, *(other.digest for other in others)}) == 3


def test_torchs_format_is_read_as_tensors_only(tmp_path):
    expected = read(tmp_path).modules
    (tmp_path / WEIGHTS).unlink()
    torch.save(GOOD, tmp_path / "adapter_model.bin")
    torch.testing.assert_close(read_adapter(str(tmp_path), 8, torch.float16).modules, expected)
    torch.save(GOOD | {"object": Path()}, tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match=r"adapter_model\.bin cannot be read"):
        read_adapter(str(tmp_path), 8, torch.float16)


def test_ranks_that_read_different_files_load_nothing():
    registry = Registry(lambda method, args: [Outcome("old"), Outcome("new")], set, 1)
    with pytest.raises(InputError, match=r"'sql'.*different files"):
        registry.load(1, "sql", "folder", again=False)
    assert registry.ids() == set()
