"""One layer's keys and values."""

from copy import copy
from os import PathLike

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hpu_attn.attention.cache.fp8 import count_saturated, fp8_max, quantise
from hpu_attn.attention.cache.grouped import is_compiled, store_kv_block, store_kv_block_metadata
from hpu_attn.attention.cache.layout import FP8, CacheLayout, as_number, check_indices, check_tokens
from hpu_attn.attention.cache.moves import checked_run
from hpu_attn.attention.cache.one_pass import store_tokens
from hpu_attn.attention.planning.tables import integers
from hpu_attn.config.errors import InputError, positive_float
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Settings
from hpu_attn.device.custom_ops import runs_unwatched
from hpu_attn.device.graph_backend import readable_on_host
from hpu_attn.device.integers import select
from hpu_attn.device.registry import device_for, profile_for

# Grouped writes measure faster only on the CPU, for narrow types, from this many elements on.
_GROUPED_FROM = 2**19

Scale = float | Tensor


def with_finite_values(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Turn each value that is not finite into zeros, and its key into NaN. Both are [..., n]."""
    # Zero times a finite number is zero, and times anything else is NaN.
    poison = (value * 0).sum(-1, keepdim=True)
    return key + poison, value.masked_fill(poison != 0, 0)


class KVCache:
    """Holds K and V as [slots, kv_heads, head_size], and a scratch block at the end for padding.

    Stored values are always finite, so a masked slot adds an exact zero and no kernel has to copy V
    to clean it. A value that is not finite is stored as zeros under a key of NaN: the queries that
    see it still get NaN, and no others do. In a latent cache V is a view of K, and that NaN goes
    into the rest of the key, which no kernel reads as a value.

    An FP8 cache stores `key / key_scale` and `value / value_scale`, saturated at the maximum that
    `profile` gives (by default, the device's). `saturated` counts, on the device, the keys and
    values that were clamped: one for each token and KV head.
    """

    block_stride = 1  # Only in a `ReshapedCache` may the blocks that are used lie apart.
    _stores_in_one_pass = False

    def __init__(
        self,
        layout: CacheLayout,
        *,
        key_scale: Scale = 1.0,
        value_scale: Scale = 1.0,
        profile: Profile | str | PathLike[str] | None = None,
    ) -> None:
        self.layout = layout
        self.key_scale: Scale = positive_float("key_scale", as_number(key_scale))
        self.value_scale: Scale = positive_float("value_scale", as_number(value_scale))
        if layout.kv_lora_rank:
            if self.value_scale not in (1, self.key_scale):
                raise InputError(f"value_scale={value_scale}, but a latent cache has one scale.")
            self.value_scale = self.key_scale
        self.device = device_for(layout.device)
        self._fp8_max = None
        if layout.dtype == FP8:
            settings = Settings.from_env() if profile is None else Settings()
            self._fp8_max = fp8_max(profile_for(self.device, settings, profile))
        elif (self.key_scale, self.value_scale) != (1, 1):
            raise InputError(
                f"key_scale={key_scale} and value_scale={value_scale} apply only to an FP8 cache, "
                f"not to {layout.dtype}."
            )
        shape = (layout.num_slots + layout.block_size, layout.num_kv_heads, layout.head_size)
        # A cache made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._key = self.device.cache_zeros(shape, layout.dtype)
            self._value = None
            if not layout.kv_lora_rank:
                self._value = self.device.cache_zeros(shape, layout.dtype)
            self.saturated = torch.zeros(1, dtype=torch.int32, device=layout.device)
        is_plain = layout.dtype != FP8 and not layout.kv_lora_rank
        self._stores_in_one_pass = is_plain and is_compiled(self._key)

    @property
    def key(self) -> Tensor:
        return self._key

    @property
    def value(self) -> Tensor:
        if self._value is None:
            return self.key[..., : self.layout.kv_lora_rank]
        return self._value

    @property
    def stored(self) -> tuple[Tensor, ...]:
        """The tensors that hold memory: K and V, or a latent cache's K alone."""
        return (self.key,) if self.layout.kv_lora_rank else (self.key, self.value)

    @property
    def storages(self) -> tuple["KVCache", ...]:
        """The caches that hold this one's memory."""
        return (self,)

    def split_by_heads(self) -> tuple["KVCache", ...]:
        """Give the caches that a kernel can read, which hold equal shares of the KV heads."""
        return (self,)

    def read(self, slots: Tensor) -> list[Tensor]:
        """Copy these slots of each of the `stored` tensors."""
        return [stored.index_select(0, slots) for stored in self.stored]

    def by_block(self, stored: Tensor) -> Tensor:
        """View K or V as [blocks, block_size, kv_heads, head_size]."""
        return stored.unflatten(0, (-1, self.layout.block_size))

    def scaled(self, key_scale: Scale, value_scale: Scale) -> "KVCache":
        """Return a cache over the same memory with other scales, which may be on the device."""
        other = copy(self)
        other.key_scale = key_scale
        other.value_scale = key_scale if self.layout.kv_lora_rank else value_scale
        return other

    def write(self, key: Tensor, value: Tensor | None, slot_mapping: ArrayLike) -> None:
        """Store [tokens, kv_heads, head_size] at `slot_mapping` [tokens]. Slot -1 is skipped.

        A latent cache takes None for `value`. Slots on the host are checked. Checking those on an
        accelerator would stall it, so there a slot out of range is skipped too.
        """
        check_tokens("key", key, self.layout.num_kv_heads, self.layout)
        if self.layout.kv_lora_rank:
            if value is not None:
                raise InputError("value must be None for a latent cache, whose key holds it.")
            value = key
        check_tokens("value", value, self.layout.num_kv_heads, self.layout)
        assert value is not None
        slots = self._checked_slots(slot_mapping)
        if not len(key) == len(value) == len(slots):
            raise InputError(
                f"key has {len(key)} tokens, value {len(value)} and slot_mapping {len(slots)}, "
                "but they must be equal."
            )
        scratch_slot = self.layout.num_slots
        in_range = (slots >= 0) & (slots < scratch_slot)
        slots = select(in_range, slots, scratch_slot)
        self.store(key.detach(), value.detach(), slots)

    def copy_blocks(self, sources: ArrayLike, targets: ArrayLike) -> None:
        """Copy block `sources[i]` onto block `targets[i]`, as for a fork of a sequence.

        All sources are read before any target is written, so two blocks can swap.
        """
        run = checked_run(sources, targets, self.layout.num_blocks)
        self.move(torch.from_numpy(run).to(self.layout.device))

    def move(self, run: Tensor) -> None:
        """Do `copy_blocks` without the checks. `run` holds the sources and then the targets."""
        size = self.layout.block_size
        slots = run.view(2, -1, 1) * size + torch.arange(size, device=run.device)
        sources = slots[0].flatten()
        targets = slots[1].flatten()
        for stored in self.stored:
            self.device.ops.move_rows(stored, targets, sources)

    def store(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Do `write` without the checks, which is what a graph holds.

        The slots are int64 and on the device. Padding goes to the scratch slot, `layout.num_slots`.
        """
        if self._stores_in_one_pass and runs_unwatched(key) and key.dtype == self.layout.dtype:
            store_tokens(key, value, self._key, self.value, slots)
            return
        rank = self.layout.kv_lora_rank
        if rank:  # A latent is its value, and then the rotary part, which stands for the key here.
            value = key[..., :rank]
            key = key[..., rank:]
        key, value = with_finite_values(key, value)
        if self._fp8_max is not None:
            self._count_saturated(key, value, slots, self._fp8_max)
            key = quantise(key, self.key_scale, self._fp8_max)
            value = quantise(value, self.value_scale, self._fp8_max)
        if rank:
            key = torch.cat([value, key], -1)
        if self._is_faster_in_groups(key):
            self.store_grouped(key, value, slots)
        else:
            self.store_plain(key, value, slots)

    def store_grouped(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Copy tokens that `store` has prepared, a run of slots at a time."""
        block_size = self.layout.block_size
        lengths = slots.new_empty(len(slots), dtype=torch.int32)
        first_tokens = torch.empty_like(lengths)
        first_slots = torch.empty_like(lengths)
        store_kv_block_metadata(slots, lengths, first_tokens, first_slots, block_size)
        for tokens, stored in zip((key, value), self.stored, strict=False):
            blocks = self.by_block(stored)
            store_kv_block(tokens, blocks, lengths, first_tokens, first_slots, block_size)

    def store_plain(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Copy tokens that `store` has prepared, one by one."""
        for tokens, stored in zip((key, value), self.stored, strict=False):
            self.device.ops.copy_rows(stored, slots, tokens)

    def _is_faster_in_groups(self, key: Tensor) -> bool:
        return key.numel() >= _GROUPED_FROM and key.itemsize < 4 and is_compiled(self.key)

    def _count_saturated(self, key: Tensor, value: Tensor, slots: Tensor, maximum: float) -> None:
        is_real = slots < self.layout.num_slots
        in_keys = count_saturated(key, self.key_scale, maximum, is_real)
        in_values = count_saturated(value, self.value_scale, maximum, is_real)
        self.saturated.add_(in_keys + in_values)

    def _checked_slots(self, slots: ArrayLike) -> Tensor:
        layout = self.layout
        if isinstance(slots, Tensor):
            if slots.device not in (layout.device, torch.device("cpu")):
                raise InputError(
                    f"slot_mapping is on device {slots.device} but the cache is on {layout.device}."
                )
            if slots.shape != (0,):  # torch.tensor([]) is float
                check_indices("slot_mapping", slots, (torch.int32, torch.int64))
        else:
            slots = torch.tensor(integers("slot_mapping", slots, 1))
        if readable_on_host(slots):
            on_host = slots.numpy()
            is_wrong = (on_host < -1) | (on_host >= layout.num_slots)
            if is_wrong.any():
                i = is_wrong.argmax()
                raise InputError(
                    f"Token {i} has slot {on_host[i]}, out of range for a "
                    f"cache of {layout.num_slots} slots. Use 0 to {layout.num_slots - 1}, or -1."
                )
        return slots.to(layout.device, torch.int64)
