"""Cache writes by groups: runs of tokens with consecutive slots inside one block.

Both steps work on the device's own tensors, in place and with no host sync, so a graph can hold
them. On the CPU they are compiled loops, and a group is one memcpy.
"""

import torch
from torch import Tensor

from hpu_attn.attention import native
from hpu_attn.attention.cache.layout import check_indices
from hpu_attn.config.errors import InputError, positive_int
from hpu_attn.device.custom_ops import define_operator
from hpu_attn.device.graph_backend import readable_on_host
from hpu_attn.device.integers import select

_GROUP_NAMES = ("group_len", "group_key_idx", "group_key_cache_idx")


def store_kv_block_metadata(
    slot_mapping: Tensor,
    group_len: Tensor,
    group_key_idx: Tensor,
    group_key_cache_idx: Tensor,
    block_size: int,
) -> None:
    """Fill in each group's length, first token and first slot, and zero the rest.

    The outputs are int32, of one size, with room for a group per token. Negative slots are skipped.
    """
    block_size = positive_int("block_size", block_size)
    check_indices("slot_mapping", slot_mapping, (torch.int32, torch.int64))
    groups = (group_len, group_key_idx, group_key_cache_idx)
    _check_groups(groups, slot_mapping.device)
    if len(group_len) < len(slot_mapping):
        raise InputError(
            f"group_len holds {len(group_len)} groups but {len(slot_mapping)} tokens can form "
            f"{len(slot_mapping)}. Size the outputs by tokens, not by requests."
        )
    find = _FIND_GROUPS if is_compiled(*groups) else _find_groups
    find(slot_mapping.long().contiguous(), *groups, block_size)


def store_kv_block(
    key_in: Tensor,
    key_cache_in: Tensor,
    group_len: Tensor,
    group_key_idx: Tensor,
    group_key_cache_idx: Tensor,
    block_size: int,
) -> None:
    """Copy `key_in` [tokens, ...] into `key_cache_in` [blocks, block_size, ...] by those groups.

    A group out of range is an error on the CPU. An accelerator skips its tokens rather than stall.
    """
    block_size = positive_int("block_size", block_size)
    for name, tensor in (("key_in", key_in), ("key_cache_in", key_cache_in)):
        if not isinstance(tensor, Tensor) or not tensor.dim():
            raise InputError(f"{name} must be a tensor of rows, not {tensor!r:.60}.")
    if key_cache_in.shape[1:] != (block_size, *key_in.shape[1:]):
        raise InputError(
            f"key_cache_in has shape {list(key_cache_in.shape)}, but block_size={block_size} and "
            f"key_in {list(key_in.shape)} need [blocks, *{[block_size, *key_in.shape[1:]]}]."
        )
    if (key_in.dtype, key_in.device) != (key_cache_in.dtype, key_cache_in.device):
        raise InputError(
            f"key_in is {key_in.dtype} on {key_in.device} but key_cache_in is "
            f"{key_cache_in.dtype} on {key_cache_in.device}."
        )
    groups = (group_len, group_key_idx, group_key_cache_idx)
    _check_groups(groups, key_in.device)
    if is_compiled(key_cache_in, *groups):
        _COPY_GROUPS(key_in.detach(), key_cache_in, *groups)
        return
    if readable_on_host(group_len):
        _check_ranges(key_in, key_cache_in, *groups)
    if len(key_in) and len(group_len) and len(key_cache_in):
        _copy_groups(key_in.detach(), key_cache_in, *groups)


def is_compiled(*tensors: Tensor) -> bool:
    """Whether the compiled loops can serve these tensors."""
    return all(x.is_cpu and x.is_contiguous() for x in tensors) and native.library() is not None


def _check_groups(groups: tuple[Tensor, ...], device: torch.device) -> None:
    for name, tensor in zip(_GROUP_NAMES, groups, strict=True):
        check_indices(name, tensor, (torch.int32,))
        if tensor.device != device:
            raise InputError(f"{name} is on device {tensor.device} but the input is on {device}.")
        if len(tensor) != len(groups[0]):
            raise InputError(f"{name} has size {len(tensor)} but group_len has {len(groups[0])}.")


