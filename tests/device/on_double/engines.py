"""A small vLLM engine on the double."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from hpu_attn.engine.sampling import Variant, sampler
from hpu_attn.vllm_plugin.launch import offline_engine

LIMITS = {"block_size": 8, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32}


@contextmanager
def engine_on_double(model, flags=(), **arguments):
    """Gives the engine and its worker."""
    with (
        patch.dict(os.environ, flags),
        offline_engine(model, "hpu", skip_tokenizer_init=True, **LIMITS, **arguments) as engine,
    ):
        yield engine, engine.llm.llm_engine.model_executor.driver_worker.worker


def greedy_sampler_only():
    """The sampler's other variants take long to compile, and one engine compiles them all."""
    return patch.object(sampler, "graph_variants", lambda config: (Variant(),))
