"""Checks the input of a pooling model before a step, since an error within one ends the engine."""

from typing import TYPE_CHECKING, Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.pooling import TYPES_KEY, is_encoder, task_of

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def check_pooling_input(request: Any, model: "ModelConfig") -> None:
    """`request` is vLLM's, in the front end or in the scheduler."""
    params = request.pooling_params
    ids = request.prompt_token_ids
    check_task(params.task, model)
    if params.late_interaction_params is not None:
        raise InputError("hpu_attn does not support late interaction.")
    if not 0 < len(ids) <= model.max_model_len:
        raise InputError(
            f"An input of {len(ids)} tokens cannot be served. It needs at least one token, and at "
            f"most max_model_len={model.max_model_len}."
        )
    vocab_size = model.get_vocab_size()
    if min(ids) < 0 or max(ids) >= vocab_size:
        id = next(id for id in ids if not 0 <= id < vocab_size)
        raise InputError(
            f"Token id {id} in the input is outside the model's vocabulary, whose ids run from 0 "
            f"to {vocab_size - 1}. Use the model's own tokenizer."
        )
    extras = params.extra_kwargs or {}
    if unknown := sorted(extras.keys() - {TYPES_KEY}):
        raise InputError(f"hpu_attn does not support {', '.join(unknown)} in extra_kwargs.")
    if is_encoder(model) and TYPES_KEY in extras:  # A decoder has no types, and ignores them.
        _check_token_types(extras[TYPES_KEY], len(ids), model.hf_text_config.type_vocab_size)


def check_task(task: str, model: "ModelConfig") -> None:
    if task != task_of(model):
        raise InputError(f"The task {task} is not served. This model's is {task_of(model)}.")


def _check_token_types(start: object, length: int, num_types: int) -> None:
    if not isinstance(start, int) or not 0 <= start <= length:
        raise InputError(
            f"{TYPES_KEY}={start!r} must be the position at which the tokens of type 1 begin, "
            f"from 0 to {length}."
        )
    if start < length and num_types < 2:
        raise InputError(
            f"The input has tokens of type 1, but the model has type_vocab_size={num_types}. Use "
            "the model's own tokenizer."
        )
