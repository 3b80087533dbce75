"""Checks the input of a pooling model before a step, since an error within one ends the engine."""

from typing import TYPE_CHECKING, Any

from hpu_attn.config.errors import InputError
from hpu_attn.vllm_plugin.translation.pooling import TYPES_KEY, is_encoder, second_text, task_of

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
    # A decoder has no types, and ignores them.
    if is_encoder(model) and second_text(params, len(ids)):
        _check_second_type(model.hf_text_config.type_vocab_size)


def check_task(task: str, model: "ModelConfig") -> None:
    if task != task_of(model):
        raise InputError(f"The task {task} is not served. This model's is {task_of(model)}.")


def _check_second_type(num_types: int) -> None:
    if num_types < 2:
        raise InputError(
            f"The input has tokens of type 1, but the model has type_vocab_size={num_types}. Use "
            "the model's own tokenizer."
        )
