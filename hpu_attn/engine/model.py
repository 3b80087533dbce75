"""What the engine needs of a model, and of the ranks that share it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.attention.cache.groups import CacheSpec
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.cache.storage import KVCache
from hpu_attn.attention.kernels.kernel import Kernel, Part
from hpu_attn.attention.kernels.scoring import Scoring
from hpu_attn.attention.planning.batch import PaddingIndex
from hpu_attn.config.errors import positive_float
from hpu_attn.config.profiles import Profile
from hpu_attn.engine.adapters import Adapters
from hpu_attn.engine.options import Options

Activations = dict[str, Tensor]  # each is [tokens, ...]


class KvScales(NamedTuple):
    """An FP8 cache stores a layer's keys and values divided by these."""

    key: float
    value: float


class GroupInputs:
    """What the forward pass that is running gives to the layers of one cache group.

    A layer holds its group's, and looks nothing up by number or name. So one compiled graph serves
    the layers of all groups that have the same shapes.
    """

    slots: Any = None  # of the pass's tokens, which without `spread` are its parts', end to end
    parts: tuple[Part, ...] = ()
    spread: PaddingIndex | None = None


class AttentionLayer:
    """One layer's cache write and attention. `scoring` holds the keywords of `Scoring.checked`."""

    cache: KVCache  # These are set by `attach`.
    kernel: Kernel
    inputs: GroupInputs

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        kv_lora_rank: int | None = None,
        **scoring: Any,
    ) -> None:
        self._heads, self._kv_heads, self._head_size = heads, kv_heads, head_size
        self.kv_lora_rank, self._scoring = kv_lora_rank, scoring
        # Only an FP8 cache uses them. A layer has one kind at most, and else its scales are 1.
        self.checkpoint_scales: KvScales | None = None  # for a range of 448
        self.calibrated_scales: KvScales | None = None  # for the device's range

    def set_scales(self, key_scale: float, value_scale: float) -> None:
        """Take a checkpoint's scales."""
        self.checkpoint_scales = KvScales(
            positive_float("k_scale", key_scale), positive_float("v_scale", value_scale)
        )

    def set_chunk_size(self, size: int) -> None:
        """A query then sees only the chunk of so many positions in which it lies."""
        self._scoring |= {"sliding_window": size, "chunked": True}

    def spec(self, block_size: int, dtype: torch.dtype, max_model_len: int) -> CacheSpec:
        window = self._scoring.get("sliding_window")
        window = window if window and window < max_model_len else None
        sizes = block_size, self._kv_heads, self._head_size
        return CacheSpec(*sizes, dtype, window, self.kv_lora_rank)

    def attach(self, cache: KVCache, inputs: GroupInputs, options: Options) -> None:
        """Call it once the weights are loaded, since the sinks are among them."""
        scoring = Scoring.checked(self._heads, cache.key.device, **self._scoring)
        scales: Any = self._scales_within(options.profile) if cache.layout.dtype == FP8 else None
        if scales:
            if options.kernel == "portable":  # As tensors, or each layer would need its own graph.
                scales = [torch.tensor(x).to(cache.key.device) for x in scales]
            cache = cache.scaled(*scales)
        self.cache, self.inputs = cache, inputs
        self.kernel = Kernel(options.kernel, cache.layout, self._heads, scoring, options.arithmetic)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads or kv_heads, size]. A latent cache does not read `value`."""
        self.cache.store(key, value, self.inputs.slots)
        if (spread := self.inputs.spread) is None:
            return self.kernel.run(query, self.cache, self.inputs.parts)
        padded = self.kernel.run(query.index_select(0, spread.pad), self.cache, self.inputs.parts)
        return padded.index_select(0, spread.unpad)

    def _scales_within(self, profile: Profile) -> KvScales | None:
        if self.checkpoint_scales is None:
            return self.calibrated_scales
        key, value = self.checkpoint_scales
        return KvScales(key * 448 / fp8_max(profile), value * 448 / fp8_max(profile))


class Model(Protocol):
    """This rank's share of a model. Graphs hold `forward` and `logits`."""

    dtype: torch.dtype
    layers: Mapping[str, AttentionLayer]
    adapters: Adapters | None  # with LoRA

    def buffers(self, tokens: int) -> tuple[Activations, Activations]:
        """Room for what `forward` receives from the stage before, if any, and for what it gives.

        The last stage gives "hidden_states".
        """

    def forward(self, ids: Tensor, positions: Tensor, received: Activations) -> Activations: ...

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The LM head: [tokens, vocabulary], the same on every rank."""


class Ranks:
    """Those of a model that one process holds whole."""

    is_first = is_last_stage = True

    def agree(self, number: int) -> int:
        """The largest of the numbers that the ranks of this stage give."""
        return number

    def agree_each(self, numbers: Tensor) -> Tensor:
        """The same for each element of a tensor on the host."""
        return numbers

    def agree_across_stages(self, number: int) -> int:
        """The largest of the numbers that all ranks of all stages give."""
        return number

    def receive(self, buffers: Activations, tokens: int) -> None:
        """From the pipeline's stage before, if there is one."""

    def send(self, buffers: Activations, tokens: int) -> None:
        """To the pipeline's next stage, if there is one."""
