import hashlib
import struct
from dataclasses import fields, replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn.pool.keys import KeySpace, PlacedImage, block_hashes, digest_of, first_parent
from hpu_attn.pool.lookup import held_blocks, hit_tokens
from hpu_attn.pool.weights import file_digests

SPACE = KeySpace("model", "float32", "float32", 4, 2, 4, (2, 1), False)


def sha256(data):
    return hashlib.sha256(data).digest()


def test_keys_are_as_the_docs_specify():
    first = sha256(sha256(b'{"salt":null}') + b"\1" + bytes(7) + b"\0\1" + bytes(6))
    second = sha256(first + b"\3" + bytes(7) + b"\4" + bytes(7))
    assert [*block_hashes(first_parent(None), [1, 256, 3, 4, 5], 2)] == [first.hex(), second.hex()]
    name = sha256(
        b'{"block_size":4,"cache_dtype":"float32","dtype":"float32","kv_heads":2,'
        b'"layerwise":true,"model":"model","stage_layers":[2,1],"tp_size":4}'
    ).hex()[:32]
    layerwise = replace(SPACE, layerwise=True)
    assert layerwise.keys_of_rank("ab", pp_rank=1, tp_rank=3) == [f"hpu_attn:{name}:1:1:2:ab"]


def test_an_image_enters_the_block_in_which_it_starts_as_the_docs_specify():
    tokens = [1, 2, 3, 4, 5, 6]
    first, *_ = block_hashes(first_parent(None), tokens, 2)
    second = sha256(bytes.fromhex(first) + struct.pack("<qqq", 3, 4, 1) + b"\xab" * 32)
    third = sha256(second + struct.pack("<qq", 5, 6))
    hashes = block_hashes(first_parent(None), tokens, 2, [PlacedImage(3, "ab" * 32)])
    assert [*hashes] == [first, second.hex(), third.hex()]
    assert [*block_hashes(second.hex(), [5, 6], 2, [PlacedImage(-1, "ab" * 32)])] == [third.hex()]


@pytest.mark.parametrize("name", [field.name for field in fields(KeySpace)])
def test_each_field_changes_every_key(name):
    value = getattr(SPACE, name)
    other = replace(SPACE, **{name: True if value is False else value * 2})
    assert not {*other.keys_of_block("ab")} & {*SPACE.keys_of_block("ab")}


@given(st.text(), st.text(min_size=1), st.text())
def test_text_cannot_move_from_one_field_to_the_next(a, b, c):
    assert digest_of([a + b, c]) != digest_of([a, b + c])
    assert len({first_parent(a + b), first_parent(a), first_parent(None)}) == 3


@given(st.lists(st.integers(0, 2**31), min_size=1, max_size=30), st.integers(1, 5), st.data())
def test_a_changed_token_changes_its_block_and_all_later_ones(tokens, size, data):
    at = data.draw(st.integers(0, len(tokens) - 1))
    changed = [*tokens[:at], tokens[at] + 1, *tokens[at + 1 :]]
    ours, theirs = ([*block_hashes(first_parent(None), t, size)] for t in (tokens, changed))
    same = [a == b for a, b in zip(ours, theirs, strict=True)]
    assert same == [i < at // size for i in range(len(tokens) // size)]


class Keys(set):
    def holds(self, groups):
        return [self.issuperset(group) for group in groups]


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2, 8])
@pytest.mark.parametrize("stage_layers", [(5,), (3, 2), (1, 2, 1, 1)])
@pytest.mark.parametrize("tp", [1, 2, 4])
def test_any_missing_entry_ends_the_hit_at_its_block(tp, stage_layers, kv_heads, layerwise):
    space = KeySpace("model", "float32", "float32", 4, kv_heads, tp, stage_layers, layerwise)
    hashes = [*block_hashes(first_parent(None), range(20), 4)]
    written = [
        (number, key)
        for (number, hash), pp_rank, tp_rank in product(
            enumerate(hashes), range(len(stage_layers)), range(tp)
        )
        if space.saves(tp_rank, number)
        for key in space.keys_of_rank(hash, pp_rank, tp_rank)
    ]
    store = Keys(key for _, key in written)
    per_block = min(tp, kv_heads) * (5 if layerwise else len(stage_layers))
    assert len(written) == len(store) == 5 * per_block
    assert hit_tokens(held_blocks(store, [space], hashes), 4, 22) == 20
    for number, key in written:
        assert hit_tokens(held_blocks(Keys(store - {key}), [space], hashes), 4, 22) == 4 * number


def test_each_block_comes_from_the_first_key_space_that_has_all_of_it():
    old = replace(SPACE, model="as released")
    keys = [*old.keys_of_block("a"), *SPACE.keys_of_block("b"), *old.keys_of_block("b")]
    keys += [*SPACE.keys_of_block("c")[:2], *old.keys_of_block("c")[2:]]
    assert held_blocks(Keys(keys), [SPACE, old], ["a", "b", "c"]) == [old, SPACE, None]


def test_ranks_with_the_same_heads_share_keys_and_take_turns():
    keys = [SPACE.keys_of_rank("ab", 0, rank) for rank in range(4)]
    assert keys[0] == keys[1] != keys[2] == keys[3]
    savers = [[rank for rank in range(4) if SPACE.saves(rank, block)] for block in (6, 7)]
    assert savers == [[0, 2], [1, 3]]


def test_hits_leave_one_token_and_start_after_the_local_prefix():
    assert hit_tokens([True, True], 4, 8) == 7
    assert hit_tokens([], 4, 3) == 0
    assert hit_tokens([False, True, True, False, True], 4, 21, first_block=1) == 12


def test_a_folders_identity_covers_weights_and_code_only(tmp_path):
    for name in ("a.safetensors", "model.py", "README.md"):
        (tmp_path / name).write_text(name)
    (tmp_path / "folder.bin").mkdir()
    expected = {name: sha256(name.encode()).hex() for name in ("a.safetensors", "model.py")}
    assert file_digests(tmp_path) == expected
