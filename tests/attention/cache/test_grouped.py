import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_attn import native, store_kv_block, store_kv_block_metadata
from hpu_attn.device.registry import device_for

SLOTS = [6, 7, 8, 9, -1, 10, 20, 21, 3, -1]


@pytest.fixture(autouse=True)
def _implementation(kernel, monkeypatch):
    if kernel == "portable":
        monkeypatch.setattr(native, "library", lambda: None)


def poisoned_groups(size, device="cpu"):
    return [torch.full((size,), 99, dtype=torch.int32, device=device) for _ in range(3)]


@st.composite
def slot_lists(draw):
    """Runs of distinct slots below 60, with skipped tokens between and inside them."""
    slots = []
    for start, count in draw(
        st.lists(st.tuples(st.integers(-3, 50), st.integers(1, 9)), max_size=6)
    ):
        slots += [-1 if slot in slots else slot for slot in range(start, start + count)]
    return slots


def groups_by_hand(slots, block_size):
    groups = []
    for token, slot in enumerate(slots):
        if slot > 0 and token and slots[token - 1] == slot - 1 and slot % block_size:
            groups[-1][0] += 1
        elif slot >= 0:
            groups.append([1, token, slot])
    return groups


def test_slots_are_grouped_as_worked_by_hand(device):
    groups = poisoned_groups(10, device)
    store_kv_block_metadata(torch.tensor(SLOTS, device=device), *groups, 4)
    expected = [2, 2, 1, 2, 1], [0, 2, 5, 6, 8], [6, 8, 10, 20, 3]
    assert [x.tolist() for x in groups] == [column + [0] * 5 for column in expected]


@given(
    slots=slot_lists(),
    block_size=st.sampled_from([1, 3, 4, 12]),
    spare=st.integers(0, 3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e4m3fn]),
    step=st.integers(1, 2),
)
def test_any_slots_are_grouped_and_written(device, slots, block_size, spare, dtype, step):
    groups = poisoned_groups(len(slots) + spare, device)
    store_kv_block_metadata(
        torch.tensor(slots, dtype=torch.int32, device=device), *groups, block_size
    )
    by_hand = groups_by_hand(slots, block_size)
    assert torch.stack(groups, 1).tolist() == by_hand + [[0, 0, 0]] * (
        len(groups[0]) - len(by_hand)
    )

    key = torch.randn(len(slots) * step, 2, 3).to(device, dtype)[::step]
    cache = torch.randn(60 // block_size, block_size, 2, 3).to(device, dtype)
    expected = cache.float().cpu().flatten(0, 1).clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            expected[slot] = key[token].float().cpu()
    store_kv_block(key, cache, *groups, block_size)
    assert torch.equal(cache.float().cpu().flatten(0, 1), expected)


def test_a_replay_follows_the_devices_slots(device):
    slots, groups = torch.full((10,), -1, device=device), poisoned_groups(10, device)
    key, cache = torch.zeros(10, 1, device=device), torch.zeros(6, 4, 1, device=device)

    def program():
        store_kv_block_metadata(slots, *groups, 4)
        store_kv_block(key, cache, *groups, 4)

    replay = device_for(device).graphs.capture(program)
    for turn, now in enumerate([SLOTS, list(range(12, 22)), SLOTS[::-1], [-1] * 10]):
        slots.copy_(torch.tensor(now))
        key.copy_(torch.arange(10)[:, None] + 10 * turn)
        for output in (cache, *groups):
            output.fill_(-5)
        replay()
        written = {slot: token + 10 * turn for token, slot in enumerate(now)}
        assert cache.flatten().tolist() == [written.get(slot, -5) for slot in range(24)]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (poisoned_groups(9), "holds 9 groups but 10 tokens"),
        (poisoned_groups(10)[:2] + poisoned_groups(11)[:1], "group_key_cache_idx has size 11"),
        ([x.long() for x in poisoned_groups(10)], "dtype torch.int64"),
    ],
)
def test_unfit_outputs_are_refused_before_any_write(groups, message):
    with pytest.raises(ValueError, match=message):
        store_kv_block_metadata(torch.tensor(SLOTS), *groups, 4)
    assert all((x == 99).all() for x in groups)


@pytest.mark.parametrize(
    ("key", "cache", "message"),
    [
        (
            torch.ones(10, 2),
            torch.zeros(5, 4, 2),
            "Group 3 copies 2 tokens from token 6 to slot 20",
        ),
        (torch.ones(7, 2), torch.zeros(6, 4, 2), "out of range for 7 tokens"),
        (torch.ones(10, 2), torch.zeros(3, 8, 2), "block_size=4"),
        (torch.ones(10, 2).half(), torch.zeros(6, 4, 2), "torch.float16"),
    ],
)
def test_an_unfit_cache_is_refused_before_any_write(key, cache, message):
    groups = poisoned_groups(10)
    store_kv_block_metadata(torch.tensor(SLOTS), *groups, 4)
    with pytest.raises(ValueError, match=message):
        store_kv_block(key, cache, *groups, 4)
    assert not cache.any()
