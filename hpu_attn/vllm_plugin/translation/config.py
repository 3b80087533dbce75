"""vLLM's configuration as the engine's."""

import os
from typing import TYPE_CHECKING

from hpu_attn.attention.buckets.limits import Limits
from hpu_attn.attention.cache.layout import FP8
from hpu_attn.config.settings import Settings
from hpu_attn.device.base import Device
from hpu_attn.engine.heads.ngram import NgramConfig
from hpu_attn.engine.options import Options
from hpu_attn.engine.sampling import SamplerConfig
from hpu_attn.vllm_plugin.translation.pooling import workload_of
from hpu_attn.vllm_plugin.translation.speculation import has_drafter, method_of
from hpu_attn.vllm_plugin.translation.support import FP8_CACHE_DTYPES

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_FLAGS_KEY = "hpu_attn_flags"


def options_of(config: "VllmConfig", device: Device) -> Options:
    """The environment is read once for an engine. Its flags then travel in the configuration."""
    if _FLAGS_KEY not in config.additional_config:
        flags = {name: os.environ[name] for name in sorted(Settings.from_env().given)}
        config.additional_config = config.additional_config | {_FLAGS_KEY: flags}
    model = config.model_config
    cache = config.cache_config
    return Options.of(
        device,
        Settings.from_env(config.additional_config[_FLAGS_KEY]),
        FP8 if cache.cache_dtype in FP8_CACHE_DTYPES else model.dtype,
        prefix_caching=bool(cache.enable_prefix_caching),
        enforce_eager=model.enforce_eager,
        model_type=model.hf_text_config.model_type,
        max_capture_size=config.compilation_config.max_cudagraph_capture_size,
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
        shared_blocks=bool(config.cache_config.enable_prefix_caching),
        workload=workload_of(config.model_config),
        even_drafts=has_drafter(config),
    )


def sampler_config_of(config: "VllmConfig") -> SamplerConfig:
    model = config.model_config
    return SamplerConfig(
        model.get_vocab_size(),
        config.scheduler_config.max_num_seqs,
        model.seed or 0,
        model.logprobs_mode,
        model.max_logprobs,
    )


def ngram_config_of(config: "VllmConfig") -> NgramConfig | None:
    asked = config.speculative_config
    if method_of(config) != "ngram":
        return None
    return NgramConfig(asked.prompt_lookup_min, asked.prompt_lookup_max)
