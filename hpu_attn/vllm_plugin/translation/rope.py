"""Keeps a model's rotary embedding to what transformers computes for it."""

from typing import TYPE_CHECKING, Any

from hpu_attn.config.errors import InputError

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def ropes_of(config: Any) -> list[dict[str, Any]]:
    """The `rope_parameters` of transformers' configuration: none, one, or one per type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [rope for rope in parameters.values() if isinstance(rope, dict)]
    return [rope for rope in by_layer_type or [parameters] if rope]


def limit_length(model: "ModelConfig", allows_unverified: bool) -> None:
    """Lower the default `max_model_len` to where the rotation starts to depend on the length.

    Past it, transformers rotates all of a sequence's keys anew, which a cache cannot follow.
    """
    for rope in ropes_of(model.hf_text_config):
        kind = rope.get("rope_type")
        if kind == "longrope":
            limit = rope["original_max_position_embeddings"]
        elif kind == "dynamic" and "alpha" not in rope:  # With Hunyuan's alpha it is fixed.
            limit = model.hf_text_config.max_position_embeddings
        else:
            continue
        if model.max_model_len <= limit:
            continue
        can_stay_long = kind == "longrope" and not model.using_transformers_backend()
        if model.original_max_model_len in (None, -1):
            model.max_model_len = limit
        elif not (can_stay_long and allows_unverified):
            raise InputError(_why_too_long(model, kind, limit, can_stay_long))


def _why_too_long(model: "ModelConfig", kind: str, limit: int, can_stay_long: bool) -> str:
    message = (
        f"{model.architectures[0]} cannot be served with --max-model-len {model.max_model_len}: "
        f"past {limit} tokens its {kind} RoPE changes the keys of the whole sequence. "
        f"Use --max-model-len {limit} or less."
    )
    if can_stay_long:
        message += (
            " With HPU_ATTN_ALLOW_UNVERIFIED_MODEL=true every sequence gets the long factors, "
            f"and those of up to {limit} tokens then differ from transformers."
        )
    return message
