"""What of vLLM this plugin supports. Everything else is refused by name, never ignored."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from hpu_attn.vllm_plugin.translation import (
    experts,
    hybrids,
    image_requests,
    pool,
    replicas,
    speculation,
)
from hpu_attn.vllm_plugin.translation.families import (
    check_family,
    is_of_hybrid_family,
    needs_one_stage,
)
from hpu_attn.vllm_plugin.translation.lora import lora_features
from hpu_attn.vllm_plugin.translation.pooling import is_pooling
from hpu_attn.vllm_plugin.translation.pooling_support import (
    check_pooling_model,
    missing_pooling_features,
)
from hpu_attn.vllm_plugin.translation.quantization import check_quantization
from hpu_attn.vllm_plugin.translation.rope import limit_length
from hpu_attn.vllm_plugin.versions import options

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

FP8_CACHE_DTYPES = ("fp8", "fp8_e4m3")


def check_model(model: "ModelConfig") -> None:
    name = model.architectures[0]
    if kinds := [kind for kind, found in _kinds_of_model(model) if found]:
        raise InputError(
            f"hpu_attn does not support {'; '.join(kinds)}, so it cannot serve {name}. "
            "docs/models.md lists the models that are served."
        )
    _refuse(options.missing_model_options(model))
    check_quantization(model)
    allows_unverified = Settings.from_env().unverified_model
    if is_pooling(model):
        check_pooling_model(model)
    else:
        check_family(model, allows_unverified)
    limit_length(model, allows_unverified)


def check_window(model: "ModelConfig", flag_disables_it: bool) -> None:
    """vLLM takes a window of 0 for none, but transformers lets such a layer see nothing."""
    was_zero = model.disable_sliding_window and not flag_disables_it
    layer_types = getattr(model.hf_text_config, "layer_types", None) or ()
    if was_zero and "sliding_attention" in layer_types:
        raise InputError(
            f"{model.architectures[0]} cannot be served: it has layers of sliding_attention, but a "
            "sliding_window of 0. Correct layer_types or use_sliding_window in config.json."
        )


def _kinds_of_model(model: "ModelConfig") -> Iterator[tuple[str, object]]:
    """Each kind that we cannot serve, and whether the model is of it."""
    text = model.hf_text_config
    yield "sparse MLA, as in DeepSeek V3.2", hasattr(text, "index_topk")
    yield "encoder-decoder models", model.is_encoder_decoder
    yield f"{model.runner_type} models", model.runner_type not in ("generate", "pooling")
    layer_types = set(getattr(text, "layer_types", None) or ())
    recurrent = layer_types & {"linear_attention", "mamba"}
    only_recurrent = bool(recurrent) and recurrent == layer_types
    # vLLM does not call a model a hybrid if it leaves it to transformers' code.
    is_hybrid = model.is_hybrid or (recurrent and not only_recurrent)
    if is_hybrid and not is_of_hybrid_family(model):
        yield "the recurrent layers of this hybrid", True
    else:
        yield "state-space models without attention", model.is_attention_free or only_recurrent
    is_causal = getattr(text, "is_causal", True)
    # Gemma 4's "vision" concerns only the tokens of an image.
    sees_ahead = getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision")
    yield "attention that is not causal", sees_ahead or not is_causal


def check_config(config: "VllmConfig") -> None:
    check_model(config.model_config)
    _refuse(_features(config))
    image_requests.check_sources(config.model_config)


def _refuse(features: Iterator[tuple[str, object]]) -> None:
    if missing := [name for name, asked in features if asked]:
        raise InputError(f"hpu_attn does not support {'; '.join(missing)}.")


def _features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    model = config.model_config
    cache = config.cache_config
    parallel = config.parallel_config
    if is_pooling(model):
        yield from missing_pooling_features(config)
    yield from lora_features(config)
    yield from options.missing_features(config)
    yield from hybrids.missing_features(config)
    yield from image_requests.missing_features(config)
    yield "prompt embeddings (--enable-prompt-embeds)", model.enable_prompt_embeds
    yield "sleep mode (--enable-sleep-mode)", model.enable_sleep_mode
    custom = model.logits_processors or entry_points(group="vllm.logits_processors")
    yield "custom logits processors", custom
    own_dtype = str(model.dtype).removeprefix("torch.")
    yield (
        f"--kv-cache-dtype {cache.cache_dtype} with a {own_dtype} model (use auto or fp8)",
        cache.cache_dtype not in ("auto", own_dtype, *FP8_CACHE_DTYPES),
    )
    yield "--kv-cache-dtype-skip-layers", cache.kv_cache_dtype_skip_layers
    yield "KV offloading (--kv-offloading-size)", cache.kv_offloading_size
    offload = config.offload_config
    yield "weight offloading", offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    yield (
        "pipeline parallelism with per-layer inputs or layers that share a cache",
        parallel.pipeline_parallel_size > 1 and needs_one_stage(model),
    )
    yield from replicas.missing_features(config)
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    yield "context parallelism", context_ranks > 1
    yield from experts.missing_features(config)
    yield "dual-batch overlap (--enable-dbo)", parallel.enable_dbo
    profiler = config.profiler_config.profiler
    yield f"the {profiler} profiler (use torch)", profiler not in (None, "torch")
    yield "weight transfer (--weight-transfer-config)", config.weight_transfer_config
    yield from speculation.missing_features(config)
    if transfer := config.kv_transfer_config:
        # Other connectors expect vLLM's own cache layout, and blocks that stay where they are.
        yield f"the KV connector {transfer.kv_connector}", not pool.is_ours(transfer)
