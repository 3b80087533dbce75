"""Cache writes by groups: runs of tokens with consecutive slots inside one block.

Both steps work on the device's own tensors, in place and with no host sync, so a graph can hold
them. On the CPU they are compiled loops, and a group is one memcpy.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_attn import native
from hpu_attn.attention.cache.layout import check_indices
from hpu_attn.config.errors import InputError, positive_int
from hpu_attn.device.custom_ops import define_operator
from hpu_attn.device.graph_backend import readable_on_host
from hpu_attn.device.integers import select

_GROUP_NAMES = ("group_len", "group_key_idx", "group_key_cache_idx")


class _Groups(NamedTuple):
    """Each is int32, with a number for each group. Unused groups at the end have length 0."""

    lengths: Tensor
    first_tokens: Tensor
    first_slots: Tensor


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
    groups = _Groups(group_len, group_key_idx, group_key_cache_idx)
    _check_groups(groups, slot_mapping.device)
    if len(group_len) < len(slot_mapping):
        raise InputError(
            f"group_len holds {len(group_len)} groups but {len(slot_mapping)} tokens can form "
            f"{len(slot_mapping)}. Size the outputs by tokens, not by requests."
        )
    slots = slot_mapping.long().contiguous()
    if is_compiled(*groups):
        _FIND_GROUPS(slots, *groups, block_size)
    else:
        _find_groups(slots, groups, block_size)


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
    groups = _Groups(group_len, group_key_idx, group_key_cache_idx)
    _check_groups(groups, key_in.device)
    if is_compiled(key_cache_in, *groups):
        _COPY_GROUPS(key_in.detach(), key_cache_in, *groups)
        return
    if readable_on_host(group_len):
        _check_ranges(key_in, key_cache_in, groups)
    if len(key_in) and len(group_len) and len(key_cache_in):
        _copy_groups(key_in.detach(), key_cache_in, groups)


def is_compiled(*tensors: Tensor) -> bool:
    """Whether the compiled loops can serve these tensors."""
    suitable = all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors)
    return suitable and native.library() is not None


def _check_groups(groups: _Groups, device: torch.device) -> None:
    for name, tensor in zip(_GROUP_NAMES, groups, strict=True):
        check_indices(name, tensor, (torch.int32,))
        if tensor.device != device:
            raise InputError(f"{name} is on device {tensor.device} but the input is on {device}.")
        capacity = len(groups.lengths)
        if len(tensor) != capacity:
            raise InputError(f"{name} has size {len(tensor)} but group_len has {capacity}.")


def _check_ranges(source: Tensor, cache: Tensor, groups: _Groups) -> None:
    lengths, first_tokens, first_slots = (tensor.numpy().astype("int64") for tensor in groups)
    num_slots = len(cache) * cache.shape[1]
    in_source = (first_tokens >= 0) & (first_tokens + lengths <= len(source))
    in_cache = (first_slots >= 0) & (first_slots + lengths <= num_slots)
    is_wrong = (lengths < 0) | ((lengths > 0) & ~(in_source & in_cache))
    if is_wrong.any():
        i = is_wrong.argmax()
        raise InputError(
            f"Group {i} copies {lengths[i]} tokens from token {first_tokens[i]} to slot "
            f"{first_slots[i]}, out of range for {len(source)} tokens and {num_slots} slots."
        )


def _find_groups(slots: Tensor, groups: _Groups, block_size: int) -> None:
    """Fill in `groups` by tensor operations of static shapes."""
    continues = (slots[1:] == slots[:-1] + 1) & (slots[1:] % block_size != 0)
    edge = continues.new_zeros(min(1, len(slots)))
    starts_group = (slots >= 0) & ~torch.cat([edge, continues])
    ends_group = (slots >= 0) & ~torch.cat([continues, edge])
    group_by_token = starts_group.int().cumsum(0) - 1
    tokens = torch.arange(len(slots), device=slots.device, dtype=torch.int32)
    capacity = len(groups.lengths)

    def by_group(is_marked: Tensor, by_token: Tensor) -> Tensor:
        """Return the number of each group's marked token. The others land in a spare element."""
        targets = select(is_marked, group_by_token, capacity)
        return groups.lengths.new_zeros(capacity + 1).index_copy(0, targets, by_token)[:-1]

    first_tokens = by_group(starts_group, tokens)
    groups.lengths.copy_(by_group(ends_group, tokens + 1) - first_tokens)
    groups.first_tokens.copy_(first_tokens)
    groups.first_slots.copy_(by_group(starts_group, slots.int()))


