"""What the flags, the profile and vLLM's configuration come to for one engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from hpu_attn.cache.fp8 import fp8_max
from hpu_attn.cache.layout import FP8
from hpu_attn.device.base import Device
from hpu_attn.device.registry import profile_for
from hpu_attn.kernels.arithmetic import Arithmetic, arithmetic_for
from hpu_attn.kernels.kernel import choose_kernel
from hpu_attn.planning.buckets.limits import Limits
from hpu_attn.profiles import Profile
from hpu_attn.settings import Settings
from hpu_attn.vllm_plugin.support import FP8_CACHE_DTYPES

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class Options:
    device: Device
    settings: Settings
    profile: Profile
    kernel: str
    arithmetic: Arithmetic
    cache_dtype: torch.dtype
    graphs: bool
    bucketing: bool
    placement: bool


def resolve_options(config: "VllmConfig", device: Device) -> Options:
    settings = Settings.from_env()
    profile = profile_for(device, settings)
    kernel = choose_kernel(settings.kernel, device)
    fp8 = config.cache_config.cache_dtype in FP8_CACHE_DTYPES
    if fp8:
        fp8_max(profile)
    graphs = not config.model_config.enforce_eager and settings.captures(device.graphs.by_default)
    # Only a slice pays for holes, and the fused kernel skips them even then.
    slices = profile.prefers_contiguous if settings.contiguous is None else settings.contiguous
    return Options(
        device,
        settings,
        profile,
        kernel,
        arithmetic_for(device, settings.precision(config.model_config.hf_config.model_type)),
        FP8 if fp8 else config.model_config.dtype,
        graphs,
        bucketing=settings.pads(graphs, device.graphs.by_default),
        placement=slices and kernel == "portable" if settings.defrag is None else settings.defrag,
    )


def limits_of(config: "VllmConfig", num_blocks: int) -> Limits:
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    return Limits(
        config.scheduler_config.max_num_seqs,
        config.model_config.max_model_len,
        config.scheduler_config.max_num_batched_tokens,
        num_blocks,
        config.cache_config.block_size,
        tokens_per_decode=1 + drafts,
        shared_blocks=bool(config.cache_config.enable_prefix_caching or drafts),
    )
