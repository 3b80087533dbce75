"""The pooling models and settings that give transformers' results. Any other is refused by name."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hpu_attn.config.errors import InputError
from hpu_attn.config.settings import Settings
from hpu_attn.vllm_plugin.translation.differences import ignored_fields
from hpu_attn.vllm_plugin.translation.pooling import (
    CLASSIFIER_SUFFIX,
    SECOND_TYPE,
    is_encoder,
    task_of,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# Each form in which a decoder is published for pooling, and the class whose code vLLM runs for it.
_DECODERS = {
    family + suffix: f"{family}ForCausalLM"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
    for suffix in ("Model", "ForCausalLM", CLASSIFIER_SUFFIX)
} | {"Qwen3VLForConditionalGeneration": "Qwen3ForCausalLM"}
_LONGEST_ENCODER_INPUT = 16384  # A card's attention takes no longer row in one call.
# What a checkpoint of Sentence Transformers may consist of, and how it may pool.
_MODULES = ("Transformer", "Pooling", "Normalize")
_MODES = ("cls", "cls_token", "mean", "mean_tokens", "lasttoken")


def check_pooling_model(model: "ModelConfig") -> None:
    name = model.architectures[0]
    if not (is_encoder(model) or name in _DECODERS):
        raise InputError(
            f"hpu_attn does not support {name} as a pooling model. docs/embeddings.md lists the "
            "encoders and decoders that are served."
        )
    if missing := [feature for feature, is_asked in _model_features(model) if is_asked]:
        raise InputError(
            f"hpu_attn does not support {'; '.join(missing)}, so it cannot serve {name} for "
            "pooling. See docs/embeddings.md for what is served."
        )
    if is_encoder(model):
        _limit_encoder_length(model)


def missing_pooling_features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that a pooling model lacks, and whether the configuration asks for it."""
    model = config.model_config
    cache = config.cache_config
    scheduling = config.scheduler_config
    yield "LoRA with a pooling model", config.lora_config
    yield "speculation with a pooling model", config.speculative_config
    stages = config.parallel_config.pipeline_parallel_size
    yield "pipeline parallelism with a pooling model", stages > 1
    yield "HPU_ATTN_RECORD_STEPS with a pooling model", Settings.from_env().record_steps
    if is_encoder(model):
        yield "an FP8 cache for an encoder, which has no cache", cache.cache_dtype.startswith("fp8")
        yield "a bucket file for an encoder", Settings.from_env().bucket_file

    method = model.pooler_config.seq_pooling_type
    if is_encoder(model) or method != "LAST":
        what = "an encoder" if is_encoder(model) else f"{method} pooling"
        reason = f"with {what}, which needs each input whole in one step"
        yield f"--enable-chunked-prefill {reason}", scheduling.enable_chunked_prefill
        yield f"--long-prefill-token-threshold {reason}", scheduling.long_prefill_token_threshold
        yield f"--enable-prefix-caching {reason}", cache.enable_prefix_caching
        yield f"the KV pool {reason}", config.kv_transfer_config


def _model_features(model: "ModelConfig") -> Iterator[tuple[str, object]]:
    name = model.architectures[0]
    text = model.hf_text_config
    pooler = model.pooler_config
    task = task_of(model)
    yield f"the task {pooler.task} (this model's is {task})", pooler.task not in (None, task)
    yield f"{pooler.pooling_type} pooling", pooler.pooling_type in ("ALL", "STEP")
    yield "STEP pooling", pooler.tok_pooling_type == "STEP" and not pooler.pooling_type
    yield "--io-processor-plugin", model.io_processor_plugin
    yield "pooling by transformers' code", model.using_transformers_backend()
    for part in _unserved_sentence_modules(model):
        yield f"{part} of Sentence Transformers", True
    if not is_encoder(model):
        yield "a quantized classifier", model.quantization and task == "classify"
        yield "a multimodal classifier", model.hf_config is not text and task == "classify"
        for field in ignored_fields(_DECODERS[name], text):
            yield f"{field} in a configuration", True
        return
    yield f"--convert {model.convert_type}", model.convert_type not in ("none", task)
    yield "a quantized encoder", model.quantization
    yield "an encoder with is_decoder=true", getattr(text, "is_decoder", False)
    positions = getattr(text, "position_embedding_type", "absolute")
    yield f"position_embedding_type={positions}", positions != "absolute"
    yield f"an encoder with over {SECOND_TYPE} tokens", text.vocab_size > SECOND_TYPE


def _unserved_sentence_modules(model: "ModelConfig") -> Iterator[str]:
    """vLLM would leave these out, or pool in another way, with no error."""
    from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

    if not file_or_path_exists(model.model, "modules.json", model.revision):
        return
    for module in get_hf_file_to_dict("modules.json", model.model, model.revision) or ():
        kind = module["type"].rpartition(".")[2]
        if kind not in _MODULES:
            yield f"the {kind} module"
        elif kind == "Pooling":
            path = f"{module['path']}/config.json"
            modes = _pooling_modes(get_hf_file_to_dict(path, model.model, model.revision) or {})
            if len(modes) != 1 or modes[0] not in _MODES:
                yield f"the pooling modes {modes} in {path}"


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    """Newer files name the modes, and older ones have a switch for each."""
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else named
    prefix = "pooling_mode_"
    switches = [name for name, is_on in settings.items() if name.startswith(prefix) and is_on]
    return [name.removeprefix(prefix) for name in switches]


def _limit_encoder_length(model: "ModelConfig") -> None:
    """Lower the default `max_model_len` to the positions that the model has embeddings for."""
    text = model.hf_text_config
    positions = text.max_position_embeddings
    if "Roberta" in model.architectures[0]:
        positions -= text.pad_token_id + 1  # It counts from there.
    limit = min(positions, _LONGEST_ENCODER_INPUT)
    if model.max_model_len <= limit:
        return
    if model.original_max_model_len not in (None, -1):
        raise InputError(
            f"{model.architectures[0]} cannot be served with --max-model-len "
            f"{model.max_model_len}: it takes inputs of up to {limit} tokens."
        )
    model.max_model_len = limit