def _check_ranges(source: Tensor, cache: Tensor, *groups: Tensor) -> None:
    length, token, slot = (tensor.numpy().astype("int64") for tensor in groups)
    slots = len(cache) * cache.shape[1]
    inside = (token >= 0) & (token + length <= len(source)) & (slot >= 0) & (slot + length <= slots)
    if (wrong := (length < 0) | ((length > 0) & ~inside)).any():
        i = wrong.argmax()
        raise InputError(
            f"Group {i} copies {length[i]} tokens from token {token[i]} to slot {slot[i]}, out of "
            f"range for {len(source)} tokens and {slots} slots."
        )


def _find_groups(slots: Tensor, length: Tensor, token: Tensor, slot: Tensor, size: int) -> None:
    follows = (slots[1:] == slots[:-1] + 1) & (slots[1:] % size != 0)
    edge = follows.new_zeros(min(1, len(slots)))
    starts = (slots >= 0) & ~torch.cat([edge, follows])
    ends = (slots >= 0) & ~torch.cat([follows, edge])
    group = starts.int().cumsum(0) - 1
    tokens = torch.arange(len(slots), device=slots.device, dtype=torch.int32)

    def by_group(marked: Tensor, numbers: Tensor) -> Tensor:
        """The marked token's number for each group. The others land in one more cell."""
        indices = select(marked, group, len(length))
        return length.new_zeros(len(length) + 1).index_copy(0, indices, numbers)[:-1]

    first = by_group(starts, tokens)
    length.copy_(by_group(ends, tokens + 1) - first)
    token.copy_(first)
    slot.copy_(by_group(starts, slots.int()))


def _copy_groups(
    source: Tensor, cache: Tensor, length: Tensor, token: Tensor, slot: Tensor
) -> None:
    count, size = len(source), cache.shape[1]
    tokens = torch.arange(count, device=source.device)
    firsts = select((length > 0) & (token >= 0) & (token < count), token, count).long()
    starts = length.new_zeros(count + 1).index_copy(0, firsts, torch.ones_like(length))[:-1]
    group = (starts.cumsum(0) - 1).clamp(min=0)
    offset = tokens - token.index_select(0, group)
    slots = slot.index_select(0, group) + offset
    written = (offset >= 0) & (offset < length.index_select(0, group))
    written = written & (slots >= 0) & (slots < len(cache) * size)
    # The caller's cache has no scratch slot, so a skipped token repeats a write that happens
    # anyway. If none does, slot 0 gets its own content, which is appended as the last row.
    stand_in = select(written, tokens, count).amin()
    rows = select(written, tokens, stand_in)
    slots = torch.cat([slots, slots.new_zeros(1)]).index_select(0, rows)
    content = torch.cat([source, cache[0, :1]]).index_select(0, rows)
    cache.index_put_((slots // size, slots % size), content)


def _find_compiled(slots: Tensor, length: Tensor, token: Tensor, slot: Tensor, size: int) -> None:
    native.call("find_groups", slots, length, token, slot, len(slots), len(length), size)


def _copy_compiled(
    source: Tensor, cache: Tensor, length: Tensor, token: Tensor, slot: Tensor
) -> None:
    row_bytes = source.shape[1:].numel() * source.element_size()
    source = source if source[:1].is_contiguous() else source.contiguous()
    pitch = source.stride(0) * source.element_size()
    sizes = (len(length), len(source), len(cache) * cache.shape[1], row_bytes, pitch)
    if not native.call("copy_groups", source, cache, length, token, slot, *sizes):
        _check_ranges(source, cache, length, token, slot)


_FIND_GROUPS = define_operator(
    "find_groups", _find_compiled, fake=lambda *_: None, mutates=("length", "token", "slot")
)
_COPY_GROUPS = define_operator(
    "copy_groups", _copy_compiled, fake=lambda *_: None, mutates=("cache",)
)
