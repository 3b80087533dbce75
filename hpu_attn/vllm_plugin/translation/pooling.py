"""vLLM's pooling models and their requests, as the engine's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hpu_attn.attention.planning.shapes import Workload
from hpu_attn.config.errors import InputError
from hpu_attn.engine.pooler import PoolingParams

if TYPE_CHECKING:
    import vllm
    from vllm.config import ModelConfig

CLASSIFIER_SUFFIX = "ForSequenceClassification"
ENCODERS = frozenset(
    family + suffix
    for family in ("Bert", "Roberta", "XLMRoberta")
    for suffix in ("Model", CLASSIFIER_SUFFIX)
) | {"RobertaForMaskedLM"}
# It is added to the id of a token of type 1. So the token table holds the types too.
SECOND_TYPE = 2**20
# In a request's `extra_kwargs`, vLLM says where the tokens of type 1 lie.
TYPES_KEY = "compressed_token_type_ids"


def is_pooling(model: "ModelConfig") -> bool:
    return bool(model.runner_type == "pooling")


def is_encoder(model: "ModelConfig") -> bool:
    return model.architectures[0] in ENCODERS


def workload_of(model: "ModelConfig") -> Workload:
    if not is_pooling(model):
        return Workload.GENERATION
    return Workload.ENCODING if is_encoder(model) else Workload.PROMPTS


def task_of(model: "ModelConfig") -> str:
    """Give the one task that the model is served for. vLLM derives scoring from either of its."""
    if not is_pooling(model):
        return "generate"
    if is_encoder(model):
        return "classify" if model.architectures[0].endswith(CLASSIFIER_SUFFIX) else "embed"
    return "classify" if model.convert_type == "classify" else "embed"


def pooling_params(params: "vllm.PoolingParams") -> PoolingParams:
    return PoolingParams(params.dimensions, use_activation=params.use_activation is not False)


def second_text(params: "vllm.PoolingParams", length: int) -> range:
    """Give the positions of the tokens of type 1, in an input of so many tokens.

    Newer releases of vLLM give their start and their end, and older ones only their start.
    """
    given = (params.extra_kwargs or {}).get(TYPES_KEY, length)
    match [given, length] if isinstance(given, int) else given:
        case [int(start), int(stop)] if 0 <= start <= stop <= length:
            return range(start, stop)
    raise InputError(
        f"{TYPES_KEY}={given!r} must be the position at which the tokens of type 1 begin, or "
        f"their start and end, from 0 to {length}."
    )


def with_token_types(prompt: Sequence[int], params: "vllm.PoolingParams") -> Sequence[int]:
    """Mark the second text of an encoder's pair."""
    marked = list(prompt)
    for position in second_text(params, len(prompt)):
        marked[position] += SECOND_TYPE
    return marked
