"""Which ways of speculation are served, and what of vLLM's configuration they lack."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.families import (
    TEXT_ARCHITECTURES,
    is_of_hybrid_family,
    needs_one_stage,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

HEAD_METHODS = ("mtp", "eagle", "eagle3")
METHODS = ("ngram", "draft_model", *HEAD_METHODS)
# vLLM's name for the head within the checkpoints of each text model.
MTP_ARCHITECTURES = {
    "DeepseekV3ForCausalLM": "DeepSeekMTPModel",
    "Glm4MoeForCausalLM": "Glm4MoeMTPModel",
    "Qwen3_5ForCausalLM": "Qwen3_5MTP",
    "Qwen3_5MoeForCausalLM": "Qwen3_5MoeMTP",
    "Qwen3NextForCausalLM": "Qwen3NextMTP",
}
_EAGLE_ARCHITECTURES = {
    "eagle": ("EagleLlamaForCausalLM",),
    "eagle3": ("Eagle3LlamaForCausalLM", "LlamaForCausalLMEagle3"),
}
# The fields of --speculative-config that we lack. A release of vLLM may lack some too.
_MISSING_FIELDS = (
    "attention_backend",
    "draft_lm_head_quantization",
    "draft_load_config",
    "draft_temperature_scale",
    "enable_adaptive_verification",
    "kv_cache_dtype",
    "parallel_drafting",
    "use_heterogeneous_vocab",
)


def method_of(config: "VllmConfig") -> str | None:
    return config.speculative_config.method if config.speculative_config else None


def has_drafter(config: "VllmConfig") -> bool:
    return method_of(config) not in (None, "ngram")


def has_head(config: "VllmConfig") -> bool:
    return method_of(config) in HEAD_METHODS


def check_method(method: object, model: Any) -> None:
    """Call it before vLLM reads a drafter's files, which would fail with another cause."""
    if method is None or str(method).endswith("_mtp"):  # vLLM derives or renames these.
        return
    if method not in METHODS:
        raise InputError(
            f"hpu_attn does not support speculation by {method}. Use {', '.join(METHODS[:-1])} or "
            f"{METHODS[-1]}."
        )
    if method == "mtp":
        _check_for_mtp(model)


def missing_features(config: "VllmConfig") -> Iterator[tuple[str, object]]:
    """Each feature that we lack, and whether the configuration asks for it."""
    asked = config.speculative_config
    if not asked:
        return
    yield "speculation with pipeline parallelism", config.parallel_config.pipeline_parallel_size > 1
    if not has_drafter(config):
        return
    for name in _MISSING_FIELDS:
        yield f"{name} in --speculative-config", getattr(asked, name, None)
    yield (
        "a draft_tensor_parallel_size other than --tensor-parallel-size",
        asked.draft_tensor_parallel_size != config.parallel_config.tensor_parallel_size,
    )
    model = config.model_config
    drafter = asked.draft_model_config
    if asked.method == "draft_model":
        yield "a draft model with recurrent layers", is_of_hybrid_family(drafter)
        yield "a multimodal draft model", drafter.architectures[0] in TEXT_ARCHITECTURES
        yield "a draft model whose layers share a cache", needs_one_stage(drafter)
        has_checkpoints = model.is_hybrid and config.cache_config.enable_prefix_caching
        yield "a draft model beside a hybrid model's prefix caching", has_checkpoints
    elif asked.method == "mtp":
        yield "an MTP head outside the model's own checkpoint", not _is_within(drafter, model)
    else:
        yield "a quantized EAGLE head", drafter.quantization
        yield "an EAGLE head of several layers", drafter.hf_config.num_hidden_layers > 1
        kv_heads = 1 if model.use_mla else model.get_total_num_kv_heads()
        yield (
            "the KV pool with an EAGLE head whose KV heads differ from the model's",
            config.kv_transfer_config and drafter.get_total_num_kv_heads() != kv_heads,
        )


def check_drafter(asked: Any, model: Any) -> None:
    """`asked` is the SpeculativeConfig, and `model` the ModelConfig that it drafts for."""
    check_method(asked.method, model)
    drafter = asked.draft_model_config
    if asked.method in _EAGLE_ARCHITECTURES:
        served = _EAGLE_ARCHITECTURES[asked.method]
        if drafter.architectures[0] not in served:
            raise InputError(
                f"hpu_attn does not support {drafter.architectures[0]} as a head for "
                f"{asked.method}. It serves {' and '.join(served)}."
            )
        if drafter.hf_config.vocab_size != model.get_vocab_size():
            raise InputError(
                f"The head {drafter.model} is for a vocabulary of {drafter.hf_config.vocab_size} "
                f"tokens, but {model.model} has {model.get_vocab_size()}."
            )
    is_limited = asked.method == "draft_model" or asked.max_model_len
    if is_limited and drafter.max_model_len < model.max_model_len:
        raise InputError(
            f"The drafter {drafter.model} holds {drafter.max_model_len} tokens, but "
            f"--max-model-len is {model.max_model_len}. Use --max-model-len "
            f"{drafter.max_model_len} or less."
        )


def _check_for_mtp(model: Any) -> None:
    name = model.architectures[0]
    if TEXT_ARCHITECTURES.get(name, name) not in MTP_ARCHITECTURES:
        raise InputError(
            f"hpu_attn does not support speculation by mtp with {name}. It serves the heads of "
            "DeepSeek V3, GLM-4.5, Qwen3.5 and Qwen3-Next."
        )
    text = model.hf_text_config
    field = "mtp_num_hidden_layers" if name.startswith("Qwen3_5") else "num_nextn_predict_layers"
    # Qwen's configurations may leave it out, and then have one.
    layers = getattr(text, field, int(name.startswith("Qwen")))
    if layers != 1:
        raise InputError(
            f"Speculation by mtp needs a head of one layer, but the {field} of {model.model} is "
            f"{layers}."
        )


def _is_within(drafter: Any, model: Any) -> bool:
    return drafter.model in (model.model, model.model_weights)
