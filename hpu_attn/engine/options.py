"""What the flags and the profile come to for one engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from hpu_attn.attention.cache.fp8 import fp8_max
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.attention.kernels.arithmetic import Arithmetic, arithmetic_for
from hpu_attn.attention.kernels.kernel import choose_kernel
from hpu_attn.attention.kernels.precision import precision_in_use
from hpu_attn.config.profiles import Profile
from hpu_attn.config.settings import Precision, Settings
from hpu_attn.device.base import Device
from hpu_attn.device.registry import profile_for


@dataclass(frozen=True)
class Options:
    device: Device
    settings: Settings
    profile: Profile
    kernel: str
    arithmetic: Arithmetic
    cache_dtype: torch.dtype
    graphs: bool  # whether programs are captured
    bucketing: bool  # whether passes are padded to buckets
    remaps_blocks: bool  # whether blocks are moved to keep the span short
    prefix_caching: bool
    # In lazy mode a prompt of more tokens, with its context, gets no graph. None is a step's most.
    max_capture_size: int | None = None

    @classmethod
    def of(
        cls,
        device: Device,
        settings: Settings,
        cache_dtype: torch.dtype,
        *,
        prefix_caching: bool = True,
        enforce_eager: bool = False,
        model_type: str | None = None,
        max_capture_size: int | None = None,
    ) -> "Options":
        profile = profile_for(device, settings)
        kernel = choose_kernel(settings.kernel, device)
        if cache_dtype == FP8:
            fp8_max(profile)
        graphs = not enforce_eager and settings.captures(device.graphs.by_default)
        bucketing = settings.pads(graphs, device.graphs.by_default)
        # Only a slice pays for holes, and the fused kernel skips them even then. But a file's
        # buckets are sized for a short span.
        holes_cost = kernel == "portable" or (bucketing and settings.bucket_file is not None)
        slices = profile.prefers_contiguous if settings.contiguous is None else settings.contiguous
        remaps = slices and holes_cost if settings.defrag is None else settings.defrag
        return cls(
            device=device,
            settings=settings,
            profile=profile,
            kernel=kernel,
            arithmetic=arithmetic_for(device, settings.precision(model_type)),
            cache_dtype=cache_dtype,
            graphs=graphs,
            bucketing=bucketing,
            remaps_blocks=remaps,
            prefix_caching=prefix_caching,
            max_capture_size=max_capture_size,
        )

    @property
    def precision(self) -> Precision:
        """The level at which attention runs on bfloat16 queries."""
        return self.arithmetic.precision(torch.bfloat16)

    def with_precision_tried(self, dtype: torch.dtype, agree: Callable[[int], int]) -> "Options":
        """These options at the level that the device needs, for a model of this dtype.

        It takes the device. `agree` gives the largest of all ranks' numbers.
        """
        needed = precision_in_use(self.device, self.arithmetic.precision(dtype), self.graphs)
        return replace(self, arithmetic=arithmetic_for(self.device, Precision(agree(needed))))
