"""vLLM's pooling models and their requests, as the engine's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hpu_attn.attention.planning.shapes import Workload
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
# In a request's `extra_kwargs`, vLLM gives the position at which the tokens of type 1 begin.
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


def with_token_types(prompt: Sequence[int], params: "vllm.PoolingParams") -> Sequence[int]:
    """Mark the second text of an encoder's pair."""
    start = (params.extra_kwargs or {}).get(TYPES_KEY)
    if start is None:
        return prompt
    return [*prompt[:start], *(id + SECOND_TYPE for id in prompt[start:])]
