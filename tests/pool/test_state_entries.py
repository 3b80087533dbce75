"""Entries of recurrent states, which have format 2, and their keys."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hpu_attn.cli.main import main
from hpu_attn.pool.entry import StateTensor, decode, decode_states, encode_states, verify
from hpu_attn.pool.header import STATE_FORMAT, EntryError, sealed
from hpu_attn.pool.keys import HybridSpace
from hpu_attn.pool.labels import label_of
from tests.pool.pooled import opened, put

# Never regenerate this file: it stands for the entries that users have stored.
FORMAT_2 = (Path(__file__).parents[1] / "fixtures/pool_entry_format_2.kv").read_bytes()
SPACE = HybridSpace(
    model="model",
    dtype="bfloat16",
    cache_dtype="bfloat16",
    block_size=4,
    kv_heads=1,
    tp_size=2,
    stage_layers=(0, 1),
    layerwise=False,
    state_layers=(2, 1),
    state_dtypes=("float32", "bfloat16"),
)
[KEY] = SPACE.state_keys_of_rank("00", pp_rank=0, tp_rank=1)
TENSORS = [StateTensor(torch.float32, (1, 2, 2)), StateTensor(torch.bfloat16, (3, 2))]
RECURRENT = torch.arange(8.0).view(2, 4)
CONV = -torch.arange(12).bfloat16().view(2, 6)


def as_bytes(recurrent=RECURRENT, conv=CONV):
    return torch.cat([recurrent.view(torch.uint8), conv.view(torch.uint8)], 1)


def decoded(entry, key=KEY, tensors=TENSORS):
    states = torch.zeros_like(as_bytes())
    decode_states(key, entry, states, tensors)
    return states


def assert_refused(entry):
    with pytest.raises(EntryError):
        decoded(entry)
    with pytest.raises(EntryError):
        verify(KEY, entry)


def test_format_2_is_read_and_written_under_its_key():
    assert torch.equal(decoded(FORMAT_2), as_bytes())
    assert encode_states(KEY, as_bytes(), TENSORS) == FORMAT_2
    verify(KEY, FORMAT_2)


def test_each_tensor_rank_has_keys_for_states_and_a_stage_only_for_its_kinds():
    prefix = f"hpu_attn:{SPACE.name}"
    name = hashlib.sha256(b"\0state").hexdigest()
    assert SPACE.keys_of_block("00") == [f"{prefix}:1:0:all:00"]
    ranks = ["0:0", "0:1", "1:0", "1:1"]
    assert SPACE.state_keys_of_block("00") == [f"{prefix}:{rank}:all:{name}" for rank in ranks]
    by_layer = replace(SPACE, layerwise=True).state_keys_of_block("00")
    assert [key.split(":")[4] for key in by_layer] == ["0", "1", "0", "1", "2", "2"]
    assert replace(SPACE, state_dtypes=("bfloat16", "bfloat16")).name != SPACE.name


def test_every_truncation_and_every_flipped_bit_is_caught():
    for length in range(len(FORMAT_2)):
        assert_refused(FORMAT_2[:length])
    for bit in range(8 * len(FORMAT_2)):
        entry = bytearray(FORMAT_2)
        entry[bit // 8] ^= 1 << bit % 8
        assert_refused(entry)


@pytest.mark.parametrize("tensor", ["recurrent", "conv"])
@pytest.mark.parametrize("number", [torch.nan, -torch.inf])
def test_a_state_that_is_not_finite_is_refused(tensor, number):
    tensors = {"recurrent": RECURRENT.clone(), "conv": CONV.clone()}
    tensors[tensor][-1, -1] = number
    assert_refused(encode_states(KEY, as_bytes(**tensors), TENSORS))


@pytest.mark.parametrize(
    "change",
    [
        {"key": "another"},
        {"layers": 1},
        {"layers": "2"},
        {"dtype": "float32"},
        {"dtype": ["int32", "bfloat16"]},
        {"shape": [[1, 2, 2]]},
        {"shape": [4, 6]},
        {"dtype": [], "shape": []},
    ],
)
def test_a_header_that_does_not_describe_its_numbers_is_refused(change):
    header = {"key": KEY, "dtype": ["float32", "bfloat16"], "shape": [[1, 2, 2], [3, 2]]}
    header["layers"] = 2
    numbers = as_bytes().flatten().numpy().data
    assert sealed(STATE_FORMAT, header, numbers) == FORMAT_2
    assert_refused(sealed(STATE_FORMAT, header | change, numbers))


def test_states_are_not_loaded_as_other_states_or_as_k_and_v():
    with pytest.raises(EntryError):
        decoded(FORMAT_2, tensors=TENSORS[::-1])
    with pytest.raises(EntryError):
        decode(KEY, FORMAT_2, torch.zeros(1, 2, 7, 1, 1))


def test_the_pool_commands_show_verify_and_purge_states(tmp_path, capsys):
    def run(*arguments, status=0):
        assert main(["pool", *arguments]) == status
        return capsys.readouterr().out

    url = str(tmp_path)
    [other] = SPACE.state_keys_of_rank("00", pp_rank=0, tp_rank=0)
    with opened(url) as store:
        put(store, {KEY: FORMAT_2, other: encode_states(other, as_bytes(), TENSORS)[:-1]})
        store.label({SPACE.name: label_of(SPACE, "owner/hybrid")})
    assert "TP 2, PP 2, with recurrent states" in run("show", url)
    verified = json.loads(run("verify", url, "--json", status=1))
    assert (verified["entries"], verified["damaged"], verified["later_format"]) == (2, 1, 0)
    assert json.loads(run("purge", url, "--model", "owner/hybrid", "--json"))["removed"] == 2