def _copy_groups(source: Tensor, cache: Tensor, groups: _Groups) -> None:
    """Find each token's slot from the groups, and write all tokens by one scatter."""
    lengths, first_tokens, first_slots = groups
    num_tokens = len(source)
    block_size = cache.shape[1]
    tokens = torch.arange(num_tokens, device=source.device)

    # A token belongs to the last group that starts at or before it.
    is_used = (lengths > 0) & (first_tokens >= 0) & (first_tokens < num_tokens)
    starts = select(is_used, first_tokens, num_tokens).long()
    starts_group = lengths.new_zeros(num_tokens + 1).index_copy(0, starts, torch.ones_like(lengths))
    group_by_token = (starts_group[:-1].cumsum(0) - 1).clamp(min=0)
    offsets = tokens - first_tokens.index_select(0, group_by_token)
    slots = first_slots.index_select(0, group_by_token) + offsets
    is_written = (offsets >= 0) & (offsets < lengths.index_select(0, group_by_token))
    is_written = is_written & (slots >= 0) & (slots < len(cache) * block_size)

    # The caller's cache has no scratch slot, so a skipped token repeats a write that happens
    # anyway. If none does, slot 0 gets its present content, which is appended as the last row.
    stand_in = select(is_written, tokens, num_tokens).amin()
    rows = select(is_written, tokens, stand_in)
    slots = torch.cat([slots, slots.new_zeros(1)]).index_select(0, rows)
    content = torch.cat([source, cache[0, :1]]).index_select(0, rows)
    cache.index_put_((slots // block_size, slots % block_size), content)


def _fields(groups: _Groups) -> tuple[int, ...]:
    """Give the fields of `Groups` in native/csrc/groups.h."""
    return (*map(Tensor.data_ptr, groups), len(groups.lengths))


def _find_compiled(
    slots: Tensor, lengths: Tensor, first_tokens: Tensor, first_slots: Tensor, block_size: int
) -> None:
    groups = _Groups(lengths, first_tokens, first_slots)
    native.call("find_groups", *_fields(groups), slots.data_ptr(), len(slots), block_size)


def _copy_compiled(
    source: Tensor, cache: Tensor, lengths: Tensor, first_tokens: Tensor, first_slots: Tensor
) -> None:
    groups = _Groups(lengths, first_tokens, first_slots)
    if not source[:1].is_contiguous():  # The rows may lie apart, but each must be in one piece.
        source = source.contiguous()
    row_bytes = source.shape[1:].numel() * source.element_size()
    row_stride_bytes = source.stride(0) * source.element_size()
    num_slots = len(cache) * cache.shape[1]
    sizes = (len(source), num_slots, row_bytes, row_stride_bytes)
    addresses = (source.data_ptr(), cache.data_ptr())
    if not native.call("copy_groups", *_fields(groups), *addresses, *sizes):
        _check_ranges(source, cache, groups)  # It names the group that is out of range.


_FIND_GROUPS = define_operator(
    "find_groups",
    _find_compiled,
    fake=lambda *_: None,
    mutates=("lengths", "first_tokens", "first_slots"),
)
_COPY_GROUPS = define_operator(
    "copy_groups", _copy_compiled, fake=lambda *_: None, mutates=("cache",)
)
