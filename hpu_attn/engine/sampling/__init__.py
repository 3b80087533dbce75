"""A sampler with static shapes, which never waits for the host. Start with `Sampler`."""

from hpu_attn.engine.sampling.config import SamplerConfig
from hpu_attn.engine.sampling.inputs import GrammarRows, SamplingInputs
from hpu_attn.engine.sampling.logprobs import Logprobs, requested_logprobs, top_logprobs
from hpu_attn.engine.sampling.params import SamplingParams
from hpu_attn.engine.sampling.sampler import Sampler, SamplerOutput
from hpu_attn.engine.sampling.selection import FAILURES, LOGITS_NOT_FINITE, NO_TOKEN_LEFT
from hpu_attn.engine.sampling.variants import Variant

__all__ = [
    "FAILURES",
    "LOGITS_NOT_FINITE",
    "NO_TOKEN_LEFT",
    "GrammarRows",
    "Logprobs",
    "Sampler",
    "SamplerConfig",
    "SamplerOutput",
    "SamplingInputs",
    "SamplingParams",
    "Variant",
    "requested_logprobs",
    "top_logprobs",
]
