"""The settings and sampling parameters that only some releases of vLLM have."""

from collections.abc import Iterator
from typing import Any

from hpu_attn.vllm_plugin.versions import since


def memory_utilization(config: Any) -> float:
    """--gpu-memory-utilization, or its default."""
    cache = config.cache_config
    return cache.resolved_gpu_memory_utilization if since("0.35") else cache.gpu_memory_utilization


def missing_model_options(model: Any) -> Iterator[tuple[str, object]]:
    """Those that we refuse early. vLLM 0.30 would ask for a model runner that nobody can choose."""
    if since("0.30"):
        yield "--enable-trace-replay", model.enable_trace_replay
        yield "--return-sampling-mask", model.return_sampling_mask


def missing_features(config: Any) -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    model = config.model_config
    lora = config.lora_config
    drafts = config.speculative_config
    outputs = config.aux_output_config if since("0.35") else model
    yield "--enable-return-routed-experts", outputs.enable_return_routed_experts
    if not since("0.30"):
        yield (
            "--calculate-kv-scales (start-up measures them)",
            config.cache_config.calculate_kv_scales,
        )
        return
    yield "watermarks (--watermark-config)", config.watermark_config
    yield "--enable-batch-sharded-sampling", config.parallel_config.enable_batch_sharded_sampling
    yield "HiSparse (hisparse_config)", config.attention_config.hisparse_config
    if not since("0.35"):
        return
    yield "--masked-token-ids (use logit_bias)", model.masked_token_ids
    yield "--checkpoint-prepare-on-startup", model.checkpoint_prepare_on_startup
    yield "--async-scheduling-depth above 2", config.scheduler_config.async_scheduling_depth > 2
    yield "LoRA on the embedding or the LM head", lora and lora.enable_embedding_modules
    yield "a custom method of speculation", drafts and drafts.custom_method
    if not since("0.36"):
        return
    yield "weights from other engines (--model-share-config)", config.model_share_config
    yield "--release-weight-page-cache", config.load_config.release_weight_page_cache
    yield "prefill_skip_draft_verification", drafts and drafts.prefill_skip_draft_verification


def missing_parameters(params: Any) -> Iterator[tuple[str, object]]:
    """Each sampling parameter that we lack, and whether the request sets it."""
    names = ["thinking_token_budget"]
    if since("0.30"):
        names.append("trace_decode_token_ids")
    if since("0.35"):  # On 0.30 `watermarking` only asks for the engine's watermark, if it has one.
        names.append("prompt_logprob_token_ids")
        yield "prompt_logprob_start", getattr(params, "prompt_logprob_start", 0)
        yield "watermarking", getattr(params, "watermarking", False)
    yield from ((name, getattr(params, name, None) is not None) for name in names)


def guesses_experts(model: Any) -> bool:
    """Whether vLLM would guess the activation and the routing, and could be wrong with no error.

    It does so in transformers' code, but for the families that from 0.30 it always runs so.
    """
    from vllm.model_executor.models.registry import _TRANSFORMERS_SUPPORTED_MODELS

    is_listed = since("0.30") and model.architectures[0] in _TRANSFORMERS_SUPPORTED_MODELS
    return model.using_transformers_backend() and not is_listed
